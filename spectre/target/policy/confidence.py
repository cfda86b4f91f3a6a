"""What a drafter's stated chances are worth, learned from the tokens that the target then chose."""

from collections.abc import Sequence

import numpy as np

from spectre.target.policy import tuning
from spectre.target.policy.planner import memory
from spectre.target.round import Draft, Verdict

# The band of each byte that a drafter may state. Band 0 is for a drafter that states nothing.
_BANDS = np.searchsorted(tuning.CHANCE_BANDS, np.arange(256), side="right")
_BAND_OF = _BANDS.astype(np.uint8).tobytes()
_STATED = np.bincount(_BANDS, np.arange(256) / 255) / np.bincount(_BANDS)
_PRIORS = np.where(_STATED > 0, _STATED**tuning.CHANCE_POWER * tuning.MOST_CHANCE, tuning.ACCEPTANCE_PRIOR)


class Confidence:
    """Only measured shares leave here, so a drafter that lies about its chances merely tells us nothing."""

    def __init__(self) -> None:
        self._passed, self._tried = np.zeros(len(_PRIORS)), np.zeros(len(_PRIORS))
        self._table: np.ndarray | None = None
        self._latest = b"\0"  # stated chances, chain after chain

    @property
    def table(self) -> np.ndarray:
        """For each stated byte, the chance that its draft passes if those before it did."""
        if self._table is None:
            # A band with little evidence follows the others, so that a few guesses expose a useless drafter.
            level = (self._passed.sum() + 1) / (self._tried @ _PRIORS + 1)
            priors = np.minimum(_PRIORS * level, tuning.MOST_CHANCE)
            shares = (self._passed + tuning.BAND_WEIGHT * priors) / (self._tried + tuning.BAND_WEIGHT)
            self._table = shares[_BANDS]
        return self._table

    def age(self, is_probing: bool, least: float) -> None:
        kept = memory(self._tried.sum(), is_probing, least)
        self._passed *= kept
        self._tried *= kept

    def observe(self, passed: bytes, failed: bytes) -> None:
        if passed or failed:
            bands = np.frombuffer((passed + failed).translate(_BAND_OF), np.uint8)
            self._passed += np.bincount(bands[: len(passed)], minlength=len(_PRIORS))
            self._tried += np.bincount(bands, minlength=len(_PRIORS))
            self._table = None

    def observe_verdict(self, verdict: Verdict) -> None:
        if verdict.proposed:
            tested = list(
                zip([draft.chances for draft in verdict.proposal.drafts], verdict.counts, strict=True)
            )
            passed = b"".join([chances[: count - 1] for chances, count in tested])
            self.observe(passed, b"".join([chances[count - 1 : count] for chances, count in tested]))

    def remember(self, chances: bytes) -> None:
        """They stand for the drafts to come, so they must not be only the ones that were worth a row."""
        kept = max(tuning.REMEMBERED_CHANCES, tuning.REMEMBERED_ROUNDS * len(chances))
        self._latest = (self._latest + chances)[-kept:]

    def reach(self, drafts: Sequence[Draft], depth: int) -> np.ndarray:
        """Item [i, d] is the chance that token d of draft i is accepted, and so the worth of its row."""
        stated = b"".join([draft.chances[:depth].ljust(depth, b"\0") for draft in drafts])
        reach = self.table[np.frombuffer(stated, np.uint8)].reshape(len(drafts), depth).cumprod(axis=1)
        if copies := [index for index, draft in enumerate(drafts) if draft.gains]:
            gains = [[*g, *[g[-1]] * depth][: depth + 1] for g in [drafts[index].gains for index in copies]]
            reach[copies] = np.diff(gains)
        return reach * (np.arange(depth) < np.array([len(draft.tokens) for draft in drafts])[:, None])

    def likely_reach(self, depth: int) -> np.ndarray:
        """The same for chains like the latest, however long those were."""
        chances = self.table[np.frombuffer(self._latest, np.uint8)]
        places = np.arange(0, len(chances), len(chances) // tuning.PLANNED_CHAINS | 1)[:, None] + np.arange(
            depth
        )
        return chances.take(places, mode="wrap").cumprod(axis=1)
