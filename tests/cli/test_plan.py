"""`spectre plan` against mock servers."""

import json
import signal
import socket
import subprocess
import sys
import threading

import pytest

from spectre.bench.client import BASELINE
from spectre.cli import main
from spectre.plan import replay, timing
from tests.doubles.mock_launches import wait_until
from tests.doubles.mock_plain_server import MockPlainServer, PlainHandler
from tests.doubles.mock_server import MockServer

SMALL_RUN = ("--num-prompts", 4, "--max-tokens", 16, "--concurrency", 1)
RELEASED_KEYS = {"concurrency", "accepted_length", "speedup", "speedup_per_device", "speedup_with_prefill"}
RELEASED_KEYS |= {"speedup_without_drafter", "speedup_in_trials"}


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(timing, "MOST_STEPS", timing.FEWEST_STEPS)
    monkeypatch.setattr(replay, "_WARM_UP_ROUNDS", 4)
    monkeypatch.setattr(replay, "_FEWEST_ROUNDS", 4)


def plan(target, drafter, *flags):
    urls = [getattr(server, "url", server) for server in (target, drafter)]
    return main(["plan", "--base-url", urls[0], "--draft-url", urls[1], *map(str, flags)])


def test_json_with_a_key_and_progress_in_a_pipe(monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    with MockPlainServer(key="secret") as target, MockPlainServer(key="secret") as drafter:
        assert plan(target, drafter, "--max-tokens", 16, "--concurrency", 2, 1, 2, "--json") == 0
    out, err = capsys.readouterr()
    document = json.loads(out)
    assert (document["version"], document["acceptance"], document["scored_tokens"]) == (1, 0.75, 256)
    assert [each["concurrency"] for each in document["predictions"]] == [1, 2]
    for each in document["predictions"]:
        assert each["speedup_low"] < each["speedup"] < each["speedup_high"] and set(each) > RELEASED_KEYS
    assert all(
        line in err for line in ("at most 16 requests at once", "16/16 requests", "6/6 passes", "2/2 loads")
    )
    assert "secret" not in out + err


def test_replayed_requests_are_sent_as_they_are_within_the_stated_bound(tmp_path, capsys):
    bodies = [
        {"prompt": "Once", "max_tokens": 8, "top_p": 0.5, "n": 3, "stream": True},
        {"prompt": "x" * 5000},
    ]
    bodies += [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9}] * 38
    (path := tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    flags = ("--dataset", "openai", "--dataset-path", path, "--num-prompts", 40, "--concurrency", 1)
    with MockPlainServer(speculative_algorithm="SPECTRE") as target, MockPlainServer() as drafter:
        assert plan(target, drafter, *flags) == 0
    first, endless = sorted(target.bodies("/v1/completions"), key=lambda body: body["prompt"])
    assert (first["top_p"], first["n"], first["max_tokens"], endless["max_tokens"]) == (0.5, 1, 8, 128)
    timed = target.bodies("/generate")
    assert target.most_in_flight <= 16 and max(len(body["input_ids"]) for body in timed) <= 16
    assert all(
        sent["custom_params"] == {"spectre": BASELINE} for sent in [first, timed[0]["sampling_params"]]
    )
    assert {path for path, _ in drafter.requests} == {"/detokenize", "/generate"}
    assert "Warning: 1 of 40 requests were left out" in capsys.readouterr().out


def test_the_table_the_warnings_and_the_verdict(capsys):
    with (
        MockPlainServer("large", added=("<eos>", "<think>"), enable_mixed_chunk=True) as target,
        MockPlainServer("small", tp_size=2, dp_size=2, enable_lora=True) as drafter,
    ):
        assert plan(target, drafter, *SMALL_RUN) == 0
    text = capsys.readouterr().out
    for expected in (
        "guessed 75% of 64 tokens",
        "per device",
        "The target role refuses --enable-mixed-chunk; start large without it.",
    ):
        assert expected in text
    assert text.count("Warning:") == 1
    assert text.splitlines()[-1].startswith(("Deploy once", "Do not deploy"))


@pytest.mark.parametrize("accepted", [1, 5])
def test_a_target_that_speculates_is_measured_as_it_runs(accepted, monkeypatch, capsys):
    monkeypatch.setattr(timing, "_LARGEST_PREFILL", 0)
    flags = {"speculative_algorithm": "NEXTN", "speculative_num_draft_tokens": 6, "speculative_num_steps": 5}
    with MockPlainServer("large", **flags) as target, MockPlainServer("small") as drafter:
        target.accepted, target.step_seconds = accepted, 0.01
        assert plan(target, drafter, *SMALL_RUN) == 0
    text = capsys.readouterr().out
    assert f"a step of {accepted}.00 tokens with NEXTN" in text and "as fast as with NEXTN" in text


def test_a_target_that_speculates_and_hides_its_steps_gets_no_figures(monkeypatch, capsys):
    monkeypatch.setattr(MockPlainServer, "counts", lambda server, tokens: {})
    with MockPlainServer(speculative_algorithm="DFLASH") as target, MockPlainServer() as drafter:
        assert plan(target, drafter, *SMALL_RUN) == 1
    assert "--base-url: DFLASH reports no count of its steps" in capsys.readouterr().err


def error_of(capsys, *arguments):
    assert plan(*arguments) == 1
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert not out
    return line


@pytest.mark.parametrize(
    ("target", "drafter", "flags", "expected"),
    [
        ({"name": "large"}, {"word": "v"}, (), "tokenizer mismatch: large and mock share only 0%"),
        ({}, {"key": "other"}, (), "HTTP 401: set OPENAI_API_KEY"),
        ({}, {"speculative_algorithm": "EAGLE3"}, (), "--draft-url: mock speculates with EAGLE3"),
        ({"disaggregation_mode": "decode"}, {}, (), "half of a disaggregated pair"),
        ({"context": 64}, {}, (), "--base-url: a context of 64 tokens is too short"),
        ({}, {"context": 160}, (), "too few for a reply of 128; lower --max-tokens"),
        ({}, {}, ("--max-tokens", 2000), "every row was skipped"),
        ({}, {}, ("--max-tokens", 2), "raise --max-tokens"),
        ({}, {}, ("--dataset", "gsm8k", "--dataset-path", "missing.jsonl"), "missing.jsonl"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_is_generated(target, drafter, flags, expected, capsys):
    with MockPlainServer(**target) as large, MockPlainServer(**drafter) as small:
        assert expected in error_of(capsys, large, small, *flags)
    assert {path for path, _ in large.requests + small.requests} <= {"/detokenize"}


def test_wrong_urls(capsys):
    with MockPlainServer() as good, MockServer() as other, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "--draft-url: cannot reach" in error_of(capsys, good, f"127.0.0.1:{closed.getsockname()[1]}")
        assert "HTTP 404: {}; give the URL of a running SGLang server" in error_of(capsys, other, good)
        assert "is not a URL" in error_of(capsys, "127.0.0.1:port", good)
        assert "both URLs name" in error_of(capsys, good, f"{good.url}/v1/")


def test_swapped_servers(capsys):
    with (
        MockPlainServer("large", device="cuda", memory_usage={"weight": 60}) as large,
        MockPlainServer("small", device="cuda", memory_usage={"weight": 1}) as small,
    ):
        large.step_seconds = 0.05
        assert "swap --base-url and --draft-url" in error_of(capsys, small, large)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (lambda handler, body: None, "stopped answering"),
        (lambda handler, body: handler.answer("too long", 400), "every request was refused"),
        (lambda handler, body: handler.answer({"choices": [{}]}), "returned no token ids"),
    ],
)
def test_a_target_that_fails_while_it_answers(reply, expected, monkeypatch, capsys):
    monkeypatch.setattr(PlainHandler, "reply", reply)
    with MockPlainServer() as target, MockPlainServer() as drafter:
        assert plan(target, drafter, *SMALL_RUN) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("spectre plan: --base-url: ") and expected in line


def test_ctrl_c_ends_it_while_requests_are_open(monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(PlainHandler, "reply", lambda handler, body: ended.wait(60))
    with MockPlainServer() as target, MockPlainServer() as drafter:
        words = ["-m", "spectre", "plan", "--base-url", target.url, "--draft-url", drafter.url]
        with subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: len(target.bodies("/v1/chat/completions")) == 16)
            process.send_signal(signal.SIGINT)
            last_line = process.communicate(timeout=30)[1].splitlines()[-1]
        ended.set()
    assert (process.returncode, last_line) == (130, "spectre plan: interrupted")
