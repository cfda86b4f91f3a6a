"""How often drafts pass: a drafter's stated probabilities, calibrated on what the target then chose."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from spectre.policy import tuning
from spectre.policy.values import Draft, Guesses

# In 255ths. Most drafts are near the top, and bin 0 is for a drafter that states nothing.
_EDGES = (1, 4, 10, 24, 48, 80, 110, 140, 170, 195, 215, 232, 245)
_BIN_OF = bytes(bisect_right(_EDGES, stated) for stated in range(256))
_CEILING = 0.98
_PRIOR = np.array([0.6] + [min((low + high) / 510, _CEILING) for low, high in pairwise((*_EDGES, 255))])
_PASSED_BIN_OF = bytes(len(_PRIOR) + place for place in _BIN_OF)


def _bins(stated: bytes) -> np.ndarray:
    return np.frombuffer(stated.translate(_BIN_OF), np.uint8)


def unforeseen(fanout: Any, tokens: Any, spread: float) -> Any:
    """The share of a chain's misses that no branch foresaw. Branches are shared among a round's `tokens`."""
    return (1 + (fanout - 1) * 3 / tokens) ** -spread


class Acceptance:
    """Only measured shares leave here, so a drafter that lies about its probabilities merely says nothing."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, len(_PRIOR)))  # of the drafts that were tried, and those that passed
        self._shares = _PRIOR
        self._surprise = self._variance = 0.0  # of the latest passes, beyond those that were expected
        self._latest = bytes(4)  # stated probabilities, chain after chain
        self.evidence, self.rate = 0.0, float(_PRIOR[0])  # in drafts, and the share of them that passed
        self.spread = 0.6

    @property
    def may_have_risen(self) -> bool:
        return self._surprise > (self._variance + 1 / 2) ** 0.5

    def better(self, one: Draft, other: Draft) -> Draft:
        """The one whose first token is likelier, unless the other agrees with it and goes further.

        Against a tree, it is the one that should add more.
        """
        if one.parents or other.parents:
            return max(one, other, key=lambda draft: sum(self.of_tree(draft, self)))
        short, long = (one, other) if len(one.tokens) < len(other.tokens) else (other, one)
        if len(short.tokens) < len(long.tokens) and long.tokens[: len(short.tokens)] == short.tokens:
            return long
        return max(one, other, key=self._first)

    def cumulative(self, drafts: Sequence[Draft], lengths: list[int]) -> np.ndarray:
        """Item [i, d] is the chance that token d of draft i is accepted, or 0 from `lengths[i]` on."""
        depth = max(lengths)
        stated = b"".join([draft.stated[:depth].ljust(depth, b"\0") for draft in drafts])
        chances = self._shares.take(_bins(stated)).reshape(len(drafts), depth).cumprod(axis=1)
        if own := [index for index, draft in enumerate(drafts) if draft.expected]:
            rows = [[*e, *[e[-1]] * depth][: depth + 1] for e in [drafts[index].expected for index in own]]
            chances[own] = np.diff(rows)
        return chances * (np.arange(depth) < np.array(lengths)[:, None])

    def of_tree(self, draft: Draft, siblings: "Acceptance") -> list[float]:
        """The chance that each of its tokens is accepted. All but first children pass as `siblings` do."""
        if not draft.parents:
            return self.cumulative([draft], [len(draft.tokens)])[0].tolist()
        first, others, chances = self._shares.tolist(), siblings._shares.tolist(), [1.0]
        for parent, place in zip(draft.parents, draft.stated.translate(_BIN_OF), strict=True):
            chances.append(chances[parent] * (first if parent == len(chances) - 1 else others)[place])
        return chances[1:]

    def typical(self, depth: int, scale: float = 1.0) -> np.ndarray:
        """The same for chains like the latest, however long those were."""
        chances = np.minimum(scale * self._shares, 1).take(_bins(self._latest))
        starts = np.arange(0, len(chances), len(chances) // tuning.PLANNED_CHAINS | 1)
        return chances.take(starts[:, None] + np.arange(depth), mode="wrap").cumprod(axis=1)

    def survival(self, width: float, fanout: int) -> float:
        """The chance that one of `fanout` prepared outcomes of a verify of this width is the real one."""
        miss = 1 - self.rate**width
        return 1 - miss * unforeseen(fanout, miss / (1 - self.rate), self.spread)

    def remember(self, stated: bytes) -> None:
        """They stand for the drafts to come, so they must not be only the ones that were worth a verify."""
        kept = max(tuning.PLANNED_CHAINS // 2, 8 * len(stated))
        self._latest = (self._latest + stated)[-kept:]

    def forget(self) -> None:
        """Keeps its estimates, but lets the next few drafts outweigh them."""
        self._counts *= tuning.PRIOR_DRAFTS / max(self.evidence, tuning.PRIOR_DRAFTS)
        self._surprise = self._variance = 0.0

    def observe(self, tried: bytes, passed: bytes) -> None:
        """Takes what was stated for the drafts that a round reached, and for those that passed."""
        both = tried.translate(_BIN_OF) + passed.translate(_PASSED_BIN_OF)
        counts = np.bincount(np.frombuffer(both, np.uint8), minlength=2 * len(_PRIOR)).reshape(2, -1)
        expected = float(counts[0].dot(self._shares))
        self._surprise = tuning.SURPRISE_MEMORY * self._surprise + len(passed) - expected
        self._variance = tuning.SURPRISE_MEMORY * self._variance + expected * (1 - expected / len(tried))
        if self._surprise**2 > tuning.SURPRISE**2 * (self._variance + 1):  # The text or the drafter changed.
            self.forget()
        self._counts = tuning.ACCEPTANCE_MEMORY * self._counts + counts
        tries, passes = self._counts
        self.evidence, total = self._counts.sum(axis=1).tolist()
        self.rate = (total + float(_PRIOR[0])) / (self.evidence + 1)
        # A bin with little evidence follows the others, so that a few guesses expose a useless drafter.
        prior = np.minimum(_PRIOR * ((total + 1) / (tries.dot(_PRIOR) + 1)), _CEILING)
        self._shares = (passes + tuning.PRIOR_DRAFTS * prior) / (tries + tuning.PRIOR_DRAFTS)

    def _first(self, draft: Draft) -> float:
        return draft.expected[1] if draft.expected else self._shares[_BIN_OF[(draft.stated or b"\0")[0]]]

    def observe_branches(self, guesses: Guesses, tokens: float) -> None:
        if guesses.fanout > 1 and guesses.tried:
            expected = (guesses.tried - guesses.by_chain) * unforeseen(guesses.fanout, tokens, self.spread)
            surprise = (expected - guesses.tried + guesses.survived) / max(guesses.tried, 15)
            self.spread = min(max(self.spread + 0.3 * surprise, 0.1), 1.2)
