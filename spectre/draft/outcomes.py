"""Ranks the outcomes of a verify by the drafter's own probabilities."""

from __future__ import annotations

from collections.abc import Iterator

from spectre.draft import tuning


def other_outcomes(
    tested: list[int], top_tokens: list[list[int]], top_chances: list[list[float]]
) -> Iterator[tuple[float, int, int]]:
    """Yields (chance, drafts accepted, bonus token) for every outcome but the one that the chain bets on.

    Row i of the two tables is the drafter's distribution after i of the `tested` drafts.
    """
    reach = 1.0
    for accepted, (tokens, chances) in enumerate(zip(top_tokens, top_chances, strict=True)):
        expected = tested[accepted] if accepted < len(tested) else tokens[0]
        own = chances[tokens.index(expected)] if expected in tokens else 0.0
        passes = tuning.CEILING * own**tuning.CONFIDENCE
        scale = reach * (1 - passes) / max(1 - own, 1e-4)
        for token, chance in zip(tokens, chances, strict=True):
            if token != expected:
                yield scale * chance, accepted, token
        reach *= passes
