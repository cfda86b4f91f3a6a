"""Ranks the outcomes of a verify by the drafter's own probabilities."""

from __future__ import annotations

import numpy as np

from spectre.draft import tuning
from spectre.draft.cache import Sequence

# Each marks the chances below one bar. The last marks none, so that only the bonus token is doubted.
_DOUBTS = [bytes(chance < bar for chance in range(256)) for bar in (230, 180, 128, 64, 0)]


def first_doubts(starts: dict[Sequence, int], rows: int) -> list[int]:
    """For each sequence, the first position at which to rank outcomes.

    A draft under test must be fed again for that, so the surest are trusted until the feeds fit in `rows`.
    """

    def fits(doubts: list[int]) -> bool:
        feeds = zip(starts.items(), doubts, strict=True)
        return sum([end - (s.fed if s.fed < doubt else doubt - 1) for (s, end), doubt in feeds]) <= rows

    if fits(doubts := [sequence.committed for sequence in starts]):
        return doubts
    tested = [(s.committed, s.chances_of(s.committed, end)) for s, end in starts.items()]
    for marks in _DOUBTS:
        doubts = [at + (chances.translate(marks) + b"\1").index(1) for at, chances in tested]
        if fits(doubts):
            break
    return doubts


def other_outcomes(
    expected: np.ndarray, firsts: np.ndarray, top_tokens: np.ndarray, top_chances: np.ndarray
) -> np.ndarray:
    """The chance that a verify ends with each top token, and -1 for those that the chains bet on.

    Row i is the drafter's distribution where a chain has `expected[i]`. That chain begins at row `firsts[i]`.
    """
    is_expected = top_tokens == expected[:, None]
    own = (top_chances * is_expected).sum(axis=1)
    passes = tuning.CEILING * own**tuning.CONFIDENCE
    logs = np.log(np.maximum(passes, 1e-30))
    before = logs.cumsum() - logs
    scale = np.exp(before - before[firsts]) * (1 - passes) / np.maximum(1 - own, 1e-4)
    return np.where(is_expected, -1.0, scale[:, None] * top_chances)


def likeliest(chances: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of up to `count` outcomes, the likeliest first."""
    flat = chances.ravel()
    order = np.argsort(-flat, kind="stable")[:count]
    return np.divmod(order[flat[order] >= 0], chances.shape[1])
