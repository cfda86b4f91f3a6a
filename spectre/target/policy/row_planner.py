"""Predicts committed tokens per second where each request has a length of its own."""

from collections.abc import Callable

import numpy as np

from spectre.link.protocol import MAX_BRANCHES
from spectre.target.policy import tuning
from spectre.target.policy.planner import Plan, Planner, first_feeds
from spectre.target.policy.row_costs import RowCosts


class RowPlanner:
    """A round verifies the drafts whose chance of acceptance clears a bar, so every bar is tried.

    Item [d, bar] of `_drafts` is how many of a chain of d clear it, and of `_gains` the tokens that they add.
    """

    def __init__(self, planner: Planner, costs: RowCosts, reach: np.ndarray, feeds: int) -> None:
        """`feeds` is the tokens a request in a look-ahead's first step, if it has branches."""
        self._batch, self._drafted, self._acceptance, _, self._latency = planner
        self._costs, self._feeds, self._chance = costs, feeds, float(reach[:, 0].mean())
        (chains, depth), bars = reach.shape, tuning.BARS
        cells = (np.minimum(reach * bars, bars - 1).astype(int) + bars * np.arange(1, depth + 1)).ravel()
        self._drafts, self._gains = (
            np.bincount(cells, weights, (depth + 1) * bars).reshape(-1, bars)[:, ::-1].cumsum(1).cumsum(0)
            / chains
            for weights in (None, reach.ravel())
        )

    def rate_with_free_drafts(self) -> float:
        rates = (self._batch + self._drafted * self._gains) / self._costs.at(self._drafted * self._drafts)
        return float(rates.max())

    def best_plan(self, widest: int, branches: bool, merit: Callable[..., np.ndarray]) -> Plan:
        """The best with drafts. Arrays are by [width, fanout, bar], and `merit` takes the first two."""
        batch, count = self._batch, self._drafted
        fanouts = [f for f in tuning.FANOUTS if f == 1 or (branches and count * f <= MAX_BRANCHES)]
        widths, fanout = np.arange(2, widest + 1)[:, None, None], np.array(fanouts)[:, None]
        drafts, gains = self._drafts[1:widest, None], self._gains[1:widest, None]
        first, later = np.array([self._steps(count, f) for f in fanouts]).T[:, :, None]
        lookahead = (first + (widths - 1) * later) * tuning.LOOKAHEAD_MARGIN
        # Each committed token may be the one that no prepared outcome foresaw.
        miss = (1 - self._chance) * self._acceptance.unsaved(fanout)

        share = (1 - miss) / (1 + miss * gains)
        verify = self._costs.at(count * share * drafts)
        going_on = (batch + count * share * gains) / np.maximum(verify, lookahead)

        verify, rolled_back = self._costs.at(count * drafts), np.clip(miss * (1 + gains), 1e-9, 1)
        any_rollback = 1 - (1 - rolled_back) ** count
        one, everyone = (a + (widths - 2) * b for a, b in (self._steps(1, 1), self._steps(count, 1)))
        repair = one + (everyone - one) * (count * rolled_back / any_rollback - 1) / max(count - 1, 1)
        repaired = np.maximum(verify, lookahead) + any_rollback * repair
        # The repair finds the drafter half-way through a step that it cannot drop.
        abandoned = verify + everyone + (lookahead > verify) * first / 2
        waiting = (batch + count * gains) / np.minimum(repaired, abandoned)

        rates = np.maximum(going_on, waiting)
        best = width, place, bar = np.unravel_index((rates * merit(widths, fanout)).argmax(), rates.shape)
        served = count / batch * (share[best] if going_on[best] > waiting[best] else 1.0)
        means = (float(served * part[width, 0, bar]) for part in (drafts, gains))
        return Plan(int(width) + 2, fanouts[place], float(rates[best]), 0, False, *means)

    def best_repair(self, plan: Plan, rolled_back: int, ready: int) -> int:
        """The depth that is worth waiting for, or 0, when `ready` other requests have drafts."""
        drafts, gains = (
            ready * part[plan.width - 1] + rolled_back * part[: plan.width]
            for part in (self._drafts, self._gains)
        )
        worth = (gains - plan.rate * self._costs.at(drafts)).max(axis=1)
        first, later = self._steps(rolled_back, 1)
        worth[1:] -= plan.rate * (first + later * np.arange(plan.width - 1))
        return int(worth.argmax())

    def _steps(self, count: int, fanout: int) -> tuple[float, float]:
        """The seconds until a reply of depth 1, and those that each further token adds."""
        feeds = first_feeds(self._feeds, fanout)
        first = self._latency(count, fanout, 1, feeds)
        return first, self._latency(count, fanout, 2, feeds) - first
