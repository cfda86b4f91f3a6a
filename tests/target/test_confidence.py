"""A drafter's stated chances are calibrated, and then decide which drafts get rows."""

import pytest

from spectre.target.policy.auto import Auto
from spectre.target.policy.confidence import Confidence
from spectre.target.policy.planner import Plan
from spectre.target.policy.ragged import Ragged
from spectre.target.policy.row_costs import rungs
from spectre.target.requests import Request
from spectre.target.round import Draft

SURE, UNSURE = 250, 80


def teach(confidence, shares):
    for stated, share in shares.items():
        passed = round(1000 * share)
        confidence.observe(bytes([stated]) * 1000, bytes([stated]) * (1000 - passed))
    return confidence


def draft(*chances):
    return Draft(list(range(len(chances))), chances=bytes(chances))


def taught(kind, batch, costs):
    policy = kind(range(1, 9))
    teach(policy.confidence, {SURE: 0.95, UNSURE: 0.3})
    for width, seconds in [*costs.items()] * 3:
        policy.verify.observe(batch, width, seconds)
    policy.batch, policy.rounds, policy.current = batch, 1, Plan(8, rate=6.0)
    return policy


@pytest.mark.parametrize("shares", [{SURE: 0.95, UNSURE: 0.3}, {SURE: 0.1, UNSURE: 0.9}, {0: 0.8}])
def test_a_stated_chance_is_worth_what_its_like_have_passed(shares):
    table = teach(Confidence(), shares).table()
    assert {stated: table[stated] for stated in shares} == pytest.approx(shares, abs=0.01)


def test_a_few_wrong_guesses_lower_every_chance():
    confidence = Confidence()
    confidence.observe(tried=bytes([UNSURE]) * 12, failed=bytes([UNSURE]) * 12)
    assert max(confidence.table()) < 0.2


def test_a_draft_is_reached_only_through_those_before_it_and_a_copy_by_its_own_odds():
    confidence = teach(Confidence(), {SURE: 0.9, UNSURE: 0.5})
    copy = Draft([1, 2], gains=[0.0, 0.8, 1.4, 1.9])
    reach = confidence.reach([draft(SURE, UNSURE, SURE, SURE), draft(UNSURE), copy], 3)
    assert reach.ravel() == pytest.approx([0.9, 0.45, 0.405, 0.5, 0, 0, 0.8, 0.6, 0], abs=0.01)


@pytest.mark.parametrize(("stated", "width"), [(SURE, 4), (UNSURE, 1)])
def test_a_padded_verify_is_as_wide_as_the_chances_at_hand_pay_for(stated, width):
    policy = taught(Auto, 4, {w: 0.7 + 0.3 * w for w in range(1, 9)})
    assert policy.choose_width([draft(stated, stated, stated, UNSURE)] * 4) == width


@pytest.mark.parametrize(
    ("last", "lengths"),
    [(draft(UNSURE, SURE), [3, 0, 1, 0]), (Draft([1, 2, 3], gains=[0.0, 0.99, 1.98, 2.97]), [1, 0, 0, 3])],
)
def test_the_rows_that_are_free_go_to_the_likeliest_drafts(last, lengths):
    policy = taught(Ragged, 4, {1: 1.0, 1.5: 1.0, 2: 1.0, 3: 2.0, 4: 3.0})
    requests = [Request([0], max_length=100) for _ in range(4)]
    offers = [draft(SURE, SURE, SURE, UNSURE), draft(UNSURE, SURE), draft(SURE, UNSURE), last]
    width, drafts = policy.allot(requests, dict(zip(requests, offers, strict=True)))
    assert (width, [len(draft.tokens) for draft in drafts]) == (4, lengths)


def test_no_row_goes_to_a_token_past_a_requests_end():
    policy = taught(Ragged, 2, {1: 1.0, 2: 1.0, 3: 1.0, 4: 9.0})
    requests = [Request([0], max_length=length) for length in (3, 100)]
    _, drafts = policy.allot(requests, {request: draft(*[SURE] * 7) for request in requests})
    assert [len(draft.tokens) for draft in drafts] == [1, 3]


def test_costs_are_learned_at_the_same_few_counts_of_rows_at_any_batch():
    assert [[round(batch * width) for width in rungs(batch, 4)] for batch in (1, 4, 7)] == [
        [1, 2, 3, 4],
        [4, 6, 8, 12, 16],
        [7, 12, 16, 24, 32],
    ]
