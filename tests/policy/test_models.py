"""The cost model, the acceptance model and the allocator, each against values that are known."""

import math
import random

import numpy as np
import pytest

from spectre.policy.acceptance import Acceptance
from spectre.policy.allocate import VerifyCosts, allocate
from spectre.policy.cost import CostModel, Shape
from spectre.policy.values import NO_DRAFT, Draft, Layout

SURE, UNSURE = 250, 80


def fitted(seconds, shapes, model=None, repeats=60):
    model = model or CostModel.prior(200_000)
    for shape in shapes * repeats:
        model = model.after(shape, seconds(shape))
    return model


def knee(shape):
    return 0.03 * max(shape.tokens, 8) * 1.5**shape.busy + 1e-6 * shape.kv_tokens


SIZES = [Shape(tokens, 4) for tokens in (4, 6, 8, 12, 16, 32)]


def test_a_knee_the_kv_and_a_busy_neighbour_are_told_apart():
    shapes = [*SIZES, Shape(4, 4, 10**5), Shape(16, 4, 3 * 10**5), Shape(8, 4, busy=1.0)]
    model = fitted(knee, shapes)
    for shape in (*shapes, Shape(32, 4, 2 * 10**5), Shape(16, 4, busy=0.5)):
        assert model.seconds(shape) == pytest.approx(knee(shape), rel=0.07)


@pytest.mark.parametrize("drift", [0.6, 1.4, 3.0])
def test_a_drift_that_one_shape_shows_moves_the_others_too(drift):
    model = fitted(lambda shape: drift * knee(shape), [Shape(8, 4)], fitted(knee, SIZES), repeats=4)
    assert [model.seconds(s) / knee(s) for s in SIZES] == pytest.approx([drift] * len(SIZES), rel=0.07)


def test_a_change_that_comes_with_shorter_contexts_is_put_down_to_them():
    def step(shape):
        return 0.002 + 2e-6 * shape.kv_tokens

    long, short = Shape(1, 0, 4000), Shape(1, 0, 400)
    model = fitted(step, [short], fitted(step, [long]))
    assert [model.seconds(long), model.seconds(short)] == pytest.approx([step(long), step(short)], rel=0.15)


def test_one_stall_changes_nothing():
    model = fitted(knee, SIZES).after(Shape(8, 4), 20.0)
    assert [model.seconds(s) / knee(s) for s in SIZES] == pytest.approx([1] * len(SIZES), rel=0.05)


def test_doubt_is_large_where_nothing_was_measured():
    model = fitted(knee, SIZES)
    assert model.doubt(Shape(16, 4), Shape(8, 4)) < 0.03 < 0.2 < model.doubt(Shape(128, 4), Shape(8, 4))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(5))
def test_no_timings_that_a_reply_may_hold_break_the_model(seed):
    draws, model = random.Random(seed), CostModel.prior(40_000)
    for _ in range(1000):
        rows = draws.choice((1, 2, 7, 256, 2**31 - 1))
        shape = Shape(rows, 0, rows * draws.choice((0, 100, 2**20)))
        model = model.after(shape, draws.choice((5e-324, 1e-9, 0.002, 3600.0)))
        assert 0 < model.seconds(Shape(8, 0, 800)) <= model.seconds(Shape(9, 0, 900)) < math.inf
        assert math.isfinite(model.doubt(shape, Shape(1)))


def taught(shares):
    acceptance = Acceptance()
    for _ in range(20):
        tried = b"".join(bytes([stated]) * 100 for stated in shares)
        acceptance.observe(tried, b"".join(bytes([s]) * round(100 * share) for s, share in shares.items()))
    return acceptance


def draft(*stated):
    return Draft(list(range(len(stated))), "remote", bytes(stated))


def chances(acceptance, drafts):
    return acceptance.cumulative(drafts, [len(each.tokens) for each in drafts])


@pytest.mark.parametrize("shares", [{SURE: 0.95, UNSURE: 0.3}, {SURE: 0.1, UNSURE: 0.9}, {0: 0.8}])
def test_a_stated_probability_is_worth_what_its_like_have_passed(shares):
    worth = chances(taught(shares), [draft(stated) for stated in shares])
    assert worth.ravel() == pytest.approx(list(shares.values()), abs=0.01)


def test_a_few_wrong_guesses_outweigh_a_long_good_record():
    acceptance = taught({SURE: 0.95, UNSURE: 0.5})
    for _ in range(12):
        acceptance.observe(bytes([SURE] * 8), b"")
    assert chances(acceptance, [draft(SURE), draft(UNSURE)]).max() < 0.25


def test_a_draft_is_reached_only_through_those_before_it_and_a_copy_by_its_own_odds():
    copy = Draft([1, 2], expected=[0.0, 0.8, 1.4, 1.9])
    worth = chances(taught({SURE: 0.9, UNSURE: 0.5}), [draft(SURE, UNSURE, SURE), draft(UNSURE), copy])
    assert worth.ravel() == pytest.approx([0.9, 0.45, 0.405, 0.5, 0, 0, 0.8, 0.6, 0], abs=0.01)


@pytest.mark.parametrize(("longer", "wins"), [([0, 1, 3], True), ([0, 9, 3], False)])
def test_of_two_drafts_the_likelier_wins_unless_the_other_extends_it(longer, wins):
    better, short, long = (
        taught({SURE: 0.9}).better,
        draft(SURE, SURE),
        Draft(longer, expected=[0, 0.5, 0.7, 0.8]),
    )
    assert better(short, long) == better(long, short) == (long if wins else short)
    assert better(NO_DRAFT, long) == better(long, NO_DRAFT) == long


@pytest.mark.parametrize(
    ("layout", "rate", "lengths"),
    [
        (Layout([1, 2, 4], True), 30, [3, 0, 1, 0]),  # The four tokens that are free go to the likeliest.
        (Layout([1, 2, 4], True), 5, [3, 2, 2, 1]),
        (Layout([1, 2, 4], True, (12, 32)), 30, [3, 2, 2, 1]),  # A bucket is paid for whole.
        (Layout([1, 2, 4]), 30, [1, 1, 1, 1]),  # and so is a width
        (Layout([1, 2, 4]), 5, [3, 3, 3, 3]),
    ],
)
def test_drafts_are_verified_while_they_are_worth_their_time(layout, rate, lengths):
    model = fitted(knee, [shape._replace(is_synchronous=True) for shape in SIZES])
    costs = VerifyCosts(model, Shape(4, 4), layout)
    worth = np.array([[0.95, 0.9, 0.85], [0.4, 0.38, 0], [0.95, 0.3, 0], [0.3, 0, 0]])
    assert allocate(worth, costs, rate, is_floor=False)[2:] == (lengths, 0.0)
