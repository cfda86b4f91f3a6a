"""Predicts committed tokens per second for each way to run a round, from how often drafts pass."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from spectre.link.protocol import MAX_BRANCHES
from spectre.target.policy import tuning
from spectre.target.policy.costs import CostTable

_Fanout = TypeVar("_Fanout", float, np.ndarray)


def memory(tried: float, is_probing: bool, least: float) -> float:
    """The share of so much evidence that outlasts a round. The `least` of it is kept whole."""
    if tried <= least:
        return 1.0
    is_outweighed = is_probing and tried > tuning.PROBE_EVIDENCE
    return tuning.PROBE_EVIDENCE / tried if is_outweighed else tuning.ACCEPTANCE_MEMORY


class Acceptance:
    """A chain's first draft follows a surprise, so it is counted apart from the later ones."""

    def __init__(self) -> None:
        self._passed, self._tried = [0.0, 0.0], [0.0, 0.0]  # first drafts, and later ones
        self._spread = tuning.SPREAD_PRIOR

    def age(self, is_probing: bool, least: float = 0.0) -> None:
        for place, tried in enumerate(self._tried):
            kept = memory(tried, is_probing, least)
            self._passed[place] *= kept
            self._tried[place] *= kept

    def observe(self, passed: int, tried: int, is_later: bool = False) -> None:
        self._passed[is_later] += passed
        self._tried[is_later] += tried

    def observe_survival(self, width: int, fanout: int, survived: int, tried: int) -> None:
        if width > 1 and tried:
            self.observe_spread(fanout, survived, tried, self.survival(width, 1))

    def observe_spread(self, fanout: int, survived: int, tried: int, by_chain: float) -> None:
        """`by_chain` is the share that would have survived without branches."""
        if fanout > 1:
            surprise = survived / tried - 1 + (1 - by_chain) * self.unsaved(fanout)
            change = min(tuning.SPREAD_GAIN * tried, tuning.SPREAD_MOST_GAIN) * surprise
            self._spread = min(max(self._spread + change, tuning.SPREAD_LEAST), tuning.SPREAD_MOST)

    @property
    def first(self) -> float:
        return (self._passed[0] + tuning.ACCEPTANCE_PRIOR) / (self._tried[0] + 1)

    @property
    def later(self) -> float:
        return (self._passed[1] + self.first * tuning.LATER_WEIGHT) / (self._tried[1] + tuning.LATER_WEIGHT)

    def length(self, width: int) -> float:
        """L: tokens that a round commits for a sequence with width - 1 valid drafts."""
        later = min(self.later, 0.9999)
        return 1 + self.first * (1 - later ** (width - 1)) / (1 - later)

    def worth(self, width: int, fanout: int) -> float:
        """The tokens that having drafts adds. Without them, the next look-ahead survives more often."""
        return (self.length(width) - 1) / (1 + self.survival(1, fanout) - self.survival(width, fanout))

    def survival(self, width: int, fanout: int) -> float:
        """The chance that one of `fanout` prepared outcomes of a verify of this width is the real one."""
        chain = self.first * self.later ** (width - 1)
        return 1 - (1 - chain) * self.unsaved(fanout)

    def unsaved(self, fanout: _Fanout) -> _Fanout:
        """The share of a chain's misses that no branch foresaw."""
        return fanout**-self._spread


class Plan(NamedTuple):
    width: int
    fanout: int = 1
    rate: float = 0.0  # predicted tokens per second
    depth: int = 0  # of this round's look-ahead
    is_plain: bool = False  # No source may draft, and none is waited for.
    drafts: float = 0.0  # a request, on average, where the verify is ragged
    gain: float = 0.0  # the tokens that those should add


PLAIN = Plan(1, is_plain=True)


def first_feeds(width: int, fanout: int) -> int:
    """Tokens a request in a look-ahead's first step. With branches, those under test are fed again."""
    return width if fanout > 1 else 1


class Planner(NamedTuple):
    """`drafted` of the `batch` requests can have drafts."""

    batch: int
    drafted: int
    acceptance: Acceptance
    verify: CostTable
    latency: Callable[[int, int, int, int], float]  # `Policy.latency`

    def tokens(self, width: int, with_drafts: float) -> float:
        return self.batch + with_drafts * (self.acceptance.length(width) - 1)

    def rate_with_free_drafts(self, width: int) -> float:
        return self.tokens(width, self.drafted) / self.verify.seconds(self.batch, width)

    def plans(self, width: int, branches: bool) -> Iterator[Plan]:
        verify = self.verify.seconds(self.batch, width)
        if width == 1:
            yield Plan(1, 1, self.batch / verify)
            return
        for fanout in tuning.FANOUTS:
            if fanout > 1 and not (branches and self.drafted * fanout <= MAX_BRANCHES):
                return
            first = first_feeds(width, fanout)
            lookahead = self.latency(self.drafted, fanout, width, first) * tuning.LOOKAHEAD_MARGIN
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
        # Without waiting, a request gets drafts again once the drafter guesses a lone token.
        recovery = self.acceptance.survival(1, fanout)
        share = recovery / (1 - survival + recovery)
        if fanout == 1:
            # Nobody waits for a late chain once the verify has rejected what it continues.
            all_rejected = (share * (1 - self.acceptance.survival(width - 1, 1))) ** self.drafted
            overlapped -= all_rejected * (overlapped - verify)
        return max(waiting, self.tokens(width, self.drafted * share) / overlapped)
