"""One target's sequences that wait for their KV."""

from __future__ import annotations

import heapq
from collections.abc import Callable


class PrefillQueue:
    """The shortest goes first, so that one long prompt does not keep the rest from being drafted."""

    def __init__(self) -> None:
        self.waiting: dict[int, int] = {}  # the most tokens left, by number
        self._heap: list[tuple[int, int]] = []  # (tokens left, number), of which some are out of date
        self.tokens = 0

    def put(self, number: int, left: int) -> None:
        self.tokens += left - self.waiting.get(number, 0)
        self.waiting[number] = left
        heapq.heappush(self._heap, (left, number))
        if len(self._heap) > 2 * len(self.waiting):
            self._heap = sorted((left, number) for number, left in self.waiting.items())

    def discard(self, number: int) -> None:
        self.tokens -= self.waiting.pop(number, 0)

    def take(self, tokens: int, claim: Callable[[int], int | None]) -> dict[int, int]:
        """How many tokens each sequence gets, at most `tokens` in all. Those that then have all leave.

        `claim` gives the tokens that a sequence has left by now, or None if it must sit this chunk out.
        """
        counts, sitting_out = {}, {}
        while self._heap and (tokens or not self._heap[0][0]):
            left, number = heapq.heappop(self._heap)
            if self.waiting.get(number) != left:
                continue
            self.discard(number)
            if (lacking := claim(number)) is None:
                sitting_out[number] = left
                continue
            counts[number] = count = min(lacking, tokens)
            tokens -= count
            if count < lacking:
                self.put(number, lacking - count)
        for number, left in sitting_out.items():
            self.put(number, left)
        return counts
