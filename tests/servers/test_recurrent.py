"""Targets with Gated DeltaNet layers, against Transformers. One runs eagerly, and one from graphs."""

import contextlib
from types import SimpleNamespace

import pytest

from rigs.architectures import build_architecture
from rigs.servers import Sglang, free_port, together
from rigs.traffic import prompt_of
from tests.doubles.mock_drafter import MockDrafter
from tests.graphs.checks import Judge
from tests.graphs.controls import Controls

pytestmark = pytest.mark.server

SNAPSHOTS = 64  # tokens between the states that the prefix cache keeps
OPT_OUT = {"custom_params": {"spectre": False}}
GRAPHS = ("--attention-backend=triton", "--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", 1, 4)


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("recurrent"), {}
    controls = Controls.create(folder / "controls")
    retracting = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
    setups = {
        "qwen3_next": ((), {"env": retracting}),
        "qwen3_5_text": (GRAPHS, {"env": controls.environment, "module": "tests.graphs.server"}),
    }
    with contextlib.ExitStack() as stack:
        for name, (flags, options) in setups.items():
            model, port = build_architecture(folder / name, name), free_port()
            flags += (
                "--spectre-role=target",
                "--speculative-num-draft-tokens=8",
                f"--spectre-zmq-port={port}",
                f"--mamba-track-interval={SNAPSHOTS}",
            )
            server = stack.enter_context(Sglang(name, model, folder, *flags, **options))
            mock = stack.enter_context(MockDrafter(port))
            started[name] = SimpleNamespace(server=server, mock=mock, judge=Judge(model, 1e-3))
        yield started


@pytest.fixture(params=["qwen3_next", "qwen3_5_text"])
def target(request, targets):
    target = targets[request.param]
    target.mock.reset()
    target.server.ready().retune(mode="ordinary", width=4)
    target.server.await_drafters(1)
    target.server.flush()
    yield target
    assert target.server.total("internal_errors") == 0


def teach(target, prompt, count):
    """The reply without drafts, which Transformers confirms."""
    reply = target.server.tokens(prompt, count, **OPT_OUT)
    target.judge.check(prompt, reply)
    target.mock.learn(prompt + reply)
    target.server.flush()
    return reply


@pytest.mark.parametrize(
    ("mode", "width", "error_rate"), [("ordinary", 8, 0), ("parallel", 4, 0.3), ("hybrid", 4, 1)]
)
def test_replies_are_exact_with_a_right_a_partly_right_and_a_wrong_drafter(target, mode, width, error_rate):
    server, prompts = target.server, [prompt_of(seed, 3 + 30 * seed) for seed in range(3)]
    expected = [teach(target, prompt, 24) for prompt in prompts]
    target.mock.error_rate, target.mock.wrong = error_rate, error_rate == 1
    server.retune(mode=mode, width=width)
    drafted = server.total("drafted_tokens")
    with server.accepting_drafts() if error_rate < 1 else contextlib.nullcontext():
        assert together(lambda prompt: server.tokens(prompt, 24), prompts) == expected
    assert server.total("drafted_tokens") > drafted


@pytest.mark.parametrize("sampling", [{}, OPT_OUT], ids=["in a verify", "in a decode step"])
def test_the_next_turn_starts_from_a_state_that_the_reply_left(target, sampling):
    prompt = prompt_of(1, SNAPSHOTS - 10)
    reply = teach(target, prompt, 20)
    assert target.server.tokens(prompt, 20, **sampling) == reply
    turn = prompt + reply + prompt_of(2, 5)
    answer = target.server.generate(turn, 12)
    assert answer["meta_info"]["cached_tokens"] == SNAPSHOTS
    target.judge.check(turn, answer["output_ids"])


def test_a_stop_inside_an_accepted_run_leaves_no_wrong_state_in_the_cache(target):
    server, cached = target.server, set()
    server.retune(width=8)
    prompt = prompt_of(3, SNAPSHOTS - 8)
    reply = teach(target, prompt, 24)
    for last in range(5, 14):
        server.flush()
        kept = reply[: reply.index(reply[last]) + 1]
        with server.accepting_drafts():
            assert server.tokens(prompt, 24, stop_token_ids=[reply[last]]) == kept
        answer = server.generate(prompt + reply, 4)
        target.judge.check(prompt + reply, answer["output_ids"])
        cached.add(answer["meta_info"]["cached_tokens"])
    assert cached == {0, SNAPSHOTS}


def test_retracted_requests_resume(targets):
    target = targets["qwen3_next"]
    prompts = [prompt_of(seed, 40) for seed in range(12)]
    expected = [teach(target, prompt, 40) for prompt in prompts]
    with target.server.accepting_drafts():
        replies = target.server.generate(prompts, 40)
    assert [reply["output_ids"] for reply in replies] == expected
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


def test_every_round_was_a_replay(targets):
    status = targets["qwen3_5_text"].server.status()
    assert status["replays"].keys() == {"1", "4", "8"} and status["eager_rounds"] == 0
