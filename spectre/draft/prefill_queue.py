"""One target's sequences that wait for their KV."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spectre.draft.sequences import Sequence


class PrefillQueue:
    """The shortest goes first, so that one long prompt does not keep the rest from being drafted."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[int, Sequence]] = {}  # by number, with the tokens left
        self._heap: list[tuple[int, int]] = []  # (tokens left, number), of which some are out of date
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, number: int) -> bool:
        return number in self._waiting

    def put(self, sequence: Sequence) -> None:
        self.discard(sequence.number)
        left = sequence.committed - sequence.fed
        self._waiting[sequence.number] = left, sequence
        self.tokens += left
        heapq.heappush(self._heap, (left, sequence.number))
        if len(self._heap) > 2 * len(self._waiting):
            self._heap = sorted((left, number) for number, (left, _) in self._waiting.items())

    def discard(self, number: int) -> None:
        if number in self._waiting:
            self.tokens -= self._waiting.pop(number)[0]

    def take(self, tokens: int) -> tuple[list[tuple[int, int, list[int]]], list[int]]:
        """Chunks of at most `tokens` in all, which count as fed, and the sequences that they complete."""
        chunks, ready = [], []
        while self._heap and (tokens or not self._heap[0][0]):
            left, number = heapq.heappop(self._heap)
            if number not in self._waiting or self._waiting[number][0] != left:
                continue
            sequence, count = self._waiting[number][1], min(left, tokens)
            if count:
                fed = sequence.fed
                chunks.append((sequence.row, fed, sequence.tokens[fed : fed + count]))
                sequence.fed += count
                tokens -= count
            if count < left:
                self.put(sequence)
            else:
                self.discard(number)
                ready.append(number)
        return chunks, ready
