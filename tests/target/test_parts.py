"""The target's parts, each against values worked out by hand."""

from unittest import mock

import pytest

from spectre.link.protocol import Ask, Decoder, Welcome
from spectre.link.vocabulary import Vocabulary
from spectre.target.drafter import Breaker, Drafter, Placement
from spectre.target.fleet import Fleet
from spectre.target.placements import DRAFT_HEADROOM, cut
from spectre.target.requests import Request
from spectre.target.speed import Speed
from tests.doubles.toy_engine import VOCAB
from tests.target.rig import Pair


def test_a_breaker_opens_on_three_misses_in_a_row_and_after_its_rest_on_one():
    breaker = Breaker()
    assert not any(breaker.record_miss(0.0) for _ in range(2))
    breaker.record_reply()
    assert [breaker.record_miss(0.0) for _ in range(4)] == [False, False, True, False]
    breaker.record_probe_answer(4.0)
    assert breaker.is_open
    breaker.record_probe_answer(5.0)
    assert breaker.record_miss(5.0)


def test_ids_that_only_the_target_has_never_reach_a_drafter():
    drafter = Drafter(0, "drafter")
    drafter.welcome = Welcome("0" * 16, vocab_size=10, max_length=100)
    link = mock.Mock()
    Fleet(link, lambda: 0.0, Vocabulary("0" * 16), vocab_size=16).ask(
        drafter, Ask(0, [(0, 0, [9, 10], [12, 3])], branches=[(0, [11], bytes(1))])
    )
    sent = Decoder(16).decode(link.send.call_args.args[1])
    assert (sent.entries, sent.branches) == ([(0, 0, [9, 0], [0, 3])], [(0, [0], bytes(1))])


@pytest.mark.parametrize(
    ("keep", "room", "head", "tail"), [(1.0, 2000, 500, 500), (0.2, 2000, 100, 100), (1.0, 400, 50, 350)]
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


def test_the_least_time_that_a_drafter_can_claim_is_learned():
    speed = Speed()
    speed.observe_steps([(1, 2, 5e-324)], context=10)
    assert 0 < speed.step < 1e-5
