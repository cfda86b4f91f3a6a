"""Which copies of a recurrent state one sequence has. Such a state rolls back only to a copy."""

from __future__ import annotations

BLANK = -1  # The state before any token needs no place.


class StateCopies:
    """Each forward works on a new copy, so the one that it began from is still there afterwards."""

    def __init__(self, places: int) -> None:
        self._free = list(range(places))
        # (tokens in it, its place), the shortest first. That one is of committed tokens only.
        self._copies = [(0, BLANK)]

    def roll_back(self, length: int, settled: int) -> int:
        """Returns the tokens in its longest copy up to `length`. No later rollback goes below `settled`."""
        self._drop_after(length)
        copies = self._copies
        if copies[0][0] > settled:  # A target took back what it had committed.
            self._drop_after(-1)
            copies.append((0, BLANK))
        while len(copies) > 1 and copies[1][0] <= settled:
            self._drop(0)
        return copies[-1][0]

    def advance(self, start: int, end: int) -> tuple[int, int]:
        """For a forward over the tokens from `start` to `end`: the place to copy, and the one to work on."""
        self._drop_after(start)
        length, source = self._copies[-1]
        if length != start:
            raise RuntimeError(f"the recurrent state has {length} tokens, and not {start}")
        if not self._free:
            self._drop(-2)  # The deepest drafts are the least likely to be reached.
        self._copies.append((end, self._free.pop()))
        return source, self._copies[-1][1]

    def _drop_after(self, length: int) -> None:
        while self._copies and self._copies[-1][0] > length:
            self._drop(-1)

    def _drop(self, index: int) -> None:
        _, place = self._copies.pop(index)
        if place != BLANK:
            self._free.append(place)
