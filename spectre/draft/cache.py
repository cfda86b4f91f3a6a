"""The drafter's KV: each target's sequences and branches."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from spectre.draft.engine import Limits, Pool


@dataclass(eq=False, slots=True)
class Sequence:
    """`tokens[:committed]` came from the target and the rest are drafts. `tokens[:fed]` have KV."""

    number: int
    row: int
    tokens: list[int]
    committed: int
    fed: int = 0
    capacity: int = 0


@dataclass(eq=False)
class Holding:
    """What one target has in the cache."""

    # A plain dict would find its newest only by walking over all that were deleted after it.
    sequences: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    slots: int = 0


class DraftCache:
    """The only writer of sequences and holdings. It never frees anything unasked."""

    def __init__(self, pool: Pool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.branches: dict[Holding, tuple[list[int], int]] = {}  # (rows, slots), the oldest first
        self.sequences = 0
        self.tokens_held = 0

    @property
    def occupancy(self) -> float:
        return min(1.0, max(self.sequences / self.limits.sequences, self.tokens_held / self.limits.tokens))

    def open(self, held: Holding, number: int, prompt: list[int]) -> int | None:
        """Returns how many of the prompt's tokens have KV already, or None if there is no row."""
        if (row := self.pool.open_row()) is None:
            return None
        sequence = held.sequences[number] = Sequence(number, row, prompt.copy(), len(prompt))
        self.sequences += 1
        return sequence.fed

    def shortfall(self, sequence: Sequence, length: int) -> int:
        return _round_up(length, self.limits.block) - sequence.capacity

    def grow(self, held: Holding, sequence: Sequence, length: int) -> bool:
        extra = self.shortfall(sequence, length)
        if grown := self.pool.grow_row(sequence.row, sequence.capacity + extra):
            sequence.capacity += extra
            self._count(held, extra)
        return grown

    def follow(self, sequence: Sequence, start: int, delta: list[int], tested: list[int]) -> None:
        """Makes these the tokens from `start`, with `delta` committed. What agrees with them keeps its KV."""
        tokens, path, same = sequence.tokens, delta + tested, 0
        sequence.committed = start + len(delta)
        if (old := tokens[start : start + len(path)]) != path:
            while same < len(old) and old[same] == path[same]:
                same += 1
            self.rewind(sequence, start + same)
            tokens += path[same:]

    def rewind(self, sequence: Sequence, length: int) -> None:
        del sequence.tokens[length:]
        if sequence.fed > length:
            sequence.fed = length

    def extend(self, drafts: Iterable[tuple[Sequence, Iterable[int]]]) -> None:
        """Appends what steps have drafted. They fed every token but the last."""
        for sequence, drafted in drafts:
            sequence.tokens += drafted
            sequence.fed = len(sequence.tokens) - 1

    def feed(self, sequence: Sequence, end: int) -> tuple[int, int, list[int]]:
        """Counts `tokens[:end]` as fed, and returns the new ones as a chunk."""
        start, sequence.fed = sequence.fed, end
        return sequence.row, start, sequence.tokens[start:end]

    def affordable_forks(self, lengths: list[int], own: int) -> int:
        """How many forks at these lengths, from the first, fit in the spare rows and in the share."""
        lengths, spare = lengths[: self.pool.spare_rows()], self.limits.tokens - self.tokens_held
        for count, length in enumerate(lengths):
            spare -= self._fork_slots(length, own)
            if spare < 0:
                return count
        return len(lengths)

    def fork(self, held: Holding, forks: list[tuple[Sequence, int]], own: int) -> list[int]:
        """Returns a row for each (parent, length), with room for `own` more tokens, or none at all."""
        rows = self.pool.fork_rows([(parent.row, at) for parent, at in forks], own) if forks else None
        if rows:
            slots = sum(self._fork_slots(length, own) for _, length in forks)
            self.branches[held] = rows, slots
            self._count(held, slots)
        return rows or []

    def release_branches(self, held: Holding) -> None:
        if held in self.branches:
            rows, slots = self.branches.pop(held)
            self._count(held, -slots)
            self.pool.free_rows(rows)

    def release(self, held: Holding, numbers: list[int]) -> None:
        """Their branches must have gone first."""
        if sequences := [held.sequences.pop(number) for number in numbers]:
            self.sequences -= len(sequences)
            self._count(held, -sum(sequence.capacity for sequence in sequences))
            self.pool.free_rows([sequence.row for sequence in sequences])

    def _count(self, held: Holding, slots: int) -> None:
        held.slots += slots
        self.tokens_held += slots

    def _fork_slots(self, length: int, own: int) -> int:
        return _round_up(length % self.limits.page + own, self.limits.page)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
