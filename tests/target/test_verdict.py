"""The verdict comes from the last minute's traffic, and names its largest true cause."""

import pytest

from spectre.sim.network import Wire
from spectre.target.report import diagnose
from tests.target.rig import Pair, limits

MODES = ["auto", "hybrid"]


@pytest.mark.parametrize("mode", MODES)
def test_helping_gives_the_measured_gain_and_ages_out(mode):
    pair = Pair(mode, verify=lambda batch, width: 0.02 + 0.001 * width)
    pair.time_plain_rounds(1)
    assert pair.diagnosis == "not measured"
    rate = pair.target.generate(pair.world.prompts(1), 600)
    assert pair.diagnosis == diagnose(pair.coordinator) == "helping"
    recent = pair.status["last_minute"]
    assert recent["gain"] == pytest.approx(rate * 0.021, rel=0.06)
    assert f"about {recent['gain']:.2f}× plain decoding" in pair.text
    assert recent["held_back"] == {}
    pair.target.idle(50)
    assert pair.diagnosis == "helping"
    pair.target.idle(11)
    assert pair.diagnosis == "not measured"
    assert "last minute" not in pair.text


@pytest.mark.parametrize("quality", [0.0, 1.0])
def test_a_few_rounds_are_no_evidence(quality):
    pair = Pair("ordinary", {"quality": quality})
    pair.pass_plain_steps()
    pair.start(100)
    pair.run(5)
    assert pair.diagnosis == "not measured"
    pair.run(5)
    assert pair.diagnosis == ("helping" if quality else "low acceptance")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("skip_reason", "advice"),
    [
        ("opted_out", "custom_params"),
        ("short", "one or two tokens"),
        ("some_new_reason", "decode plainly"),
    ],
)
def test_undrafted_traffic_is_named_however_well_drafts_did_before(mode, skip_reason, advice):
    pair = Pair(mode)
    pair.serve(300)
    pair.target.idle(61)
    pair.start_undrafted(skip_reason)
    pair.run(105)
    assert pair.diagnosis == f"undrafted: {skip_reason}"
    assert advice in pair.text
    assert f"traffic that gained nothing: 100% undrafted: {skip_reason}" in pair.text


def test_a_batch_that_nobody_can_draft_keeps_its_overlap():
    pair = Pair()
    pair.start_undrafted("penalties")
    pair.run(2)
    assert not any(proposal.shape.is_synchronous for proposal in pair.run(40))
    assert pair.serve(100) > 30


def test_replies_that_end_with_their_prefill_are_traffic():
    pair = Pair()
    pair.start_undrafted("short")
    pair.finish()
    assert pair.diagnosis == "undrafted: short"


def test_the_gain_reflects_the_share_of_traffic_with_drafts():
    pair = Pair("ordinary", {"quality": 1.0})
    pair.time_plain_rounds(4)
    for skip_reason in ("penalties", "penalties", "opted_out"):
        pair.start_undrafted(skip_reason)
    pair.start(4000)
    pair.run(200)
    recent = pair.status["last_minute"]
    assert pair.diagnosis == "helping"
    assert recent["gain"] == pytest.approx((4 + 3) / 4, rel=0.02)
    assert recent["drafted_share"] == pytest.approx(0.25, abs=0.01)
    assert recent["accepted_length"] == pytest.approx(7 / 4, rel=0.02)
    assert recent["drafted_token_share"] == pytest.approx(4 / 7, abs=0.01)
    shares = {"undrafted: penalties": 0.5, "undrafted: opted_out": 0.25}
    assert recent["held_back"] == pytest.approx(shares, abs=0.01)


@pytest.mark.parametrize(("undrafted", "cause"), [(2, "low acceptance"), (4, "undrafted: penalties")])
def test_the_largest_cause_is_named(undrafted, cause):
    pair = Pair(drafter={"quality": 0.0})
    for _ in range(3):
        pair.start(500)
    for _ in range(undrafted):
        pair.start_undrafted("penalties")
    pair.run(100)
    assert pair.diagnosis == cause


@pytest.mark.parametrize("drafter", [{}, {"quality": 0.0}, {"step_seconds": 0.1}])
def test_warm_up_and_health_probes_are_not_traffic(drafter):
    pair = Pair(drafter=drafter)
    pair.serve(200, is_traffic=False)
    pair.start_undrafted("short", is_traffic=False)
    pair.run(20)
    assert pair.diagnosis == "not measured"


def test_drafts_for_a_warm_up_do_not_count_for_the_request_beside_it():
    pair = Pair("ordinary", {"quality": 1.0})
    pair.pass_plain_steps(2)
    pair.start(1000, is_traffic=False)
    pair.start_undrafted("opted_out")
    waited = sum(proposal.waited for proposal in pair.run(50))
    assert pair.status["last_minute"] == {
        "gain": pytest.approx(1 / (1 + waited), abs=0.005),  # The 50 verifies take a second.
        "gain_with_prefill": pytest.approx(1 / (1 + waited), abs=0.005),
        "tokens": 50,
        "accepted_length": 1.0,
        "drafted_token_share": 0.0,
        "drafted_share": 0.0,
        "held_back": {"undrafted: opted_out": 1.0},
    }


def test_a_breaker_that_opened_in_warm_up_blames_the_drafter_only_if_it_stays_silent():
    pair = Pair("hybrid")
    pair.drafter.paused = True
    pair.serve(110, is_traffic=False)
    assert pair.status["drafters"][0]["state"] == "unresponsive"
    assert pair.diagnosis == "not measured"
    pair.serve(50)
    assert pair.diagnosis == "not measured"
    pair.target.idle(7)
    assert pair.diagnosis == "not measured"
    pair.serve(10)
    assert pair.diagnosis == "drafter too slow"


def test_a_drafter_that_hangs_is_named_at_once():
    pair = Pair("hybrid")
    pair.start(4000)
    pair.run(300)
    pair.drafter.paused = True
    pair.run(10)
    assert pair.diagnosis == "drafter too slow"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("token_seconds", "state"), [(0.002, "up"), (0.1, "unresponsive")])
def test_a_drafter_that_is_still_prefilling_is_not_too_slow(mode, token_seconds, state):
    pair = Pair(mode)
    pair.slow_prefills(token_seconds)
    pair.start(400, length=2000)
    pair.run(150)
    assert pair.status["drafters"][0]["state"] == state
    assert pair.diagnosis == "drafter prefilling"
    assert "--spectre-context-keep" in pair.text


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("room", "cause", "flag"),
    [
        ({"drafter": {"limits": limits(sequences=1)}}, "drafter_full", "--spectre-kv-share"),
        ({"max_batch_size": 1}, "max_batch_size", "--spectre-max-batch-size"),
    ],
)
def test_requests_that_find_no_room_are_named_until_they_find_some(mode, room, cause, flag):
    pair = Pair(mode, verify=lambda batch, width: 0.02 + 0.002 * width, **room)
    for _ in range(16):
        pair.start(1000)
    pair.run(80)
    assert pair.diagnosis == f"undrafted: {cause}"
    assert pair.status["last_minute"]["held_back"][pair.diagnosis] > 0.85
    assert flag in pair.text
    while len(pair.target.running) > 1:
        pair.coordinator.close(pair.target.running.pop(0))
    pair.target.idle(61)
    pair.run(150)
    assert pair.diagnosis == "helping"


@pytest.mark.parametrize("mode", MODES)
def test_the_batch_is_blamed_only_when_a_smaller_one_might_gain(mode):
    def verdicts(verify):
        pair = Pair(mode, {"step_seconds": 0.0005}, verify=verify)
        for batch in (1, 8):
            pair.target.idle(61)
            pair.time_plain_rounds(batch)
            pair.target.generate(pair.world.prompts(batch), 150)
            yield pair.diagnosis

    assert list(verdicts(lambda batch, width: 0.005 * max(batch * width, 4))) == [
        "helping",
        "batch too large",
    ]
    assert list(verdicts(lambda batch, width: 0.005 * batch * width)) == ["verify too costly"] * 2


def test_a_slow_drafter_is_not_blamed_where_even_free_drafts_would_not_pay():
    pair = Pair("ordinary", {"step_seconds": 0.01}, verify=lambda batch, width: 0.02 * width)
    pair.time_plain_rounds(1)
    pair.serve(300)
    forecast = pair.coordinator.policy.forecast
    assert 1.05 * forecast.gain < forecast.gain_with_free_drafts < 1.05
    assert pair.diagnosis == "verify too costly"


def test_drafts_that_always_come_late_are_too_slow():
    pair = Pair("parallel", wire=Wire(delay=0.04))
    pair.serve(300)
    assert pair.diagnosis == "drafter too slow"


def test_a_missing_drafter_comes_first_and_is_forgotten_once_it_is_back():
    pair = Pair()
    pair.start_undrafted("penalties")
    pair.run(5)
    pair.finish()
    pair.drafter.service.leave()
    pair.target.idle(0.1)
    pair.serve(200)
    assert pair.diagnosis == "no drafter"
    pair.drafter.service.leaving = False
    pair.target.idle(2)
    assert pair.diagnosis == "undrafted: penalties"
