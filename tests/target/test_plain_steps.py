"""A gain is claimed only against plain steps that were really timed, and timing them costs little."""

import pytest

from spectre.policy.tuning import AT_REST
from spectre.settings import MODES
from tests.target.rig import Pair, limits

PLAIN = 0.025


def dear_verify(batch, width):
    """Even drafts that all pass save nothing."""
    return PLAIN * batch * width


def cheap_verify(batch, width):
    return PLAIN + 0.001 * width


def verdicts(pair, rounds):
    return [pair.run(1) and pair.diagnosis for _ in range(rounds)]


@pytest.mark.parametrize("mode", MODES)
def test_a_slow_warm_up_step_is_no_plain_cost(mode):
    warm_up = [4 * PLAIN]
    pair = Pair(mode, verify=lambda b, w: warm_up.pop() if warm_up else dear_verify(b, w), widths=(4,))
    pair.time_plain_rounds(1, rounds=1)
    pair.start(2000)
    seen = verdicts(pair, 200)
    assert "helping" not in seen and seen[-1] == "verify too costly"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("verify", [dear_verify, cheap_verify])
def test_every_mode_reports_its_real_gain_with_no_undrafted_traffic(mode, verify):
    pair = Pair(mode, verify=verify)
    gain = pair.target.generate(pair.world.prompts(1), 600) * verify(1, 1)
    assert pair.status["last_minute"]["gain"] == pytest.approx(gain, rel=0.04)
    assert (pair.diagnosis == "helping") == (gain > 1.05)


def test_a_gain_at_one_batch_says_nothing_of_another():
    pair = Pair("ordinary", verify=lambda b, w: cheap_verify(b, w) if b == 1 else dear_verify(b, w))
    pair.serve(60)
    assert pair.diagnosis == "helping"
    for _ in range(8):
        pair.start(2000)
    seen = verdicts(pair, 80)
    assert seen[-1] == "batch too large"
    assert "helping" not in seen[5:]


def test_plain_steps_that_a_busy_drafter_slowed_are_timed_again():
    crowding = [2.0]
    pair = Pair("hybrid", verify=lambda batch, width: crowding[0] * dear_verify(batch, width))
    pair.time_plain_rounds(1, rounds=10)
    crowding[0] = 1.0
    pair.start(2000)
    assert "helping" not in verdicts(pair, 200)


def test_verifies_that_grow_dearer_are_not_taken_for_a_slower_machine():
    verify = [cheap_verify]
    pair = Pair("ordinary", verify=lambda batch, width: verify[0](batch, width))
    pair.start(10**4)
    assert verdicts(pair, 50)[-1] == "helping"
    verify[0] = dear_verify
    pair.run(512)
    pair.target.idle(61)
    assert verdicts(pair, 50)[-1] == "verify too costly"


@pytest.mark.parametrize("batch", [1, 24])
@pytest.mark.parametrize("mode", ["parallel", "hybrid", "auto"])
def test_timing_costs_under_half_a_percent_and_is_no_fault_of_the_drafter(mode, batch):
    pair = Pair(mode, {"quality": 1.0, "limits": limits(step_rows=256)}, verify=cheap_verify)
    for _ in range(batch):
        pair.start(10**4)
    pair.run(20)
    before, began = pair.status["totals"], pair.target.now
    assert [proposal.width for proposal in pair.run(1024)].count(1) >= 1
    totals = pair.status["totals"]
    rate = (totals["committed_tokens"] - before["committed_tokens"]) / (pair.target.now - began)
    assert rate > 0.995 * 4 * batch / cheap_verify(batch, 4)
    assert totals["late_lookaheads"] == totals["rollbacks"] == totals["timeouts"] == 0


def test_a_plain_step_waits_for_nobody_and_leaves_no_look_ahead_late():
    pair = Pair("ordinary", {"quality": 1.0, "step_seconds": 0.02}, verify=cheap_verify)
    pair.start(1000)
    for _ in range(20):
        before, (proposal,) = pair.status["totals"], pair.run(1)
        if proposal.plan.is_plain:
            break
    assert (proposal.width, proposal.waited, proposal.shape.is_synchronous) == (1, 0.0, False)
    # The look-ahead outlasts that step, so more follow, until one has the drafter at rest.
    *steps, wide = [proposal, *pair.run(3)]
    assert [(step.width, step.drafter_seconds > AT_REST * PLAIN) for step in steps] == [
        (1, True),
        (1, True),
        (1, False),
    ]
    assert wide.width == 4
    assert pair.status["totals"]["late_lookaheads"] == before["late_lookaheads"]
    assert pair.status["totals"]["timeouts"] == 0


def test_a_wait_that_brings_no_draft_is_a_cost_of_its_round():
    pair = Pair("parallel", {"quality": 1.0, "step_seconds": 0.02}, verify=cheap_verify)
    request = pair.start(1000)
    pair.run(20)
    request.max_length, waited = len(request.tokens) + 1, pair.status["totals"]["draft_wait_seconds"]
    (last,) = pair.run(1)
    assert last.waited == pytest.approx(pair.status["totals"]["draft_wait_seconds"] - waited)
    assert last.waited > 0
