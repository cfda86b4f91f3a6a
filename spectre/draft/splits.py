"""Where a text is longer in the drafter's tokens than in its target's."""

from __future__ import annotations

from bisect import bisect_left

from spectre.link.protocol import Sampling


class Splits:
    """Of one sequence's committed tokens. Positions are the target's."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling  # as the target sent it
        self.length = 0
        self._positions: list[int] = []  # of the tokens that were split
        self._extras = [0]  # the pieces beyond one a token, before the first of those and after each

    @property
    def extra(self) -> int:
        return self._extras[-1]

    def place_of(self, position: int) -> int:
        """The drafter's position of that token's first piece."""
        return position + self._extras[bisect_left(self._positions, position)]

    def write(self, start: int, ends: list[int]) -> None:
        """Replaces the tokens from `start`, given how many pieces there are up to the end of each."""
        kept = bisect_left(self._positions, start)
        del self._positions[kept:], self._extras[kept + 1 :]
        self.length, before = start + len(ends), self.extra
        for index, end in enumerate(ends):
            if (extra := before + end - index - 1) > self._extras[-1]:
                self._positions.append(start + index)
                self._extras.append(extra)
