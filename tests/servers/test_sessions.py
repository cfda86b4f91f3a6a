"""What outlives a request: a session's KV, the prefix cache and the counts, however the request ended."""

import contextlib
import secrets
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from rigs.servers import FORKING, Sglang, eventually, free_port
from rigs.tiny_models import EOS_ID
from rigs.traffic import prompt_of, stream
from tests.doubles.mock_drafter import MockDrafter
from tests.servers.pairs import OPT_OUT
from tests.servers.test_requests import assert_close

pytestmark = pytest.mark.server
SCORED = {"return_logprob": True}


@pytest.fixture(scope="module")
def paged(models):
    flags = (
        "--spectre-role=target",
        "--enable-streaming-session",
        "--disable-overlap-schedule",
        "--page-size=4",
    )
    port = free_port()
    with (
        MockDrafter(port) as mock,
        Sglang(
            "paged", models.target, models.logs, *flags, f"--spectre-zmq-port={port}", module=FORKING
        ) as server,
    ):
        server.ready().await_drafters(1)
        yield SimpleNamespace(server=server, mock=mock)


@pytest.fixture(params=["overlap", "pages and no overlap"])
def target_side(request):
    if request.param == "overlap":
        side = SimpleNamespace(server=request.getfixturevalue("target"), mock=request.getfixturevalue("mock"))
    else:
        side = request.getfixturevalue("paged")
    side.server.retune(mode="ordinary", width=8)
    side.server.flush()
    return side


class Session:
    """Holds each turn against plain decoding of the whole history, with no session."""

    def __init__(self, side, plain, is_streaming):
        self.server, self.mock, self.plain = side.server, side.mock, plain
        self.id = self.server.post(
            "/open_session", {"capacity_of_str_len": 1000, "streaming": is_streaming}
        ).json()
        self.is_streaming, self.history, self.last_rid = is_streaming, [], None
        self.delivered, self._committed = 0, self.server.total("committed_tokens")

    def close(self):
        assert self.server.post("/close_session", {"session_id": self.id}).ok

    def teach(self, prompt, count=24, **sampling):
        tokens = self.plain.tokens(self.history + prompt, count, ignore_eos=True, **sampling)
        self.mock.learn(self.history + prompt + tokens)
        return tokens

    def turn(self, prompt, count, meanwhile=None, **sampling):
        """Calls `meanwhile` with the request's id once the reply has begun."""
        rid, parent = secrets.token_hex(), None if self.is_streaming else self.last_rid
        request = {"rid": rid, "session_params": {"id": self.id, "rid": parent}, **SCORED}
        with self.server.slowed() if meanwhile else contextlib.nullcontext():
            for reply in stream(self.server, prompt, count, request, **sampling):
                if meanwhile and len(reply["output_ids"]) > 1:
                    meanwhile(rid)
                    meanwhile = None
        tokens, meta = reply["output_ids"], reply["meta_info"]
        assert_same(reply, self.plain.generate(self.history + prompt, len(tokens), SCORED, **sampling))
        self.delivered += len(tokens) - 1 - meta["num_retractions"]
        if meta["finish_reason"]["type"] != "abort":
            self.history, self.last_rid = self.history + prompt + tokens, rid
        return reply

    def check_counts(self):
        eventually(lambda: self.server.total("committed_tokens") - self._committed == self.delivered, 5)


@pytest.fixture(params=[True, False], ids=["streaming", "ordinary"])
def session(request, target_side, plain):
    with contextlib.closing(Session(target_side, plain, request.param)) as session:
        yield session


def assert_same(got, expected):
    assert got["output_ids"] == expected["output_ids"]
    assert_close(*(reply["meta_info"]["output_token_logprobs"] for reply in (got, expected)))


def test_each_turn_goes_on_from_written_kv_however_the_last_one_ended(session, models):
    tokenizer = Tokenizer.from_file(str(models.target / "tokenizer.json"))
    bias = {"logit_bias": {str(EOS_ID): 100}}
    endings = [
        lambda tokens: (13, {}),
        lambda tokens: (24, {"stop_token_ids": [tokens[11]]}),
        lambda tokens: (24, {"stop": [tokenizer.decode(tokens[10:13])]}),
        lambda tokens: (24, bias),
        lambda tokens: (6, OPT_OUT),
        lambda tokens: (1, {}),
        lambda tokens: (2, {}),
    ]
    with session.server.accepting_drafts():
        for seed, ending in enumerate(endings * 2):
            session.mock.error_rate = 0.3 * (seed >= len(endings))
            count, sampling = ending(session.teach(prompt := prompt_of(seed, 3)))
            written = max(len(session.history) - 1, 0)
            cached = session.turn(prompt, count, **sampling)["meta_info"]["cached_tokens"]
            assert cached == written if session.is_streaming else written - 4 < cached <= written
    session.mock.error_rate = 0
    session.check_counts()


def test_a_retracted_turn_resumes_and_an_aborted_one_leaves_true_kv_in_the_cache(session, plain):
    server = session.server

    def retract(_rid):
        assert server.post("/pause_generation", {"mode": "retract"}).ok
        assert server.post("/continue_generation", {}).ok

    session.teach(prompt_of(1), 120)
    assert session.turn(prompt_of(1), 120, retract)["meta_info"]["num_retractions"] == 1
    session.teach(prompt_of(2), 120)
    aborted = session.turn(prompt_of(2), 600, lambda rid: server.post("/abort_request", {"rid": rid}))
    assert aborted["meta_info"]["finish_reason"]["type"] == "abort"
    session.check_counts()
    text = session.history + prompt_of(2) + aborted["output_ids"] + prompt_of(3)
    stranger = server.generate(text, 8, SCORED)
    assert stranger["meta_info"]["cached_tokens"] > len(session.history)
    assert_same(stranger, plain.generate(text, 8, SCORED))
    session.turn(prompt_of(4), 8)
