"""The gain in status against the true one, where the cost model alone would mistake a plain step's time."""

from dataclasses import replace

import pytest

from spectre.target.report import report
from tests.sim.scenarios import CPU, Conditions, Serving

FOUR = Conditions(CPU, users=4, reply=48, first_run=1.5)
STAGES = {
    "cold first steps": [FOUR] * 2,
    "servers that slow each other": [replace(FOUR, interference=1.0)] * 2,
    "a useless drafter that slows the target": [replace(FOUR, interference=1.0, quality=0.05)] * 2,
    "look-aheads that outlast a verify": [replace(FOUR, drafter_slowdown=9, interference=0.5)] * 2,
    "a machine that drifts": [replace(FOUR, users=1, drift=drift) for drift in (1.0, 1.4, 1.0)],
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("mode", "widest"), [("auto", 8), ("ordinary", 4)])
@pytest.mark.parametrize("name", STAGES)
def test_the_gain_in_status_is_the_true_one(name, mode, widest, seed):
    serving = Serving(STAGES[name][0], mode, widest, seed)
    # A drift shows only with the next timed step.
    target, error = serving.target, 0.15 if name == "a machine that drifts" else 0.1
    for conditions in STAGES[name]:
        serving.change(conditions)
        target.catch_up(0)
        target.coordinator.recent.clear()
        began, seconds, plain = target.now, 0.0, 0.0
        while target.now - began < 50:
            serving.admit()
            before, gain = target.now, serving.gain(rounds=1)
            seconds, plain = seconds + target.now - before, plain + gain * (target.now - before)
        assert report(target.coordinator)["last_minute"]["gain"] == pytest.approx(plain / seconds, rel=error)
