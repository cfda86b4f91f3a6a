"""Both roles short of memory: pages of 16, forced retraction, a short drafter context, and overlap off."""

import pytest

from rigs.servers import FORKING, Sglang, assert_whole, free_port, together
from rigs.tiny_models import EOS_ID
from rigs.traffic import prompt_of
from tests.doubles.penalised import PENALTIES, penalised_reply
from tests.servers.merging import KINDS, SEEDED, assert_sharing_changes_nothing

pytestmark = pytest.mark.server
PORT = free_port()


@pytest.fixture(scope="module")
def pair(models, plain):
    flags = ("--page-size", 16, "--max-total-tokens", 2048, "--disable-overlap-schedule")
    flags += ("--spectre-zmq-port", PORT, "--enable-deterministic-inference")
    env = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "23"}
    target_flags = ("--speculative-algorithm", "SPECTRE")
    draft_flags = ("--spectre-role", "draft", "--context-length", 128)
    with (
        Sglang(
            "tight-target", models.target, models.logs, *flags, *target_flags, env=env, module=FORKING
        ) as target,
        Sglang(
            "tight-drafter", models.draft, models.logs, *flags, *draft_flags, env=env, module=FORKING
        ) as drafter,
    ):
        yield target.ready(), drafter.ready()


@pytest.fixture(params=["ordinary", "parallel", "auto"])
def target(request, pair):
    target, drafter = pair
    target.retune(mode=request.param, width=4, context_keep=0)
    target.await_drafters(1)
    yield target
    assert target.total("internal_errors") == 0
    assert_whole(drafter)


def test_prompts_at_page_edges(plain, target):
    for length in (15, 16, 17):
        assert target.tokens(prompt_of(length, length), 70) == plain.tokens(prompt_of(length, length), 70)
    target.flush()


def test_retraction_on_both_servers(plain, target, pair):
    drafter = pair[1]
    prompts, own_prompts = [prompt_of(seed) for seed in range(64)], [prompt_of(s, 30) for s in range(24)]
    count = 256 if target.status()["mode"] == "ordinary" else 64
    jobs = [(target, prompts, count), (drafter, own_prompts, 90)]
    got, own = together(lambda job: job[0].generate(*job[1:]), jobs)
    for replies, expected in (
        (got, plain.generate(prompts, count)),
        (own, drafter.generate(own_prompts, 90)),
    ):
        assert [reply["output_ids"] for reply in replies] == [reply["output_ids"] for reply in expected]
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)


def test_drafts_are_mixed_with_overlap_off_and_change_no_seeded_sample(pair):
    drafter = pair[1]
    drafter.retune(draft_priority=0)
    try:
        assert assert_sharing_changes_nothing(drafter, PORT, (*KINDS, SEEDED)) >= 100
    finally:
        drafter.retune(draft_priority=1)


def test_penalties_outlast_a_retraction(target, models):
    jobs = [(prompt_of(seed), setting) for seed, setting in enumerate(2 * PENALTIES)]
    got = together(lambda job: target.generate(job[0], 64, **job[1]), jobs)
    for (prompt, setting), reply in zip(jobs, got, strict=True):
        assert reply["output_ids"] == penalised_reply(models.target, prompt, 64, **setting)
    assert any(reply["meta_info"]["num_retractions"] for reply in got)


def test_the_oracle_for_penalties_is_plain_sglang_without_overlap(pair, models):
    """One kind at a time, since SGLang then applies several in the order of a set."""
    for setting in (*PENALTIES[:-1], {"min_new_tokens": 7, "logit_bias": {str(EOS_ID): 100}}):
        assert pair[1].tokens(prompt_of(1), 20, **setting) == penalised_reply(
            models.draft, prompt_of(1), 20, **setting
        )


@pytest.mark.parametrize("keep", [0, 0.5])
def test_requests_longer_than_the_drafters_context(plain, target, keep):
    target.retune(context_keep=keep)
    # The first outgrows it on the way. With part of its context cut, a random drafter is seldom right.
    with target.accepting_drafts():
        assert target.tokens(prompt_of(30, 30), 80) == plain.tokens(prompt_of(30, 30), 80)
    for length in (500, 120):
        in_time = target.total("lookaheads")
        with target.slowed():
            assert target.tokens(prompt_of(length, length), 80) == plain.tokens(prompt_of(length, length), 80)
        assert target.total("lookaheads") > in_time


@pytest.mark.parametrize("sampling", [{}, {"top_k": 20, "top_p": 0.9}])
def test_a_seeded_reply_is_plain_decodings_with_the_drafter_up_slow_or_gone(plain, target, pair, sampling):
    def seeded(server, seed=42):
        return server.tokens(prompt_of(1), 100, temperature=1, sampling_seed=seed, **sampling)

    expected = seeded(plain)
    assert expected != seeded(plain, 43)
    assert seeded(target) == expected
    assert together(lambda seed: seeded(target, seed), [42, None, 7])[0] == expected
    if sampling:
        with pair[1].paused():
            assert seeded(target) == expected
            target.await_drafters(0)
            assert seeded(target) == expected
