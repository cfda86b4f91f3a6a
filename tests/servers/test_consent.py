"""What a drafter received of requests that opt out or in, on every route."""

import contextlib
import itertools
import subprocess
import sys

import pytest
import requests
from transformers import AutoTokenizer

from rigs.servers import FORKING, Sglang, eventually, free_port, together
from tests.doubles.mock_drafter import MockDrafter

pytestmark = pytest.mark.server

OFF, ON, BASELINE = ({"X-Request-Id-Spectre": word} for word in ("off", "on", "baseline"))
NO, YES = ({"custom_params": {"spectre": answer}} for answer in (False, True))
LIMIT = {"max_new_tokens": 6}


def chat(text, **more):
    return {"model": "any", "messages": [{"role": "user", "content": text}], **more}


ROUTES = {
    "/generate": lambda text: {"text": text, "sampling_params": LIMIT},
    "/v1/completions": lambda text: {"model": "any", "prompt": text, "max_tokens": 6},
    "/v1/chat/completions": lambda text: chat(text, max_tokens=6),
    "/v1/responses": lambda text: {"model": "any", "input": text, "max_output_tokens": 16},
    "/v1/messages": lambda text: chat(text, max_tokens=6),
    "/api/chat": lambda text: chat(text, options={"num_predict": 6}),
    "/api/generate": lambda text: {"model": "any", "prompt": text, "options": {"num_predict": 6}},
    "/invocations": lambda text: chat(text, max_tokens=6),
    "/vertex_generate": lambda text: {
        "instances": [{"text": text}],
        "parameters": {"sampling_params": LIMIT},
    },
}
ROUTED = list(ROUTES)[:4]


class Sender:
    def __init__(self, server, mock, model):
        self.server, self._mock, self._tokenizer = server, mock, AutoTokenizer.from_pretrained(model)
        self._numbers = itertools.count(1000)

    def secret(self):
        return f"secret {next(self._numbers)}."

    def post(self, route, body, headers=None, url=None):
        reply = requests.post((url or self.server.url) + route, json=body, headers=headers, timeout=120)
        assert reply.ok, reply.text
        return reply

    def has_read(self, secret):
        """A drafter reads in order, so it has all that it will get once it has a later prompt."""
        self.post("/generate", ROUTES["/generate"](later := self.secret()), ON)
        eventually(lambda: later in self._tokenizer.decode(self._mock.seen()))
        return secret in self._tokenizer.decode(self._mock.seen())

    def reaches_drafter(self, route, headers=None, url=None, **fields):
        self.post(route, ROUTES[route](secret := self.secret()) | fields, headers, url)
        return self.has_read(secret)


@contextlib.contextmanager
def sender_for(models, name, *flags, **options):
    port = free_port()
    flags = ("--spectre-role=target", f"--spectre-zmq-port={port}", "--spectre-mode=ordinary", *flags)
    flags += ("--served-model-name=any",)
    with MockDrafter(port) as mock, Sglang(name, models.target, models.logs, *flags, **options) as server:
        server.ready().await_drafters(1)
        yield Sender(server, mock, models.target)


@pytest.fixture(scope="module")
def sender(models):
    with sender_for(models, "consent", "--enable-response-store", module=FORKING) as sender:
        yield sender


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_the_header_and_the_field_opt_out_on_every_route(sender, route, stream):
    assert sender.reaches_drafter(route, stream=stream)
    assert not sender.reaches_drafter(route, OFF, stream=stream)
    assert not sender.reaches_drafter(route, stream=stream, **NO)


@pytest.mark.parametrize(
    ("headers", "fields"),
    [
        ({"x-request-id-spectre": "OFF"}, {}),
        ({"X-Request-Id-Spectre": "of"}, {}),
        (ON, NO),
        (OFF, YES),
        ({}, {"extra_body": NO}),
        (OFF, {"n": 2}),
    ],
)
def test_any_no_holds_however_it_is_typed(sender, headers, fields):
    assert not sender.reaches_drafter("/v1/chat/completions", headers, **fields)


def test_each_prompt_of_a_batch_has_its_own_field(sender):
    kept, shown = sender.secret(), sender.secret()
    sender.post("/generate", {"text": [kept, shown], "sampling_params": [LIMIT | NO, LIMIT]}, ON)
    assert sender.has_read(shown) and not sender.has_read(kept)


@pytest.mark.parametrize("headers", [OFF, {}])
def test_a_later_turn_does_not_give_away_an_earlier_one(sender, headers):
    in_session, in_store = sender.secret(), sender.secret()
    session = {"id": sender.post("/open_session", {"capacity_of_str_len": 999}).json()}
    turn = sender.post("/generate", ROUTES["/generate"](in_session) | {"session_params": session}, headers)
    session["rid"] = turn.json()["meta_info"]["id"]
    response = sender.post("/v1/responses", ROUTES["/v1/responses"](in_store), headers).json()
    for route, link in (
        ("/generate", {"session_params": session}),
        ("/v1/responses", {"previous_response_id": response["id"]}),
    ):
        assert sender.reaches_drafter(route, ON, **link) == (not headers)
    assert sender.has_read(in_session) == sender.has_read(in_store) == (not headers)


def test_the_header_passes_sglangs_router(sender):
    pytest.importorskip("sglang_router")
    port, metrics_port = free_port(), free_port()
    command = [sys.executable, "-m", "sglang_router.launch_router", "--worker-urls", sender.server.url]
    command += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", "--log-level=warn"]
    url = f"http://127.0.0.1:{port}"

    def routes():
        with contextlib.suppress(requests.ConnectionError):
            return requests.post(f"{url}/generate", json=ROUTES["/generate"]("ready?"), timeout=9).ok

    with subprocess.Popen([*command, f"--prometheus-port={metrics_port}"]) as router:
        try:
            eventually(routes, 90)
            for route in ROUTED:
                assert sender.reaches_drafter(route, url=url, stream=False)
                assert not sender.reaches_drafter(route, OFF, url, stream=False)
                opted_out = sender.server.status()["without_drafts"]["opted_out"]
                assert not sender.reaches_drafter(route, BASELINE, url, stream=False)
                assert sender.server.status()["without_drafts"]["opted_out"] == opted_out
        finally:
            router.kill()


def test_opting_in_with_several_tokenizer_workers(models):
    with sender_for(models, "opt-in", "--spectre-opt-in", "--tokenizer-worker-num=2") as sender:
        for route in ROUTES:
            assert not sender.reaches_drafter(route)
            assert sender.reaches_drafter(route, ON) and sender.reaches_drafter(route, **YES)
        # At once, so that both workers get some.
        assert not any(together(lambda route: sender.reaches_drafter(route, OFF, **YES), [*ROUTES] * 2))
        assert all(together(lambda route: sender.reaches_drafter(route, ON), [*ROUTES] * 2))
        assert sender.server.status()["without_drafts"].keys() == {"not_opted_in", "opted_out"}
