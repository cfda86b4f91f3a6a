"""r* = L / (L − 1) · (1 − max(T_T, γ·T_D) / (T_T + (γ − 1)·T_D)), and hybrid's use of it."""

import pytest

from spectre.policy.paper import rollback_threshold
from tests.target.rig import Pair


@pytest.mark.parametrize(
    ("length", "step", "verify", "width", "expected"),
    [
        (2.5, 0.002, 0.024, 4, 1 / 3),  # 5/3 · (1 − 24/30)
        (1.5, 0.005, 0.020, 2, 3 / 5),  # 3 · (1 − 20/25)
        (5.0, 0.001, 0.021, 8, 5 / 16),  # 5/4 · (1 − 21/28)
        (1.25, 0.005, 0.030, 4, 5 / 3),  # 5 · (1 − 30/45): never wait
        (3.0, 0.010, 0.040, 4, 9 / 14),  # 3/2 · (1 − 40/70): the look-ahead only just hides
        (4.0, 0.010, 0.030, 4, 4 / 9),  # 4/3 · (1 − 40/60): it does not
        (2.0, 0.040, 0.010, 4, -6 / 13),  # 2 · (1 − 160/130): always wait
        (1.0, 0.010, 0.030, 4, 1.0),  # Drafts that never pass are worth no wait.
        (2.0, 0.0, 0.0, 4, 0.0),
    ],
)
def test_values_worked_out_by_hand(length, step, verify, width, expected):
    assert rollback_threshold(length, step, verify, width) == pytest.approx(expected)


@pytest.mark.parametrize(("quality", "step", "near"), [(0.96, 0.001, 0.16), (0.85, 0.005, 0.55)])
def test_hybrid_waits_exactly_when_r_is_above_r_star(quality, step, near):
    """The two cases flip far apart, so that no constant fits both."""
    pair = Pair("hybrid", {"quality": quality, "step_seconds": step}, verify=lambda batch, width: 0.03)
    for _ in range(16):
        pair.start(2000)
    pair.run(30)
    waited_at, went_on_at = [], []
    for _ in range(80):
        (round_,), live = pair.run(1), pair.status["live"]
        if 1 in pair.target.widths[-3:]:  # Around a timed plain step, some requests are catching up.
            continue
        # The toy's step grows by 1% a row, and the link takes 0.2 ms for a chain of three.
        length, draft_step = live["accepted_length"], 1.16 * step + 0.0002 / 3
        r_star = length / (length - 1) * (1 - 0.03 / (0.03 + 3 * draft_step))
        assert live["r_star"] == pytest.approx(r_star, rel=0.03)
        assert (round_.waited > 0) == (live["r"] > live["r_star"]) == all(
            d.tokens for d in round_.drafts
        ) or not live["r"]
        (waited_at if round_.waited else went_on_at).append(live["r"])
    assert near - 0.08 < max(went_on_at) <= min(waited_at) < near + 0.08
