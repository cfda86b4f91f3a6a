"""A stock prefill server hands its KV over Mooncake's TCP transport to a decode server that is a target."""

import itertools
from types import SimpleNamespace

import pytest

from rigs.servers import FORKING, Sglang, eventually, free_port, together
from rigs.traffic import prompt_of
from tests.doubles.mock_drafter import MockDrafter
from tests.doubles.penalised import PENALTIES, penalised_reply

pytestmark = pytest.mark.server

ROOMS = itertools.count(1)
LOOPBACK = {"MC_FORCE_TCP": "1", "SGLANG_HOST_IP": "127.0.0.1"}
# The first token comes again until its count outweighs its lead.
REPEATING = {"logit_bias": {"50": 100, "51": 85}, "frequency_penalty": 2}
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}


@pytest.fixture(scope="module")
def servers(models):
    pytest.importorskip("mooncake.engine", reason="Mooncake needs libibverbs", exc_type=ImportError)
    bootstrap, link = free_port(), free_port()

    def start(mode, *flags, env):
        flags += (f"--disaggregation-mode={mode}", f"--disaggregation-bootstrap-port={bootstrap}")
        return Sglang(mode, models.target, models.logs, *flags, env=LOOPBACK | env, module=FORKING)

    with (
        MockDrafter(link) as mock,
        start("prefill", env={}) as prefill,
        start("decode", "--spectre-role=target", f"--spectre-zmq-port={link}", env=RETRACTING) as decode,
    ):
        decode.ready().await_drafters(1)
        yield SimpleNamespace(prefill=prefill.ready(), decode=decode, mock=mock, bootstrap=bootstrap)


@pytest.fixture
def pair(servers):
    servers.mock.reset()
    servers.decode.retune(mode="hybrid", width=4)
    yield servers
    eventually(lambda: servers.decode.status()["sequences"] == 0)
    assert servers.decode.total("internal_errors") == 0


def route(pair, prompt, count, **sampling):
    """As SGLang's router does: the same request to both, and the decode server's reply."""
    meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": pair.bootstrap, "bootstrap_room": next(ROOMS)}
    servers = pair.prefill, pair.decode
    return together(lambda server: server.generate(prompt, count, meeting, **sampling), servers)[1]


def teach(pair, models, prompt, count, **setting):
    reply = penalised_reply(models.target, prompt, count, **setting)
    pair.mock.learn(prompt + reply)
    return reply


@pytest.mark.parametrize(("mode", "error_rate"), [("hybrid", 0), ("parallel", 0.3), ("auto", 0.1)])
def test_requests_that_join_and_leave_are_exact_and_drafted(pair, models, mode, error_rate):
    jobs = [(prompt_of(seed, 1 + 23 * seed), count) for seed, count in enumerate((40, 1, 2, 25, 33))]
    expected = [teach(pair, models, *job) for job in jobs]
    pair.mock.error_rate = error_rate
    pair.decode.retune(mode=mode)
    with pair.decode.accepting_drafts():
        assert together(lambda job: route(pair, *job)["output_ids"], jobs) == expected


@pytest.mark.parametrize("setting", [PENALTIES[-1], REPEATING])
def test_penalties_count_the_prefill_servers_token_once(pair, models, setting):
    prompt = prompt_of(5, 13)
    pair.mock.reset_script([])
    expected = teach(pair, models, prompt, 40, **setting)
    with pair.decode.accepting_drafts():
        assert route(pair, prompt, 40, **setting)["output_ids"] == expected


def test_retracted_requests_resume(pair, models):
    prompts = [prompt_of(seed, 20) for seed in range(12)]
    expected = [teach(pair, models, prompt, 60) for prompt in prompts]
    with pair.decode.slowed(), pair.decode.accepting_drafts():
        replies = together(lambda prompt: route(pair, prompt, 60), prompts)
    assert [reply["output_ids"] for reply in replies] == expected
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
