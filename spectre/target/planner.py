"""Predicts committed tokens per second for each way to run a round."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spectre.link.protocol import MAX_BRANCHES
from spectre.target.acceptance import Acceptance
from spectre.target.costs import CostTable

_FANOUTS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 24, 32)
# Look-ahead times vary, so one that only just fits behind the verify will often be late.
LOOKAHEAD_MARGIN = 1.05

# (sequences, fanout, depth, tokens fed to each in the first step) -> seconds to the reply
Latency = Callable[[int, int, int, int], float]


@dataclass(frozen=True)
class Plan:
    width: int
    fanout: int = 1
    rate: float = 0.0  # predicted tokens per second


def first_feeds(width: int, fanout: int) -> int:
    """Tokens a sequence in a look-ahead's first step. With branches, those under test are fed again."""
    return width if fanout > 1 else 1


def rollback_threshold(length: float, step: float, verify: float, width: int) -> float:
    """r*: the share of rolled-back sequences up to which not waiting is the faster choice.

    This is the paper's formula while the look-ahead hides behind the verify. Beyond that a parallel round
    lasts as long as its look-ahead, which lowers r* and can take it below zero.
    """
    if length <= 1:
        return 1.0
    ordinary = verify + (width - 1) * step
    parallel = max(verify, width * step)
    return length * (1 - parallel / ordinary) / (length - 1) if ordinary > 0 else 0.0


@dataclass(frozen=True)
class Planner:
    """`drafted` of the `batch` sequences can have drafts."""

    batch: int
    drafted: int
    acceptance: Acceptance
    verify: CostTable
    latency: Latency

    def tokens(self, width: int, with_drafts: float) -> float:
        return self.batch + with_drafts * (self.acceptance.length(width) - 1)

    def rate_with_free_drafts(self, width: int) -> float:
        return self.tokens(width, self.drafted) / self.verify.seconds(self.batch, width)

    def plans(self, width: int, branches: bool) -> Iterator[Plan]:
        verify = self.verify.seconds(self.batch, width)
        if width == 1:
            yield Plan(1, 1, self.batch / verify)
            return
        for fanout in _FANOUTS:
            if fanout > 1 and not (branches and self.drafted * max(fanout, width) <= MAX_BRANCHES):
                return
            first = first_feeds(width, fanout)
            lookahead = self.latency(self.drafted, fanout, width, first) * LOOKAHEAD_MARGIN
            yield Plan(width, fanout, self._rate(width, fanout, verify, max(verify, lookahead)))
            if lookahead > verify:
                return

    def _rate(self, width: int, fanout: int, verify: float, overlapped: float) -> float:
        survival = self.acceptance.survival(width, fanout)
        any_rollback = 1 - survival**self.drafted
        rolled_back = max(1, round(self.drafted * (1 - survival)))
        repaired = overlapped + any_rollback * self.latency(rolled_back, 1, width - 1, 1)
        abandoned = verify + self.latency(self.drafted, 1, width - 1, 1)
        if overlapped > verify:
            # The repair finds the drafter half-way through a step that it cannot drop.
            abandoned += self.latency(self.drafted, fanout, 1, 1) / 2
        waiting = self.tokens(width, self.drafted) / min(repaired, abandoned)
        # Without waiting, a sequence gets drafts again once the drafter guesses a lone token.
        recovery = self.acceptance.survival(1, fanout)
        share = recovery / (1 - survival + recovery)
        if fanout == 1:
            # Nobody waits for a late chain once the verify has rejected what it continues.
            all_rejected = (share * (1 - self.acceptance.survival(width - 1, 1))) ** self.drafted
            overlapped -= all_rejected * (overlapped - verify)
        return max(waiting, self.tokens(width, self.drafted * share) / overlapped)
