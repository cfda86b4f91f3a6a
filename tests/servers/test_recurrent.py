"""Models with Gated DeltaNet layers, against Transformers. One pair runs eagerly, and one from graphs."""

import pytest

from rigs.traffic import prompt_of
from tests.doubles.raw_target import RawTarget
from tests.servers import pairs
from tests.servers.merging import asking
from tests.servers.pairs import OPT_OUT, teach

pytestmark = pytest.mark.server

SNAPSHOTS = 64  # tokens between the states that the prefix cache keeps
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
OTHER_WAYS = [
    pytest.param(setup, marks=pytest.mark.exhaustive) for setup in ("qwen3_next-graphs", "qwen3_5-eager")
]


@pytest.fixture(scope="module", params=["qwen3_next-eager", "qwen3_5-graphs", *OTHER_WAYS])
def pair(request, tmp_path_factory):
    (name, way), folder = request.param.split("-"), tmp_path_factory.mktemp(request.param)
    interval = f"--mamba-track-interval={SNAPSHOTS}"
    flags = interval, "--enable-streaming-session"
    with pairs.started_pair(folder, name, way == "graphs", *flags, target_env=RETRACTING) as pair:
        yield pair


target = pytest.fixture(name="target")(pairs.fresh_target)
drafter = pytest.fixture(name="drafter")(pairs.fresh_drafter)


def test_replies_are_exact_with_a_right_a_partly_right_and_a_wrong_drafter(pair, target):
    pairs.assert_exact_with_each_mock(target)
    assert not pair.has_graphs or target.server.status()["replays"].keys() == {"1", "4", "8"}


@pytest.mark.parametrize("sampling", [{}, OPT_OUT], ids=["in a verify", "in a decode step"])
def test_the_next_turn_starts_from_a_state_that_the_reply_left(target, sampling):
    prompt = prompt_of(1, SNAPSHOTS - 10)
    reply = teach(target, prompt, 20)
    target.server.flush()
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


def test_a_streaming_session_never_goes_on_from_a_state_past_its_last_turn(target):
    server, history = target.server, []
    server.retune(width=8)
    server.flush()
    session = server.post("/open_session", {"capacity_of_str_len": 1000, "streaming": True}).json()
    with server.accepting_drafts():
        for turn, last in enumerate((5, 12, None, 11, None)):
            prompt = prompt_of(30 + turn, 18)
            reply = teach(target, history + prompt, 16)
            stops = [] if last is None else [reply[last]]
            got = server.generate(prompt, 16, {"session_params": {"id": session}}, stop_token_ids=stops)
            assert got["output_ids"] == (reply[: reply.index(*stops) + 1] if stops else reply)
            history += prompt + got["output_ids"]
    assert got["meta_info"]["cached_tokens"] >= SNAPSHOTS
    assert server.post("/close_session", {"session_id": session}).ok


def test_retracted_requests_resume(pair, target):
    if pair.has_graphs:
        pytest.skip("SGLang retracts on demand only in batches beyond these graphs")
    prompts = [prompt_of(seed, 40) for seed in range(12)]
    expected = [teach(target, prompt, 40) for prompt in prompts]
    target.server.flush()
    with target.server.accepting_drafts():
        replies = target.server.generate(prompts, 40)
    assert [reply["output_ids"] for reply in replies] == expected
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


def test_a_drafter_goes_on_from_the_right_state_after_every_kind_of_rollback(drafter):
    """A wrong state only lowers acceptance, so no check of replies could notice it."""
    with RawTarget(drafter.port) as target:
        for number, (length, accepted) in enumerate([(1, 0), (70, 2), (300, 7), (9, 5)]):
            text = prompt_of(number, length)
            target.prefill(number, text)
            tested = target.drafts_after(number, length, [], [], 7)
            drafter.judge.check(text, tested + target.drafts_after(number, length, [], tested, 8))
            # A repair, copied drafts of two lengths, and a rollback into the longer ones
            copied = prompt_of(10 + number, 12)
            rounds = (
                ([*tested[:accepted], 40], []),
                ([41], copied[:2]),
                ([42], copied),
                ([*copied[:6], 43], []),
            )
            for delta, tested in rounds:
                drafts = target.drafts_after(number, len(text), delta, tested, 4, rows=4, ahead=True)
                text += delta
                drafter.judge.check(text + tested, drafts)


def test_a_drafters_own_users_keep_their_states_and_their_snapshots(drafter):
    """They come in more than the states that are left, and each passes a snapshot between two drafts."""
    server, prompts = drafter.server, [prompt_of(seed, SNAPSHOTS - 6) for seed in range(16)]
    server.flush()
    with asking(drafter.port, sequences=2) as drafted:
        reply = server.tokens(prompts[0], 10)
        turn = prompts[0] + reply + prompt_of(20, 5)
        answer = server.generate(turn, 8)
    assert answer["meta_info"]["cached_tokens"] == SNAPSHOTS
    drafter.judge.check(turn, answer["output_ids"])
    for text, drafts in drafted[:: 1 + len(drafted) // 10]:
        drafter.judge.check(text, drafts)
    evicted = server.total("evicted_sequences")
    with RawTarget(drafter.port) as target:
        for number in range(server.status()["limits"]["sequences"]):
            target.prefill(number, prompts[number])
        for prompt, reply in zip(prompts, server.generate(prompts, 8), strict=True):
            drafter.judge.check(prompt, reply["output_ids"])
    assert server.total("evicted_sequences") > evicted


def test_a_small_model_of_the_family_drafts_for_a_target(target, drafter):
    pairs.assert_exact_with_the_real_drafter(target, ["serial", "parallel"])
