"""Drafts from a request's own text, in real rounds on the CPU's measured costs."""

import sys

import numpy as np
import pytest

from spectre.settings import MODES
from tests.doubles import memory_fleet, toy_engine
from tests.doubles.memory_fleet import World
from tests.doubles.toy_engine import VOCAB, reference
from tests.target.rig import Pair, limits

# A verify of SmolLM2-1.7B on one core
ROWS, MILLISECONDS = (1, 2, 4, 6, 8, 12, 14, 16, 32), (254, 242, 247, 286, 304, 432, 501, 566, 1113)
WIDTHS = (2, 3, 4, 5, 6, 8)
TOKENS = 300
DRAFTERS = {
    "none": None,
    "good": {"quality": 0.8, "step_seconds": 0.028},
    "useless": {"quality": 0.0, "step_seconds": 0.028},
    "slow": {"quality": 0.8, "step_seconds": 0.12},
}


def endless_model(context):
    """It permutes the triples of tokens, so a reply takes very long to repeat itself."""
    oldest, *others = context[-3:]
    return (oldest + hash(tuple(others)) // 1000) % VOCAB


@pytest.fixture(autouse=True)
def _only_prompts_are_copied(monkeypatch):
    for module in (toy_engine, memory_fleet):
        monkeypatch.setattr(module, "target_model", endless_model)


def cpu_verify(batch, width):
    return np.interp(batch * width, ROWS, MILLISECONDS) * max(1, batch * width / ROWS[-1]) / 1e3


def gpu_verify(batch, width):
    return 0.02 + 0.00005 * batch * width


def auto_pair(drafter, widths=WIDTHS, verify=gpu_verify):
    return Pair("auto", drafter, widths=widths, verify=verify, no_lookup=False)


def lone_target(widths, verify):
    return World().add_target("auto", widths, verify, no_lookup=False)


def cpu_target(drafter, no_lookup=False):
    world = World()
    if DRAFTERS[drafter]:
        world.add_drafter(**DRAFTERS[drafter])
    return world.add_target("auto", WIDTHS, cpu_verify, no_lookup=no_lookup)


def copying(seed=0, count=TOKENS, edits=0):
    """A prompt that holds its own reply, but for some tokens that were replaced, added or dropped."""
    cue = [seed % VOCAB, 2 + seed // VOCAB, 3]
    text = reference(cue, count)
    for edit in range(edits, 0, -1):
        at = edit * count // (edits + 1)
        other = (text[at] + 1) % VOCAB
        text[at : at + 1] = ([other], [other, text[at]], [])[edit % 3]
    return [*text, *cue]


def speed_up(target, prompts, count=TOKENS):
    return target.generate(prompts, count) * cpu_verify(len(prompts), 1) / len(prompts)


def waits_for_tokens(target, rounds):
    """For each round, whether it gave up its overlap."""
    return [target.run_round().shape.is_synchronous for _ in range(rounds)]


@pytest.mark.parametrize("edits", [0, 10])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_copying_and_light_editing_are_fast_whatever_the_drafter(drafter, edits):
    target = cpu_target(drafter)
    assert speed_up(target, [copying(edits=edits)]) >= (4.5 if drafter == "good" else 4.0)
    totals = target.coordinator.totals
    assert 0.6 * TOKENS < totals.lookup_accepted_tokens <= totals.accepted_tokens
    assert totals.lookup_accepted_tokens <= totals.lookup_drafted_tokens <= totals.drafted_tokens
    assert totals.timeouts == totals.breaker_trips == 0


@pytest.mark.parametrize("batch", [1, 4, 16])
@pytest.mark.parametrize("drafter", ["none", "good"])
def test_text_that_copies_nothing_is_no_slower(drafter, batch):
    targets = [cpu_target(drafter, no_lookup=off) for off in (False, True)]
    with_lookup, without = (speed_up(t, t.network.prompts(batch), 200) for t in targets)
    assert with_lookup >= 0.995 * without


@pytest.mark.parametrize("batch", [1, 128])
def test_rounds_with_nothing_worth_verifying_keep_their_overlap(batch):
    target = lone_target((4, 8), gpu_verify)
    target.submit(target.network.prompts(batch), 1000, 0.1)
    assert sum(waits_for_tokens(target, 200)) <= 2


def test_copies_keep_the_overlap_where_a_wider_verify_costs_what_it_gains():
    target = lone_target(WIDTHS, lambda batch, width: 0.01 * batch * width)
    target.submit([copying(seed, 2000) for seed in range(16)], 2000, 0.1)
    began = target.now
    assert sum(waits_for_tokens(target, 400)[200:]) < 20
    assert target.coordinator.totals.committed_tokens * 0.01 > 0.98 * (target.now - began)


def test_the_overlap_comes_back_when_a_copy_ends():
    target = lone_target((4, 8), gpu_verify)
    target.start(copying(count=100), 1000)
    waits = waits_for_tokens(target, 100)
    assert sum(waits[:25]) > 12 and sum(waits[35:]) <= 2


def test_no_round_is_lost_to_overlap_where_a_copy_resumes():
    target = lone_target((4, 8), gpu_verify)
    target.start(copying(edits=10), TOKENS)
    assert all(
        p.shape.is_synchronous or p.plan.is_plain for p in [target.run_round() for _ in range(45)][10:]
    )


def test_a_stall_in_a_widths_first_round_does_not_rule_it_out():
    stalls = [1.0]
    target = lone_target((4, 8), lambda batch, width: 0.02 + (stalls.pop() if width == 8 and stalls else 0.0))
    target.generate([copying(count=600)], 600)
    assert not stalls and target.widths[-20:].count(8) > 17


@pytest.mark.parametrize(("mode", "off"), [*((mode, False) for mode in MODES[:-1]), ("auto", True)])
def test_only_auto_looks_up_and_only_if_it_may(mode, off):
    pair = Pair(mode, no_lookup=off)
    pair.target.generate([copying()], TOKENS)
    assert pair.status["totals"]["lookup_drafted_tokens"] == 0 < pair.status["totals"]["accepted_tokens"]


def test_no_copy_is_verified_in_a_round_that_must_be_plain():
    target = cpu_target("none")
    request = target.start(copying(), TOKENS)
    assert 8 in [target.run_round().width for _ in range(20)][-2:]
    proposal = target.coordinator.propose([request], target.catch_up, 8, may_draft=False)
    assert proposal.width == 1 and not proposal.shape.is_synchronous


def test_a_missing_drafter_is_still_named():
    pair = auto_pair({})
    pair.drafter.service.leave()
    pair.target.idle(0.1)
    pair.target.generate([copying()], TOKENS)
    assert pair.status["totals"]["lookup_accepted_tokens"] > 150
    assert pair.diagnosis == "no drafter"


def test_copies_help_but_are_no_credit_to_a_useless_drafter():
    pair = auto_pair({"quality": 0.0})
    pair.start(10**4)
    pair.run(100)
    pair.finish()
    pair.target.generate([copying(count=1000)], 1000)
    assert pair.diagnosis == "helping"
    assert pair.status["live"]["acceptance"] < 0.1 and pair.status["live"]["width"] == 1


def test_probes_measure_the_drafter_while_copies_are_verified():
    pair = auto_pair({"quality": 1.0, "step_seconds": 0.04}, verify=lambda batch, width: 0.02 + 0.002 * width)
    pair.target.generate([copying(count=2000)], 2000)
    assert pair.status["live"]["width"] == 1 and pair.target.widths[-20:].count(8) > 17
    assert pair.status["live"]["acceptance"] > 0.9
    assert pair.status["totals"]["rollbacks"] == 0 < pair.status["totals"]["lookaheads"]


def test_a_copy_runs_past_a_shared_drafters_depth_and_its_look_ahead_follows():
    pair = auto_pair({"quality": 1.0})
    pair.target.start(copying(), 600)
    pair.drafter.service.scheduler.valve.observe(pair.drafter.now, True)
    sources = [(p.drafts[0].source, p.width) for p in pair.run(80)]
    assert sources[15:35] == [("lookup", 8)] * 20 and sources[-10:] == [("remote", 4)] * 10
    assert pair.status["totals"]["rollbacks"] <= 2


def test_no_round_waits_for_drafts_that_a_copy_makes_needless():
    pair = auto_pair({"quality": 0.7, "step_seconds": 0.008})
    pair.serve(200)
    assert pair.status["totals"]["draft_wait_seconds"] > 0
    pair.target.start(copying(count=600), 600)
    pair.run(15)
    pair.drafter.engine.step_seconds = 0.025  # Its look-aheads now come a little late.
    before = pair.status["totals"]
    assert {proposal.waited for proposal in pair.run(20)} == {0.0}
    assert pair.status["totals"]["lookaheads"] < before["lookaheads"] + 15
    assert pair.status["totals"]["late_lookaheads"] == before["late_lookaheads"]


def test_a_look_ahead_that_fails_with_a_copy_is_not_held_against_the_drafter():
    pair = auto_pair({"quality": 1.0})
    pair.target.start(copying(count=600, edits=15), 600)
    pair.drafter.service.scheduler.valve.observe(pair.drafter.now, True)
    proposals = pair.run(600)
    totals = pair.status["totals"]
    assert totals["lookup_drafted_tokens"] > totals["lookup_accepted_tokens"] and totals["rollbacks"]
    assert all(proposal.guesses.tried == proposal.guesses.survived for proposal in proposals)
    assert pair.status["live"]["acceptance"] > 0.98


@pytest.mark.parametrize("copiers", [8, 64])
def test_feeding_copies_to_the_drafter_is_no_miss_at_a_large_batch(copiers):
    drafter = {"quality": 0.8, "step_seconds": 0.001, "limits": limits(sequences=64)}
    pair = auto_pair(drafter, (4, 8))
    prompts = [copying(seed, edits=5) for seed in range(copiers)] + pair.world.prompts(64 - copiers)
    pair.target.generate(prompts, 500)
    totals = pair.status["totals"]
    assert totals["lookup_accepted_tokens"] > 100 * copiers
    assert totals["timeouts"] == totals["breaker_trips"] == 0


def test_a_look_aheads_deadline_allows_for_the_copies_that_it_must_read():
    pair = auto_pair({"quality": 0.8, "step_seconds": 0.004, "limits": limits(step_rows=8)}, (4, 8))
    pair.drafter.service.scheduler.valve.observe(pair.drafter.now, True)
    pair.target.generate(pair.world.prompts(8), 200)
    for seed in range(8):
        pair.target.start(copying(seed, 400), 400)
    pair.run(10)
    (drafter,), before = pair.coordinator.fleet.usable, pair.status["totals"]
    assert [draft.source for draft in pair.run(1)[0].drafts] == ["lookup"] * 8
    assert drafter.awaited.expected - drafter.awaited.sent > (7 + drafter.awaited.growth.least - 1) * 0.004
    pair.run(30)
    assert pair.status["totals"]["timeouts"] == before["timeouts"] == 0


def test_a_closed_requests_index_is_freed():
    target = cpu_target("none")
    request = target.start(copying(), TOKENS)
    target.run_round()
    holders = [sys.getrefcount(request.tokens)]
    target.coordinator.close(request)
    holders.append(sys.getrefcount(request.tokens))
    target.run_round()  # Under overlap it can be in one more batch.
    holders.append(sys.getrefcount(request.tokens))
    assert holders[0] - 1 == holders[1] == holders[2]
