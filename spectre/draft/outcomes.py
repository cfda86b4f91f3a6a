"""Ranks the outcomes of a verify by the drafter's own probabilities."""

from __future__ import annotations

import numpy as np

from spectre.draft import tuning
from spectre.draft.cache import Sequence


def first_ranked(starts: dict[Sequence, int], rows: int) -> list[int]:
    """For each sequence, the first position at which to rank outcomes.

    A draft under test must run again for that, so the surest are trusted until the feeds fit in `rows`.
    """
    # From there on a sequence must run in any case.
    ranked_from = [s.computed + 1 if s.computed < end else end for s, end in starts.items()]
    spare = rows - len(ranked_from) - sum(starts.values()) + sum(ranked_from)
    counts = [first - s.committed for s, first in zip(starts, ranked_from, strict=True)]
    if sum([count for count in counts if count > 0]) <= spare:
        return [sequence.committed for sequence in starts]
    if spare <= 0:
        return ranked_from
    width = max(counts)
    chances = b"".join(
        [
            s.chances_of(s.committed, first).rjust(width, b"\xff")
            for s, first in zip(starts, ranked_from, strict=True)
        ]
    )
    # To rank at a draft is to run those after it too, so they go first.
    least = np.minimum.accumulate(np.frombuffer(chances, np.uint8).reshape(-1, width), axis=1)
    chosen = np.argsort(least.T[::-1].ravel(), kind="stable")[:spare] % len(ranked_from)
    extra = np.minimum(np.bincount(chosen, minlength=len(ranked_from)), np.maximum(counts, 0))
    return list((ranked_from - extra).tolist())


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
