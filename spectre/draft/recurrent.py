"""Drafting with recurrent layers, where a step takes one token a sequence and none runs twice."""

from __future__ import annotations

from spectre.draft.cache import DraftCache, Holding, Sequence
from spectre.draft.engine import RecurrentPool


class RecurrentCache(DraftCache):
    """A sequence's last token never runs ahead of time, since only running it gives the next draft."""

    pool: RecurrentPool

    def open(
        self, held: Holding, number: int, prompt: list[int], scope: bytes | None, whole: int
    ) -> Sequence | None:
        """It shares nothing: a block's KV is of no use without the state at its end."""
        return super().open(held, number, prompt, None, whole)

    def uncomputed(self, sequence: Sequence) -> int:
        return super().uncomputed(sequence) - 1

    def follow(self, sequence: Sequence, start: int, delta: list[int], tested: list[int]) -> None:
        super().follow(sequence, start, delta, tested)
        self._roll_back(sequence)

    def rewind(self, sequence: Sequence, length: int) -> None:
        super().rewind(sequence, length)
        self._roll_back(sequence)

    def _roll_back(self, sequence: Sequence) -> None:
        length = min(sequence.computed, len(sequence.tokens) - 1)
        sequence.computed = self.pool.roll_back_row(sequence.row, length, sequence.committed - 1)
