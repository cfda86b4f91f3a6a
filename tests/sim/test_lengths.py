"""A length for each request, end to end in memory."""

import numpy as np
import pytest
from msgspec import structs

from spectre.draft.engine import Limits
from spectre.draft.job import Job
from spectre.target.report import diagnose, report
from tests.doubles.memory_fleet import World
from tests.doubles.toy_engine import target_model

WIDTHS = (2, 3, 4, 6, 8)


def knee(batch, width):
    """As on a CPU: 8 rows are free, and the rest are bound by arithmetic."""
    return 0.03 * max(batch * width, 8)


def pair(verify=knee, is_ragged=True, quality=0.7, stating=(0.95, 0.3), limits=None, **target):
    """The drafter states one chance when it is right, and another when it is wrong."""
    world = World()
    engine = world.add_drafter(quality, limits=limits).engine
    forward, rank, stated = engine._forward, engine._rank, []

    def noting(row, position):
        ranked, slots = rank(row, position), engine.rows[row][max(0, position - 2) : position + 1]
        stated.append(stating[ranked[0] != target_model([engine.kv[slot] for slot in slots])])
        return ranked

    def state(feeds, top):
        stated.clear()
        step = forward(feeds, top)
        tops = [[chance, min(0.9 * (1 - chance), chance), *[0.001] * 6][:top] for chance in stated]
        return step._replace(probabilities=np.array(tops))

    engine._forward, engine._rank = state, noting
    return world, world.add_target("auto", WIDTHS, verify, is_ragged, **target)


def gain(batch=4, rounds=150, verify=knee, **kind):
    world, target = pair(verify, **kind)
    return gain_of(world, target, batch, rounds, verify), target


def gain_of(world, target, batch, rounds, verify):
    target.submit(world.prompts(batch, 8), 4000, 0.02)
    totals, began = target.coordinator.totals, target.now
    for _ in range(rounds):
        target.run_round()
    return totals.committed_tokens / (target.now - began) * verify(batch, 1) / batch


def test_four_users_get_the_right_eight_rows():
    ragged, target = gain()
    assert ragged > 1.08 * gain(is_ragged=False)[0]
    assert ragged > 1.08 * gain(stating=(0.7, 0.7))[0]
    proposals = [target.run_round() for _ in range(40)]
    assert all(proposal.width in (1, *WIDTHS) for proposal in proposals)
    assert sum(len({len(draft.tokens) for draft in proposal.drafts}) > 1 for proposal in proposals) > 20


def test_the_status_prices_a_ragged_round_by_its_rows():
    measured, target = gain()
    status = report(target.coordinator)
    assert status["last_minute"]["gain"] == pytest.approx(measured, rel=0.05)
    assert status["live"]["predicted_gain"] == pytest.approx(measured, rel=0.1)
    assert status["live"]["acceptance"] == pytest.approx(0.7, abs=0.1)
    assert status["diagnosis"] == "helping"


def test_a_drafter_that_states_the_opposite_is_understood():
    assert gain(stating=(0.3, 0.95))[0] > 0.95 * gain()[0]


@pytest.mark.parametrize("chances", [[], [b""] * 64, [bytes(64)]])
def test_chances_that_are_missing_count_as_none(monkeypatch, chances):
    uninformed, finish = gain(stating=(0.7, 0.7))[0], Job.reply
    monkeypatch.setattr(Job, "reply", lambda *a, **k: structs.replace(finish(*a, **k), chances=chances))
    assert gain()[0] == pytest.approx(uninformed, rel=0.05)


@pytest.mark.parametrize("batch", [1, 4, 16])
def test_a_useless_drafter_that_is_sure_of_itself_costs_next_to_nothing(batch):
    measured, target = gain(batch, quality=0.0, stating=(1.0, 1.0))
    assert measured > 0.98
    assert diagnose(target.coordinator) == "low acceptance"


def test_rows_that_never_pay_are_given_up_cheaply():
    def verify(batch, width):
        return 0.03 * batch * width**1.5

    measured, target = gain(16, rounds=400, verify=verify)
    assert measured > 0.98
    assert target.widths[-100:].count(1) > 90


@pytest.mark.parametrize(("slow_rounds", "later"), [(1, 30), (12, 400)])
def test_rows_that_were_slow_at_first_are_tried_again(slow_rounds, later):
    stalls = [1.0] * slow_rounds

    def verify(batch, width):
        return 0.02 + (stalls.pop() if width > 1 and stalls else 0.0)

    _, target = gain(1, rounds=10, verify=verify, quality=0.9)
    del stalls[:]
    for _ in range(later):
        target.run_round()
    assert sum(width > 1 for width in target.widths[-20:]) > 12


def test_branches_still_save_rollbacks_at_a_batch_of_64():
    def verify(batch, width):
        return 0.04 + 0.0002 * batch * width

    _, target = gain(64, rounds=40, verify=verify, limits=Limits(64, 10**6, 10**5, step_rows=256))
    totals = target.coordinator.totals
    assert target.coordinator.policy.current.fanout > 2
    assert totals.rollbacks < 0.75 * 0.3 * totals.committed_tokens


def test_a_repair_is_shorter_than_a_chain_when_its_later_tokens_are_not_worth_their_wait():
    world, target = pair(lambda batch, width: 0.02, quality=0.6, stating=(0.6, 0.6))
    gain_of(world, target, 1, 200, knee)
    policy = target.coordinator.policy
    assert 0 < policy.repair_depth(1, 1) < policy.current.width - 1


def test_a_copy_takes_rows_alone_with_no_drafter_and_the_rest_of_the_batch_none():
    world = World()
    target = world.add_target("auto", WIDTHS, knee, is_ragged=True, no_lookup=False)
    # The toy model soon loops, and a request that keeps no length gets no drafts.
    copying = target.start(world.prompts(1)[0], 3000)
    others = [target.coordinator.requests.open(None, [1], 0, "short") for _ in range(3)]
    for _ in range(300):
        target.running = [copying, *others]
        proposal = target.run_round()
    assert [len(draft.tokens) > 2 for draft in proposal.drafts] == [True, False, False, False]
