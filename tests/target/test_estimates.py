"""What one request does to the drafter must not be held against the requests after it."""

import pytest

from spectre.target.policy.costs import CostTable
from tests.target.rig import Pair


def cpu_pair(mode="auto"):
    """A 44 ms draft step and a 200 ms verify."""
    pair = Pair(
        mode, {"quality": 0.8, "step_seconds": 0.044}, verify=lambda batch, width: 0.19 + 0.01 * width
    )
    pair.slow_prefills(0.001)
    return pair


def step_seconds(pair):
    return pair.status["live"]["draft_step_seconds"]


def assert_short_requests_are_drafted(pair):
    for _ in range(2):
        assert pair.serve(24) >= 8
    assert step_seconds(pair) == pytest.approx(0.046, rel=0.2)


@pytest.mark.parametrize("mode", ["auto", "hybrid"])
def test_a_long_prefill_is_no_draft_step_and_no_miss(mode):
    pair = cpu_pair(mode)
    pair.serve(100)
    before = step_seconds(pair)
    pair.slow_prefills(0.015)
    pair.serve(60, length=1000)
    assert pair.diagnosis in ("helping", "drafter prefilling")
    assert step_seconds(pair) < 1.1 * before
    assert pair.status["totals"]["timeouts"] == 0
    pair.target.idle(1)
    assert_short_requests_are_drafted(pair)


def test_the_wait_behind_a_neighbours_prefill_is_forgotten_when_it_ends():
    pair = cpu_pair()
    pair.start(2000)
    pair.run(40)
    before = step_seconds(pair)
    pair.slow_prefills(0.015)
    pair.start(2000, length=400)
    for _ in range(100):
        pair.run(1)
        assert step_seconds(pair) < 1.2 * before
    assert all(pair.placement(pair.run(1)[0].requests[i]).ready for i in (0, 1))
    assert pair.status["live"]["width"] > 1
    assert pair.status["totals"]["breaker_trips"] == 0


@pytest.mark.parametrize("has_history", [True, False])
def test_steps_at_a_long_context_do_not_price_short_ones(has_history):
    pair = cpu_pair()
    pair.drafter.engine.context_seconds = 1e-4
    if has_history:
        pair.serve(100)
    pair.serve(120, length=1900)
    assert step_seconds(pair) > 0.15
    pair.target.idle(1)
    assert_short_requests_are_drafted(pair)


@pytest.mark.parametrize("what", ["steps", "link"])
def test_the_first_request_after_a_slow_spell_gets_drafts_again(what):
    pair = cpu_pair()
    pair.serve(100)
    slowed, name = (pair.drafter.engine, "step_seconds") if what == "steps" else (pair.world.wire, "delay")
    usual = getattr(slowed, name)
    setattr(slowed, name, 0.3)
    pair.serve(270)
    assert pair.status["live"]["width"] == 1
    setattr(slowed, name, usual)
    pair.target.idle(6)
    assert_short_requests_are_drafted(pair)


def test_a_shape_that_settles_as_a_slow_spell_begins_is_not_charged_for_it_twice():
    table = CostTable()
    for width, seconds, runs in ((1, 0.01, 20), (2, 0.1, 3), (1, 0.1, 3)):
        for _ in range(runs):
            table.observe(1, width, seconds)
    assert table.seconds(1, 1) == pytest.approx(0.1, rel=0.2)
    assert table.seconds(1, 2) < 2 * table.seconds(1, 1)


def test_a_slow_verify_leaves_the_plain_steps_before_it_timed():
    table = CostTable()
    for width, seconds, runs in ((4, 0.01, 4), (1, 0.008, 3), (4, 0.015, 1)):
        for _ in range(runs):
            table.observe(1, width, seconds)
    assert table.is_settled(1, 1)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("slowdown", [2, 3, 15])
def test_drafts_are_used_whenever_the_targets_slow_spell_begins(slowdown, ragged):
    def accepted(onset):
        seconds = [0.04 / slowdown]
        drafter = {"quality": 0.8, "step_seconds": 0.001}
        pair = Pair(drafter=drafter, verify=lambda batch, width: seconds[0] + 1e-4 * width, is_ragged=ragged)
        pair.time_plain_rounds(1, 100)
        pair.start(200)
        pair.run(onset)
        seconds[0] = 0.04
        pair.run(200)
        assert pair.coordinator.policy.verify.seconds(1, 1) < 2 * 0.04
        return pair.status["totals"]["accepted_tokens"]

    assert {onset: count for onset in range(16) if (count := accepted(onset)) < 90} == {}


def test_a_cost_that_probes_never_measure_is_tried_again_in_the_end():
    pair = Pair(drafter={"quality": 0.9}, verify=lambda batch, width: 0.02 + 0.001 * width, context_keep=1.0)
    engine, decode, slow = pair.drafter.engine, pair.drafter.engine.decode, [True]

    def stalls_at_eight_rows(feeds, *chain):
        stalls = slow[0] and len(set(feeds.rows)) > 4
        engine.step_seconds = 0.03 if stalls else 0.002
        return decode(feeds, *chain)

    engine.decode = stalls_at_eight_rows
    for _ in range(8):
        pair.start(20000, length=2100)
    pair.run(200)
    assert pair.status["live"]["width"] == 1
    slow[0] = False
    pair.run(1300)
    assert pair.status["live"]["width"] == 4


def test_a_drafter_that_dies_in_a_prefill_is_not_waited_for_round_after_round():
    pair = Pair("ordinary")
    pair.slow_prefills(0.0002)
    pair.start(2000)
    pair.run(20)
    pair.start(2000, length=4000)
    pair.run(3)
    pair.drafter.paused, waited = True, pair.status["totals"]["draft_wait_seconds"]
    pair.run(150)
    assert pair.status["drafters"][0]["state"] == "unresponsive"
    assert pair.status["totals"]["draft_wait_seconds"] - waited < 0.1


def test_one_odd_sample_moves_a_settled_cost_little():
    for odd in (0.001, 10.0):
        costs = CostTable()
        for seconds in (0.1, 0.1, 0.1, odd):
            costs.observe(1, 1, seconds)
        assert costs.seconds(1) == pytest.approx(0.1, rel=0.15)
        assert costs.seconds(1) != 0.1


@pytest.mark.parametrize(("before", "after"), [(0.003, 0.033), (0.033, 0.003)])
@pytest.mark.parametrize("rounds_late", [0, 1, 2, 3, 6])
def test_a_shape_first_run_as_every_forward_changes_speed_is_not_mispriced(before, after, rounds_late):
    costs = CostTable()
    for seconds in [before] * 10 + [after] * rounds_late:
        costs.observe(1, 1, seconds)
    costs.observe(1, 2, 1.1 * after)
    for _ in range(30):
        costs.observe(1, 1, after)
    assert costs.seconds(1, 1) == pytest.approx(after, rel=0.05)
    assert costs.seconds(1, 2) == pytest.approx(1.1 * after, rel=0.15)


@pytest.mark.parametrize("plain_rounds", [3, 8])
def test_drafts_are_used_once_a_sudden_slow_down_makes_them_pay(plain_rounds):
    added = [0.0]
    pair = Pair(
        drafter={"quality": 0.7, "step_seconds": 0.004},
        verify=lambda batch, width: 0.003 + 0.0003 * width + added[0],
    )
    pair.time_plain_rounds(1, plain_rounds)
    added[0] = 0.03
    assert pair.serve(120) >= 40
    assert pair.diagnosis == "helping"


def test_a_shape_whose_first_runs_were_lucky_does_not_make_the_others_dearer():
    costs = CostTable()
    for width, seconds in [(1, 0.1)] * 20 + [(2, 0.16)] + [(2, 0.2)] * 40:
        costs.observe(1, width, seconds)
    assert costs.seconds(1, 2) == pytest.approx(0.2, rel=0.01)
    assert costs.seconds(1, 1) == pytest.approx(0.1, rel=0.05)
