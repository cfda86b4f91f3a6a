"""The gain is that of the rounds that ran, whatever the policy expected of them."""

import itertools

import pytest

from tests.target.rig import Pair

PLAIN = 0.02


def test_rounds_count_with_the_time_that_they_really_took():
    """The policy's estimate for this verify is near the geometric mean, which is too hopeful."""
    costs = itertools.cycle((PLAIN, PLAIN, 2.4 * PLAIN))
    pair = Pair("serial", {"quality": 1.0}, verify=lambda batch, width: next(costs) if width > 1 else PLAIN)
    pair.pass_plain_steps()
    before = pair.status["totals"]
    pair.start(2000)
    pair.run(300)
    spent = {name: total - before[name] for name, total in pair.status["totals"].items()}
    recent = pair.status["last_minute"]
    plain = spent["committed_tokens"] * PLAIN
    real = plain / (spent["verify_seconds"] + spent["draft_wait_seconds"])
    assert recent["tokens"] == spent["committed_tokens"]
    assert recent["gain"] == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize(("delivered", "rounds"), [(2, 1), (1, 1), (0, 0)])
def test_tokens_past_a_stop_are_no_gain_but_the_policy_learns_from_them(monkeypatch, delivered, rounds):
    pair = Pair("serial", {"quality": 1.0}, verify=lambda batch, width: PLAIN)
    pair.pass_plain_steps()
    pair.start(2000)
    pair.run(10)
    pair.coordinator.recent.clear()
    before, count = pair.status["totals"], pair.coordinator.count
    monkeypatch.setattr(pair.coordinator, "count", lambda result, _: count(result, [delivered]))
    assert {proposal.width for proposal in pair.run(50)} == {4}
    spent = {name: total - before[name] for name, total in pair.status["totals"].items()}
    recent = pair.status["last_minute"]
    assert spent["committed_tokens"] == recent["tokens"] == 50 * delivered
    assert spent["sequence_rounds"] == spent["drafted_rounds"] == spent["drafted_tokens"] / 3 == 50 * rounds
    assert spent["accepted_tokens"] == 50 * (delivered - rounds)
    seconds = spent["verify_seconds"] + spent["draft_wait_seconds"]
    assert recent["gain"] == pytest.approx(50 * delivered * PLAIN / seconds, rel=0.03)
    assert pair.status["live"]["acceptance"] > 0.9 and pair.diagnosis != "low acceptance"


def test_one_stall_is_no_loss():
    stalls = []
    pair = Pair("ordinary", verify=lambda batch, width: stalls.pop() if stalls else PLAIN)
    pair.start(2000)
    pair.run(100)
    gain = pair.status["last_minute"]["gain"]
    stalls.append(20.0)
    pair.run(1)
    assert pair.status["last_minute"]["gain"] == pytest.approx(gain, rel=0.05)


def test_stalls_that_keep_coming_are_a_loss():
    costs = itertools.cycle((*[PLAIN] * 9, 11 * PLAIN))
    pair = Pair("serial", {"quality": 1.0}, verify=lambda batch, width: next(costs) if width > 1 else PLAIN)
    rate = pair.target.generate(pair.world.prompts(1), 2000)
    assert pair.status["last_minute"]["gain"] == pytest.approx(rate * PLAIN, rel=0.05)


def test_the_time_for_prompts_dilutes_only_the_gain_that_counts_it():
    pair = Pair("serial", {"quality": 1.0})
    pair.pass_plain_steps()
    began = pair.target.now
    for prompt in pair.world.prompts(10):
        pair.target.submit([prompt], 101, prefill_seconds=1.0)
        pair.run(100)
    recent, seconds = pair.status["last_minute"], pair.target.now - began
    assert recent["gain"] == pytest.approx(1000 * PLAIN / (seconds - 10), rel=0.03)
    assert recent["gain_with_prefill"] == pytest.approx((10 + 1000 * PLAIN) / seconds, rel=0.03)


def test_a_loss_is_shown_with_its_figures():
    pair = Pair("serial", {"quality": 0.0}, verify=lambda batch, width: PLAIN * width)
    pair.serve(200)
    recent = pair.status["last_minute"]
    assert recent["gain"] < 0.5
    assert f"last minute: {recent['gain']:.2f}× plain decoding, accepted length 1.0" in pair.text
    assert f"{recent['drafted_token_share']:.0%} of 199 tokens had drafts" in pair.text


def test_no_gain_is_given_before_a_plain_step_is_timed():
    pair = Pair("ordinary")
    assert pair.status["last_minute"]["gain"] is pair.status["last_minute"]["accepted_length"] is None
    for _ in range(2):
        pair.start(100)
    pair.run(4)
    assert pair.status["last_minute"]["gain"] is None
    assert "gain not measured, accepted length" in pair.text


@pytest.mark.parametrize("no_lookup", [True, False])
def test_traffic_with_no_drafter_has_a_gain_too(no_lookup):
    pair = Pair(no_lookup=no_lookup)
    pair.drafter.service.drain(True)
    pair.target.idle(0.1)
    rate = pair.target.generate(pair.world.prompts(1), 1500)
    assert pair.diagnosis == "no drafter"
    assert pair.status["last_minute"]["gain"] == pytest.approx(rate * PLAIN, rel=0.03)
    assert (pair.status["last_minute"]["drafted_token_share"] == 0) == no_lookup
