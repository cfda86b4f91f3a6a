"""Predicts committed tokens a second for each depth and fan-out, with and without waiting for repairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spectre.policy import tuning
from spectre.policy.acceptance import unforeseen
from spectre.policy.allocate import VerifyCosts
from spectre.policy.values import DrafterState, Plan


class Drafters(NamedTuple):
    """The measured ones. A round waits for the slowest."""

    states: Sequence[DrafterState]
    context: int

    @property
    def delay(self) -> float:
        return max([state.delay + state.prefill_delay for state in self.states])

    @property
    def is_shared(self) -> bool:
        return any([state.is_shared for state in self.states])

    def step(self, requests: int, rows: int) -> float:
        """The seconds of a draft step with so many rows for each request."""
        placed = sum([state.sequences for state in self.states])
        slowest = 0.0
        for state in self.states:
            share = state.sequences / placed if placed else 1 / len(self.states)
            own = max(1, round(requests * share)) * rows
            slowest = max(slowest, state.step(own, min(self.context, state.max_length)) if share else 0.0)
        return slowest

    def latency(self, requests: int, depth: int) -> float:
        """From an ask for chains to its reply."""
        return self.delay + depth * self.step(requests, 1)


def _later(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The mean end of two things that run at once. Times vary, so if they are equal, either may be late."""
    longer, shorter = np.maximum(one, other), np.minimum(one, other)
    return longer * (1 + (tuning.LOOKAHEAD_MARGIN - 1) * (shorter / longer) ** 12)


class Planner:
    """A round verifies the drafts whose cumulative acceptance clears a threshold, so each one is tried.

    Item [d, t] of `_drafts` is how many of a chain of d clear threshold t, and of `gains` what they add.
    """

    def __init__(
        self, costs: VerifyCosts, drafters: Drafters, eligible: int, chances: np.ndarray, spread: float
    ) -> None:
        self.costs, self.drafters, self._count, self._spread = costs, drafters, eligible, spread
        self._first = float(chances[:, 0].mean())
        (chains, depth), steps = chances.shape, tuning.THRESHOLDS
        cells = (np.minimum(chances * steps, steps - 1).astype(int) + steps * np.arange(1, depth + 1)).ravel()
        self._drafts, self.gains = (
            np.bincount(cells, weights, (depth + 1) * steps).reshape(-1, steps)[:, ::-1].cumsum(1).cumsum(0)
            / chains
            for weights in (None, chances.ravel())
        )
        if not costs.layout.is_ragged:  # Padding is paid for anyway.
            self.test_every_draft()

    def test_every_draft(self) -> None:
        self._drafts, self.gains = self._drafts[:, -1:], self.gains[:, -1:]

    def rate_with_free_drafts(self) -> float:
        seconds = self.costs.at(np.arange(1, len(self.gains) + 1)[:, None], self._count * self._drafts)
        return float(((self.costs.batch + self._count * self.gains) / seconds).max())

    def best(self, widths: range, fanouts: Sequence[int], prefilling: float = 0.0) -> Plan:
        """Arrays are by [width, fanout, threshold].

        `prefilling` is the share of a drafter's time that prompts take.
        """
        batch, count, drafters = self.costs.batch, self._count, self.drafters
        width, fanout = np.array(widths)[:, None, None], np.array(fanouts)[:, None]
        drafts, gains = (part[widths[0] - 1 : widths[-1], None] for part in (self._drafts, self.gains))
        later = np.array([drafters.step(count, f) for f in fanouts])[:, None]
        work = width * later
        lookahead = (drafters.delay + work) / tuning.WINDOW
        # Each committed token may be the one that no prepared outcome foresaw.
        miss = (1 - self._first) * unforeseen(fanout, 1 + gains, self._spread)

        def verify_of(share: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
            seconds = self.costs.at(width, count * share * drafts)
            busy = np.minimum(prefilling + work / seconds, 1)
            return seconds * np.exp(self.costs.slowdown * busy), busy

        share = (1 - miss) / (1 + miss * gains)  # of the requests that have drafts, if nobody waits
        going_on = (batch + count * share * gains) / _later(verify_of(share)[0], lookahead)

        (verify, busy), rolled_back = verify_of(1.0), np.clip(miss * (1 + gains), 1e-9, 1)
        any_rollback = 1 - (1 - rolled_back) ** count
        one, everyone = (drafters.delay + (width - 1) * drafters.step(n, 1) for n in (1, count))
        repair = one + (everyone - one) * (count * rolled_back / any_rollback - 1) / max(count - 1, 1)
        repaired = _later(verify, lookahead) + any_rollback * repair
        # The repair finds the drafter half-way through a step that it cannot drop.
        abandoned = verify + everyone + (work > verify) * later / 2
        waiting = (batch + count * gains) / np.minimum(repaired, abandoned)

        rates = np.maximum(going_on, waiting)
        merits = rates * (1 - tuning.BRANCH_COST * fanout) * (1 - tuning.DEPTH_COST * width)
        best = w, f, t = np.unravel_index(merits.argmax(), rates.shape)
        served = count / batch * (share[best] if going_on[best] > waiting[best] else 1.0)
        verified, accepted = (float(served * part[w, 0, t]) for part in (drafts, gains))
        floor = (self._drafts.shape[1] - 1 - int(t)) / tuning.THRESHOLDS
        load = float(busy[best]), float(work[w, f, 0])
        return Plan(widths[w], fanouts[f], float(rates[best]), verified, accepted, *load, floor)

    def repair_depth(self, plan: Plan, rolled_back: int, ready: int) -> int:
        """The depth that is worth waiting for, or 0, when `ready` other requests have drafts."""
        drafts, gains = (
            ready * part[plan.width - 1] + rolled_back * part[: plan.width]
            for part in (self._drafts, self.gains)
        )
        depths = np.arange(plan.width)
        seconds = self.costs.at(np.maximum(depths + 1, plan.width if ready else 1)[:, None], drafts)
        worth = (gains - plan.rate * seconds).max(axis=1)
        worth[1:] -= plan.rate * (self.drafters.delay + self.drafters.step(rolled_back, 1) * depths[1:])
        return int(worth.argmax())
