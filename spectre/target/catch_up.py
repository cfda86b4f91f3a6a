"""Keeps it cheap for a drafter to catch up on the rounds that it was not asked about."""

from __future__ import annotations

import heapq
from collections import defaultdict

from spectre.target.drafter import Drafter
from spectre.target.sequence import Sequence

PROBED_SEQUENCES = 4  # on each drafter
# In an ask for drafts, every missed token is one more row of the first step. One ask gets this many.
CATCH_UP_ROWS = 32


def choose_probed(active: list[Sequence]) -> list[Sequence]:
    """Those that are least behind, so the same few serve until they finish."""
    held: dict[Drafter | None, list[Sequence]] = defaultdict(list)
    for sequence in active:
        held[sequence.drafter].append(sequence)
    return [s for group in held.values() for s in heapq.nsmallest(PROBED_SEQUENCES, group, key=_distance)]


def _distance(sequence: Sequence) -> tuple[bool, bool, int]:
    missed = sequence.missed
    return missed > CATCH_UP_ROWS, not sequence.ready, missed


def split_by_lag(sequences: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
    """Returns those that can catch up within one ask, and the rest."""
    near: list[Sequence] = []
    far: list[Sequence] = []
    rows: dict[Drafter | None, int] = defaultdict(int)
    for sequence in sequences:
        missed = sequence.missed
        if rows[sequence.drafter] + missed <= CATCH_UP_ROWS:
            rows[sequence.drafter] += missed
            near.append(sequence)
        else:
            far.append(sequence)
    return near, far
