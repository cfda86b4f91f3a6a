"""The policy's parts, each against values worked out by hand."""

from unittest import mock

import pytest

from spectre.link.protocol import Ask, Decoder, Welcome
from spectre.target.drafter import Breaker, Drafter, Placement
from spectre.target.fleet import Fleet
from spectre.target.placements import DRAFT_HEADROOM, cut
from spectre.target.policy.auto import Auto
from spectre.target.policy.base import View
from spectre.target.policy.compression import Compression
from spectre.target.policy.costs import CostTable, bucket, context_band
from spectre.target.policy.planner import Acceptance, Plan, Planner
from spectre.target.requests import Request
from spectre.target.round import Draft, Proposal, judge
from tests.doubles.toy_engine import VOCAB
from tests.target.rig import Pair


def learn(acceptance, chance):
    acceptance.observe(chance * 1e9, 1e9)
    acceptance.observe(chance * 1e9, 1e9, is_later=True)
    return acceptance


def settle(costs, batch, seconds_by_width):
    for width, seconds in seconds_by_width.items():
        for _ in range(3):
            costs.observe(batch, width, seconds)
    return costs


@pytest.mark.parametrize(
    ("link", "step", "rate"),
    [
        # Waiting: 0.81² survive, so 2 · 1.9 tokens take the verify and 34.39% of a one-row repair.
        (0.0, 0.1, 3.8 / (1 + 0.3439 * 0.1)),
        # Not waiting: a share s = 0.9 / 1.09 has drafts, and a look-ahead of 1.2 · 1.05 s is awaited
        # unless both were rejected.
        (1.2, 0.0, (2 + 1.8 * 0.9 / 1.09) / (1.26 - (0.1 * 0.9 / 1.09) ** 2 * 0.26)),
    ],
)
def test_a_plans_rate_is_the_better_of_waiting_and_not(link, step, rate):
    def latency(sequences, fanout, depth, first):
        return link + step * sequences * depth

    planner = Planner(2, 2, learn(Acceptance(), 0.9), settle(CostTable(), 2, {2: 1.0}), latency)
    (plan,) = planner.plans(2, branches=False)
    assert plan.rate == pytest.approx(rate, rel=1e-6)


@pytest.mark.parametrize("survived", [6, 9])
def test_the_survival_of_branches_is_learned(survived):
    acceptance = learn(Acceptance(), 0.6)
    for _ in range(300):
        acceptance.observe_survival(4, 8, survived, 10)
    assert acceptance.survival(4, 8) == pytest.approx(survived / 10, abs=0.01)


@pytest.mark.parametrize(("with_drafts", "width"), [(1, 1), (4, 2), (16, 4)])
def test_a_verify_is_only_as_wide_as_the_drafts_at_hand_pay_for(with_drafts, width):
    """Width 2 adds 0.5 tokens a draft for 1 token's time, and width 4 another 0.375 for 2 more."""
    policy = Auto((2, 4))
    policy.confidence.observe(tried=bytes(2000), failed=bytes(1000))
    settle(policy.verify, 16, {1: 0.1, 2: 0.11, 4: 0.13})
    policy.batch, policy.current = 16, Plan(4, rate=100.0)
    assert policy.choose_width([Draft([1, 2, 3])] * with_drafts + [Draft([])] * (16 - with_drafts)) == width


@pytest.mark.parametrize(
    ("remaining", "rate", "waits"), [(0.014, 10.0, True), (0.016, 10.0, False), (0.014, 1000.0, False)]
)
def test_a_late_lookahead_is_awaited_if_that_beats_a_repair_and_pays(remaining, rate, waits):
    """A repair of two chains takes 3 · 2 · 5 ms, and the look-ahead saves it half the time."""
    policy = Auto((4,))
    learn(policy.acceptance, 0.8)
    policy.current = Plan(4, rate=rate)
    policy.latency = lambda sequences, fanout, depth: 0.005 * sequences * fanout * depth
    assert policy.waits_for_lookahead(2, 1.0, remaining) == waits


@pytest.mark.parametrize(("measured", "widest"), [(1, 2), (2, 4), (4, 8)])
def test_a_plan_may_double_the_rows_measured(measured, widest):
    policy = Auto(range(1, 17))
    policy.batch = 8
    settle(policy.verify, 8, {measured: 0.1})
    assert policy.widest_known() == widest


@pytest.mark.parametrize(("rival_rate", "tried_in"), [(95.0, [128, 256]), (85.0, [])])
def test_only_a_close_rival_is_measured_again_and_seldom(rival_rate, tried_in):
    policy, rounds = Auto((2, 4)), []
    settle(policy.verify, 1, {2: 0.1, 4: 0.1})
    learn(policy.acceptance, 0.5)
    for number in range(1, 300):
        policy.plan(View(batch=1, widest=4, drafted=0, drafters=[]))
        policy.consider_trial(Plan(2, rate=100.0), [Plan(4, rate=rival_rate)])
        rounds += [number] * (policy.choose_width([Draft([1])]) == 4)
    assert rounds == tried_in


def test_batches_and_contexts_share_estimates_with_their_like():
    assert [bucket(batch) for batch in (1, 16, 17, 20, 21, 33, 65, 128)] == [1, 16, 20, 20, 24, 40, 80, 128]
    assert [context_band(length) for length in (1, 511, 512, 2047, 2048, 8192)] == [0, 0, 1, 1, 2, 3]


def test_a_cost_beyond_those_measured_grows_as_the_nearest_did():
    costs = CostTable()
    for batch, seconds in ((1, 0.1), (4, 0.1), (16, 0.2)):
        costs.observe(batch, 1, seconds)
    assert costs.seconds(64) == pytest.approx(0.4)


def test_a_breaker_opens_on_three_misses_in_a_row_and_after_its_rest_on_one():
    breaker = Breaker()
    assert not any(breaker.record_miss(0.0) for _ in range(2))
    breaker.record_reply()
    assert [breaker.record_miss(0.0) for _ in range(4)] == [False, False, True, False]
    breaker.record_probe_answer(4.0)
    assert breaker.is_open
    breaker.record_probe_answer(5.0)
    assert breaker.record_miss(5.0)


def test_compression_that_does_not_pay_is_tried_half_as_often_each_time():
    compression = Compression(None, automatic=True)
    changes = [n for n in range(1, 32 * 70) if compression.observe(1.0, 1.0, headroom=2.0)]
    pauses = [(on - off) // 32 for off, on in zip(changes[1::2], changes[2::2], strict=False)]
    assert pauses == [8, 16, 32]


@pytest.mark.parametrize(
    ("length", "seconds", "keep"),
    [(3, 0.25, 0.1), (2, 0.198, 1.0), (2, 0.194, 0.1), (1, 0.101, 1.0), (1, 0.09, 0.1)],
)
def test_compression_stays_only_if_it_commits_two_percent_more_tokens_a_second(length, seconds, keep):
    """With the whole context, two tokens take 0.2 s."""
    policy, compression = Auto((4,)), Compression(None, automatic=True)
    settle(policy.verify, 1, {1: 0.1})
    policy.gain_with_free_drafts = 2.0

    def run_window(length, seconds):
        proposal = Proposal([Request([], prompt_length=4000)], [Draft([1, 2, 3])], 4, waited=seconds - 0.05)
        for _ in range(32):
            compression.review(judge(proposal, [[1, 2, 3]], [length], 0.05), policy)
        return compression.keep

    assert run_window(2, 0.2) == 0.1
    assert [run_window(length, seconds) for _ in range(2)] == [0.1, keep]


def test_ids_that_only_the_target_has_never_reach_a_drafter():
    drafter = Drafter(0, "drafter")
    drafter.welcome = Welcome("0" * 16, vocab_size=10, max_length=100)
    link = mock.Mock()
    Fleet(link, lambda: 0.0, "0" * 16, vocab_size=16).ask(drafter, [(0, 0, [9, 10], [12, 3])], 1, 1)
    assert Decoder(16).decode(link.send.call_args.args[1]).entries == [(0, 0, [9, 0], [0, 3])]


@pytest.mark.parametrize(
    ("keep", "room", "head", "tail"), [(1.0, 2000, 500, 500), (0.2, 2000, 100, 100), (1.0, 400, 150, 150)]
)
def test_a_drafter_sees_both_ends_in_whatever_pieces_they_travel(keep, room, head, tail):
    placement = Placement(Request(list(range(1000)), prompt_length=1000))
    cut(placement, keep, room + DRAFT_HEADROOM)
    for piece in (7, 50, 1000):
        seen = [token for start in range(0, 1000, piece) for token in placement.view(start, piece)]
        assert seen == [*range(head), *range(1000 - tail, 1000)]


@pytest.mark.parametrize("width", [2, 4])
def test_serial_asks_for_just_the_drafts_that_fit_and_none_for_a_last_token(width):
    pair = Pair("serial", {"quality": 1.0}, widths=(width,))
    pair.pass_plain_steps()
    pair.target.sent.clear()
    assert pair.serve(2 + 10 * width) == 10 * (width - 1)
    asks = [m for m in map(Decoder(VOCAB).decode, pair.target.sent) if isinstance(m, Ask) and m.depth]
    assert [ask.depth for ask in asks] == [width - 1] * 10


def test_a_late_probe_is_no_miss():
    pair = Pair(drafter={"quality": 0.0}, verify=lambda batch, width: 0.02 * width)
    pair.start(1000)
    pair.run(50)
    pair.drafter.engine.step_seconds = 0.1
    pair.run(100)
    assert pair.status["totals"]["timeouts"] == 0


def test_the_rounds_before_a_first_reply_do_not_make_a_drafter_slow():
    pair = Pair()
    pair.start(1000)
    pair.target.idle(0.1)
    pair.drafter.paused = True
    pair.run(50)
    assert pair.diagnosis == "not measured"
