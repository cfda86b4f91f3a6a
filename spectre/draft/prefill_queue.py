"""One target's sequences that wait for their KV."""

from __future__ import annotations

import heapq


class PrefillQueue:
    """The shortest goes first, so that one long prompt does not keep the rest from being drafted."""

    def __init__(self) -> None:
        self.waiting: dict[int, int] = {}  # the tokens left, by number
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

    def take(self, tokens: int) -> dict[int, int]:
        """How many tokens to feed each sequence, at most `tokens` in all. Those that then have all leave."""
        counts = {}
        while self._heap and (tokens or not self._heap[0][0]):
            left, number = heapq.heappop(self._heap)
            if self.waiting.get(number) == left:
                counts[number] = count = min(left, tokens)
                tokens -= count
                self.discard(number)
                if count < left:
                    self.put(number, left - count)
        return counts
