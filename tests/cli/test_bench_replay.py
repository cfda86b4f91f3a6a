"""`spectre bench` on an operator's own requests and server."""

import json
import re
import time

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


def begin_stream(handler):
    """Returns the request's body."""
    body = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
    handler.server.requests.append((handler.path, body))
    handler.send_response(200)
    handler.end_headers()
    return body


class ReplayHandler(Handler):
    """Answers tools with a call, and interleaves the choices in an order that differs between servers."""

    def do_POST(self):
        body = begin_stream(self)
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
        ({"input": ["Hi"]}, "item 1 should be an object with a 'role' or a 'type'"),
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
        return {"spectre": super().state()["spectre"] | {"diagnosis": self.diagnosis}}


@pytest.mark.parametrize(
    ("baseline", "step_seconds", "diagnosis", "shown"),
    [
        ("plain", 0.05, "drafter too slow", "The server's diagnosis: drafter too slow ("),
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
        assert bench("--base-url", target.url, *flags, lines=[UNLIMITED | {"max_tokens": 10}] * 6) == 0
    out = capsys.readouterr().out
    assert shown in out if shown else "diagnosis" not in out


@pytest.mark.parametrize(("role", "host"), [(None, "127.0.0.1"), ("target", "localhost")])
def test_a_target_behind_a_router_or_under_another_name_is_opted_out_too(bench, role, host):
    with replaying(role=role) as target:
        assert bench("--base-url", target.url, "--baseline-url", f"{host}:{target.server_port}") == 0
    assert sum(body.get("custom_params", {}).get("spectre") == "baseline" for _, body in target.requests) == 3


RESPONSE = {
    "instructions": "Be brief. " * 30_000,  # The events repeat it, on one line.
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "dry"},
    ],
    "tools": [{"type": "function", "name": "weather"}],
    "max_output_tokens": 20,
    "temperature": 0,
}


class ResponsesHandler(Handler):
    def do_POST(self):
        body = begin_stream(self)
        self.event({"type": "response.created", "response": body | {"usage": None, "error": None}})
        self.event({"type": "response.output_text.delta", "delta": "a"})
        self.event(
            {"type": "response.function_call_arguments.delta", "delta": self.server.word * ("tools" in body)}
        )
        if body["input"] == "fail":
            self.event({"type": "response.failed", "response": {"error": {"message": "out of memory"}}})
        else:
            usage = {"input_tokens": 10, "output_tokens": 4}
            self.event({"type": "response.incomplete", "response": body | {"usage": usage}})


def test_responses_are_replayed_bare_or_from_a_batch_file(bench, tmp_path, capsys):
    short = {"input": "Hi", "temperature": 0}
    lines = [RESPONSE, {"custom_id": "b", "url": "/v1/responses", "body": short | {"background": True}}]
    lines += [{"input": "fail"}, short | {"previous_response_id": "resp_1"}, {"input": "x", "dimensions": 8}]
    with MockServer() as target, MockServer(word="other") as plain:
        target.RequestHandlerClass = plain.RequestHandlerClass = ResponsesHandler
        assert bench("--base-url", target.url, "--baseline-url", plain.url, lines=lines) == 1
    ours = {"model": "mock", "stream": True}
    assert target.requests == [("/v1/responses", body | ours) for body in (RESPONSE, short, lines[2])]
    figures = json.loads((tmp_path / "out.json").read_text())["cells"][1]["metrics"]
    assert (figures["tokens"], figures["prompt_tokens"], figures["failed"]) == (8, 20, 1)
    out, err = capsys.readouterr()
    assert "1 skipped (needs what a server has stored), 1 skipped (not a completion request)" in out
    assert "1/3" in out.split() and "the first with out of memory" in err


@pytest.mark.parametrize(
    ("flags", "load", "least_seconds"),
    [([], "3, 5 req/s", 0.4), (["--request-rate", 2.5], "3, 2.5 req/s", 0.8), (["--concurrency", 1], "1", 0)],
)
def test_a_trace_arrives_on_its_own_times_and_its_text_is_owned_up_to(
    bench, capsys, flags, load, least_seconds
):
    arrivals = []

    class Timed(ReplayHandler):
        def do_POST(self):
            arrivals.append(time.monotonic())
            super().do_POST()

    lines = [{"timestamp": 9000 + ms, "input_length": 5, "output_length": 4} for ms in (0, 400, 400)]
    with MockServer() as target, replaying() as plain:
        target.RequestHandlerClass = Timed
        urls = ["--base-url", target.url, "--baseline-url", plain.url]
        assert bench("--dataset", "mooncake", *urls, *flags, lines=lines) == 0
    assert arrivals[1] - arrivals[0] >= 0.8 * least_seconds
    out, err = capsys.readouterr()
    assert "not those of its users" in " ".join(out.split()) and "not those of its users" in err
    assert err.index("Too few") < err.index("requests after")
    verdict = "Verdict: on a trace's made-up text, server cannot be told from plain decoding"
    assert out.splitlines()[-1].startswith(f"{verdict} at concurrency {load} (")
