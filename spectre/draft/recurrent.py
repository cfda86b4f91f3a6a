"""Drafting with recurrent layers, where a step takes one token a sequence and none is fed twice."""

from __future__ import annotations

from spectre.draft import tuning
from spectre.draft.cache import DraftCache, Holding, Sequence
from spectre.draft.engine import Feeds, RecurrentPool


class RecurrentCache(DraftCache):
    """A sequence's last token is never fed ahead of time, since only feeding it gives the next draft."""

    pool: RecurrentPool

    def open(
        self, held: Holding, number: int, prompt: list[int], scope: bytes | None, whole: int
    ) -> Sequence | None:
        """It shares nothing: a block's KV is of no use without the state at its end."""
        return super().open(held, number, prompt, None, whole)

    def unfed(self, sequence: Sequence) -> int:
        return super().unfed(sequence) - 1

    def follow(self, sequence: Sequence, start: int, delta: list[int], tested: list[int]) -> None:
        super().follow(sequence, start, delta, tested)
        self._roll_back(sequence)

    def rewind(self, sequence: Sequence, length: int) -> None:
        super().rewind(sequence, length)
        self._roll_back(sequence)

    def _roll_back(self, sequence: Sequence) -> None:
        length = min(sequence.fed, len(sequence.tokens) - 1)
        sequence.fed = self.pool.roll_back_row(sequence.row, length, sequence.committed - 1)


class CatchUp:
    """One forward for sequences that lack more than their last token. Its tokens count as fed at once.

    A few are steps, which are quick and leave a copy of the state after each token. More are a prefill.
    """

    def __init__(self, cache: DraftCache, behind: list[Sequence], most_tokens: int) -> None:
        self.feeds = Feeds([], [], [])
        self.parts: list[tuple[int, int, list[int]]] = []  # (row, start, tokens)
        far = [s for s in behind if len(s.tokens) - 1 - s.fed > tuning.CATCH_UP_STEPS]
        for sequence in far:
            if most_tokens <= 0:
                break
            # It stops first where no rollback can undo it.
            settled = sequence.committed - 1
            end = settled if sequence.fed < settled else len(sequence.tokens) - 1
            most_tokens -= end - sequence.fed
            self.parts.append(cache.feed(sequence, end))
        for sequence in [] if far else behind[: cache.limits.step_rows]:
            row, position, (token,) = cache.feed(sequence, sequence.fed + 1)
            for column, value in zip(self.feeds, (row, position, token), strict=True):
                column.append(value)
