"""`spectre bench` on an operator's own requests and server."""

import json
import re

import pytest

from spectre.cli import main
from tests.doubles.mock_launches import MockLaunches
from tests.doubles.mock_server import Handler, MockServer

CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
AGENT = {
    "model": "gpt-4o",
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}], "name": "ann"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "dry"},
    ],
    "tools": [{"type": "function", "function": {"name": "weather"}}],
    "max_completion_tokens": 5,
    "temperature": 0,
    "n": 2,
    "cache_salt": "tenant",
    "custom_params": {"mine": 1},
}
UNLIMITED = {"messages": [{"role": "user", "content": "Hi"}], "top_p": 0.9, "seed": 7, "stream": False}
COMPLETION = {"prompt": "Once", "max_tokens": 4, "temperature": 0}
LINES = [
    AGENT,
    {"custom_id": "mine", "method": "POST", "url": "/v1/chat/completions", "body": UNLIMITED},
    {"custom_id": "other", "method": "POST", "url": "/v1/embeddings", "body": {"input": "x"}},
    {"custom_id": "old", "method": "POST", "url": "/v1/completions", "body": COMPLETION},
]
OURS = {"model": "mock", "stream": True, "stream_options": {"include_usage": True}}


class ReplayHandler(Handler):
    """Answers tools with a call, and interleaves the choices in an order that differs between servers."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        self.send_response(200)
        self.end_headers()
        indices = sorted(range(body.get("n", 1)), reverse=bool(self.server.role))
        for index in indices * 2:
            call = {"id": self.server.url, "function": {"arguments": f"{self.server.word}{index}"}}
            delta = {"tool_calls": [call]} if "tools" in body else {"content": self.server.url}
            self.event(
                {"choices": [{"index": index, **({"text": "t"} if "prompt" in body else {"delta": delta})}]}
            )
        self.event({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 4}})


def replaying(**options):
    server = MockServer(**options)
    server.RequestHandlerClass = ReplayHandler
    return server


@pytest.fixture
def bench(tmp_path):
    def bench(*flags, lines=LINES):
        (path := tmp_path / "requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        words = ["--dataset", "openai", "--dataset-path", path, "--output", tmp_path / "out.json", *flags]
        return main(["bench", "--warmup-tokens", "0", *map(str, words)])

    return bench


def test_bodies_are_sent_as_they_are_and_in_order(bench, capsys):
    with replaying(role="target") as target:
        assert bench("--base-url", target.url) == 0
    chat = "/v1/chat/completions"
    expected = [(chat, AGENT), (chat, UNLIMITED), ("/v1/completions", COMPLETION)]
    assert target.requests == [(path, body | OURS) for path, body in expected]
    assert "3 prompts, 1 skipped (not a completion request)" in capsys.readouterr().out


@pytest.mark.parametrize(("word", "same"), [("w", "2/2"), ("other", "1/2")])
def test_the_calls_and_text_of_greedy_requests_are_compared(bench, capsys, word, same):
    with replaying(role="target") as target, replaying(word=word) as plain:
        assert bench("--base-url", target.url, "--baseline-url", plain.url) == 0
    assert same in capsys.readouterr().out.split()


def test_flags_take_the_first_requests_and_replace_their_settings(bench, capsys):
    assert bench("--print-requests", "--num-prompts", 2, "--max-tokens", 9, "--temperature", 0.5) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        AGENT | {"id": "openai-1", "max_completion_tokens": 9, "temperature": 0.5},
        UNLIMITED | {"id": "mine", "max_tokens": 9, "temperature": 0.5},
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"custom_id": "a", "response": {"body": {}}}, "no 'messages' field"),
        ({"body": "{}"}, "'body' should be an object, but is text"),
        ({"messages": []}, "but is empty"),
        ({"messages": ["Hi"]}, "message 1 should be an object with a 'role'"),
        (COMPLETION | {"max_tokens": "4"}, "positive whole number, but is '4'"),
    ],
)
def test_a_broken_body_is_named_by_its_line(bench, capsys, line, cause):
    assert bench("--print-requests", lines=[AGENT, line]) == 1
    assert re.search(f"requests.jsonl, line 2: .*{cause}", capsys.readouterr().err)


def test_replaying_needs_a_file(capsys):
    assert main(["bench", "--dataset", "openai", "--print-requests"]) == 1
    assert "--dataset-path" in capsys.readouterr().err


def test_launched_servers_keep_their_caches_and_say_that_they_are_starting(
    bench, tmp_path, monkeypatch, capsys
):
    launches = MockLaunches(tmp_path, monkeypatch)
    flags = [*launches.flags, "--target", tmp_path, "--systems", "plain"]
    assert bench(*flags, lines=[UNLIMITED | {"max_tokens": 3}] * 3) == 0
    assert json.loads((tmp_path / "out.json").read_text())["setup"]["prefix_cache"] == "keep"
    progress = re.findall(r"^(\d)/3 requests after \d+ s: (\w+)", capsys.readouterr().err, re.MULTILINE)
    assert {("0", "starting"), ("1", "openai"), ("3", "openai")} <= set(progress)


def test_a_target_is_its_own_baseline_through_the_opt_out_with_a_cache_for_each_side(bench, tmp_path, capsys):
    with replaying(role="target") as target:
        assert bench("--base-url", target.url, "--baseline-url", f"{target.url}/v1", lines=[AGENT] * 2) == 0
    plain, drafted, again, _ = (body for _, body in target.requests)
    assert plain["custom_params"] == {"mine": 1, "spectre": "baseline"}
    assert drafted["custom_params"] == {"mine": 1}
    assert plain["cache_salt"] != drafted["cache_salt"] == again["cache_salt"]
    assert plain["cache_salt"].endswith("tenant") and drafted["cache_salt"].endswith("tenant")
    assert [c["metrics"]["devices"] for c in json.loads((tmp_path / "out.json").read_text())["cells"]] == [
        2,
        3,
    ]
    assert "Unlike a plain server" in capsys.readouterr().out


class DiagnosedServer(MockServer):
    def state(self):
        held_back = {"low acceptance": 0.4, "undrafted: opted_out": 0.5}
        verdict = {"diagnosis": self.diagnosis, "last_minute": {"held_back": held_back}}
        return {"spectre": super().state()["spectre"] | verdict}


@pytest.mark.parametrize(
    ("baseline", "step_seconds", "diagnosis", "shown"),
    [
        (
            "plain",
            0.1,
            "drafter too slow",
            "× plain decoding. The server's diagnosis: drafter too slow (drafts",
        ),
        ("plain", 0.0, "drafter too slow", None),
        (None, 0.0, "no drafter", "server: The server's diagnosis: no drafter"),
        (None, 0.0, "helping", None),
    ],
)
def test_a_losing_run_prints_the_servers_diagnosis(bench, capsys, baseline, step_seconds, diagnosis, shown):
    with (
        DiagnosedServer(role="target", step_seconds=step_seconds) as target,
        MockServer(step_seconds=0.01) as plain,
    ):
        target.diagnosis = diagnosis
        flags = ["--baseline-url", plain.url] if baseline else []
        assert bench("--base-url", target.url, *flags, lines=[UNLIMITED | {"max_tokens": 10}]) == 0
    out = capsys.readouterr().out
    assert shown in out if shown else "diagnosis" not in out


def test_the_baselines_own_opt_out_is_not_blamed(bench, capsys):
    class Handicapped(Handler):
        def stream(self, body):
            self.server.step_seconds = 0.0 if "custom_params" in body else 0.05
            super().stream(body)

    with DiagnosedServer(role="target") as target:
        target.RequestHandlerClass, target.diagnosis = Handicapped, "undrafted: opted_out"
        flags = ["--base-url", target.url, "--baseline-url", target.url]
        assert bench(*flags, lines=[UNLIMITED | {"max_tokens": 10}]) == 0
    assert "diagnosis: low acceptance" in capsys.readouterr().out
