"""What a drafter's stated chances are worth, learned from the tokens that the target then chose."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter, mul

import numpy as np

from spectre.target.policy import tuning
from spectre.target.policy.planner import memory
from spectre.target.round import Draft, Verdict

# The band of each byte that a drafter may state. Band 0 is for a drafter that states nothing.
_BAND_OF = bytes(bisect_right(tuning.CHANCE_BANDS, stated) for stated in range(256))
_BY_BYTE = itemgetter(*_BAND_OF)
_PRIORS = [tuning.ACCEPTANCE_PRIOR] + [
    ((low + high) / 510) ** tuning.CHANCE_POWER * tuning.MOST_CHANCE
    for low, high in pairwise((*tuning.CHANCE_BANDS, 255))
]


class Confidence:
    """Only measured shares leave here, so a drafter that lies about its chances merely tells us nothing."""

    def __init__(self) -> None:
        self._passed, self._tried = [0.0] * len(_PRIORS), [0.0] * len(_PRIORS)
        self._shares, self._is_stale = _PRIORS, False
        self._latest = b"\0"  # stated chances, chain after chain

    def of(self, stated: bytes) -> np.ndarray:
        """For each, the chance that its draft passes if those before it did."""
        return np.array(self._estimate()).take(np.frombuffer(stated.translate(_BAND_OF), np.uint8))

    def table(self) -> list[float]:
        """The same for every byte."""
        return list(_BY_BYTE(self._estimate()))

    def age(self, is_probing: bool, least: float) -> None:
        if tried := sum(self._tried):
            kept = memory(tried, is_probing, least)
            self._passed = [count * kept for count in self._passed]
            self._tried = [count * kept for count in self._tried]

    def observe(self, tried: bytes, failed: bytes) -> None:
        tried, failed, self._is_stale = tried.translate(_BAND_OF), failed.translate(_BAND_OF), True
        for band in range(len(_PRIORS)):
            self._tried[band] += (count := tried.count(band))
            self._passed[band] += count - failed.count(band)

    def observe_verdict(self, verdict: Verdict) -> None:
        if verdict.proposed:
            drafts, counts = verdict.proposal.drafts, verdict.counts
            # The draft that was rejected, if one was, is the last that the verify reached.
            reached = b"".join([draft.chances[:count] for draft, count in zip(drafts, counts, strict=True)])
            failed = bytes(
                [d.chances[n - 1] for d, n in zip(drafts, counts, strict=True) if n <= len(d.chances)]
            )
            self.observe(reached, failed)

    def remember(self, chances: bytes) -> None:
        """They stand for the drafts to come, so they must not be only the ones that were worth a row."""
        kept = max(tuning.REMEMBERED_CHANCES, tuning.REMEMBERED_ROUNDS * len(chances))
        self._latest = (self._latest + chances)[-kept:]

    def reach(self, drafts: Sequence[Draft], depth: int) -> np.ndarray:
        """Item [i, d] is the chance that token d of draft i is accepted, and so the worth of its row."""
        stated = b"".join([draft.chances[:depth].ljust(depth, b"\0") for draft in drafts])
        reach = self.of(stated).reshape(len(drafts), depth).cumprod(axis=1)
        if copies := [index for index, draft in enumerate(drafts) if draft.gains]:
            gains = [[*g, *[g[-1]] * depth][: depth + 1] for g in [drafts[index].gains for index in copies]]
            reach[copies] = np.diff(gains)
        return reach * (np.arange(depth) < np.array([len(draft.tokens) for draft in drafts])[:, None])

    def likely_reach(self, depth: int) -> np.ndarray:
        """The same for chains like the latest, however long those were."""
        chances = self.of(self._latest)
        places = np.arange(0, len(chances), len(chances) // tuning.PLANNED_CHAINS | 1)[:, None] + np.arange(
            depth
        )
        return chances.take(places, mode="wrap").cumprod(axis=1)

    def _estimate(self) -> list[float]:
        if self._is_stale:
            # A band with little evidence follows the others, so that a few guesses expose a useless drafter.
            level = (sum(self._passed) + 1) / (sum(map(mul, self._tried, _PRIORS)) + 1)
            weight, bands = tuning.BAND_WEIGHT, zip(self._passed, self._tried, _PRIORS, strict=True)
            self._shares = [
                (passed + weight * min(prior * level, tuning.MOST_CHANCE)) / (tried + weight)
                for passed, tried, prior in bands
            ]
            self._is_stale = False
        return self._shares
