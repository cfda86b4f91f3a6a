"""The sequences that a drafter holds, per target, within its share of the server's KV."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from spectre.draft.engine import Engine
from spectre.draft.prefill_queue import PrefillQueue

if TYPE_CHECKING:
    from spectre.draft.job import Job

# Taken ahead of need while the share is half empty, since each allocation costs host time.
_GENEROUS_TOKENS = 96


@dataclass(frozen=True)
class Limits:
    sequences: int
    tokens: int  # slots, of sequences and branches together
    length: int  # of one sequence
    step_rows: int  # in one draft step
    chunk: int = 4096  # tokens in one prefill
    block: int = 32  # slots are taken this many at a time
    page: int = 1  # slots in a page of the engine's KV


class Sequence:
    """`tokens[:committed]` came from the target and the rest are drafts. `tokens[:fed]` have KV."""

    __slots__ = ("capacity", "committed", "fed", "number", "row", "tokens")

    def __init__(self, number: int, row: int) -> None:
        self.number = number
        self.row = row
        self.tokens: list[int] = []
        self.committed = 0
        self.fed = 0
        self.capacity = 0

    def follow(self, start: int, path: list[int]) -> None:
        """Makes `path` the tokens from `start`. Rolls back to the first divergence, if there is one."""
        tokens = self.tokens
        held = tokens[start : start + len(path)]
        if held == path:
            return
        same = 0
        while same < len(held) and held[same] == path[same]:
            same += 1
        tokens[start:] = path
        if self.fed > start + same:
            self.fed = start + same


@dataclass(eq=False)
class Target:
    peer: int
    last_heard: float
    greeted: bool = False
    complaint: str | None = None
    round: int = 0
    sequences: dict[int, Sequence] = field(default_factory=dict)
    prefilling: PrefillQueue = field(default_factory=PrefillQueue)
    job: Job | None = None
    tokens_held: int = 0
    steps: int = 0
    rows: int = 0

    def record_step(self, rows: int) -> None:
        self.steps += 1
        self.rows += rows


class Store:
    """Owns every row. When the share is full, branches give way, and then the target that holds most."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self.limits = limits
        self.targets: dict[int, Target] = {}
        self._forks: dict[Target, tuple[list[int], int]] = {}  # (rows, slots)
        self.sequences = 0
        self.tokens_held = 0
        self.evictions = 0

    @property
    def occupancy(self) -> float:
        return min(1.0, max(self.sequences / self.limits.sequences, self.tokens_held / self.limits.tokens))

    def open(self, target: Target, number: int) -> Sequence | None:
        if self.sequences >= self.limits.sequences:
            richest = max(self.targets.values(), key=lambda other: len(other.sequences))
            if len(richest.sequences) <= len(target.sequences) + 1:
                return None
            self._evict(richest)
        while (row := self._engine.open_row()) is None:
            if not self._drop_branches():
                return None
        sequence = target.sequences[number] = Sequence(number, row)
        self.sequences += 1
        return sequence

    def reserve(self, target: Target, sequence: Sequence, length: int) -> bool:
        limits = self.limits
        if length > limits.length:
            return False
        if 2 * (self.tokens_held + length + _GENEROUS_TOKENS) < limits.tokens and self._grow(
            target, sequence, min(length + _GENEROUS_TOKENS, limits.length)
        ):
            return True
        extra = _round_up(length, limits.block) - sequence.capacity
        while self.tokens_held + extra > limits.tokens:
            if self._drop_branches():
                continue
            richest = max(self.targets.values(), key=lambda other: other.tokens_held)
            if richest.tokens_held <= target.tokens_held + extra:
                return False
            self._evict(richest)
        while not self._grow(target, sequence, length):
            if not self._drop_branches():
                return False
        return True

    def affordable_forks(self, lengths: list[int], own: int) -> int:
        """How many forks at these lengths, from the first, fit in the spare rows and in the share."""
        lengths, spare = lengths[: self._engine.spare_rows()], self.limits.tokens - self.tokens_held
        for count, length in enumerate(lengths):
            spare -= self._fork_slots(length, own)
            if spare < 0:
                return count
        return len(lengths)

    def fork(self, target: Target, forks: list[tuple[int, int]], own: int) -> list[int]:
        """Returns a row for each (parent, length), or none at all."""
        rows = self._engine.fork_rows(forks, own) if forks else None
        if not rows:
            return []
        slots = sum(self._fork_slots(length, own) for _, length in forks)
        self._forks[target] = rows, slots
        self._hold(target, slots)
        return rows

    def free_forks(self, target: Target) -> None:
        if target in self._forks:
            rows, slots = self._forks.pop(target)
            self._hold(target, -slots)
            self._engine.free_rows(rows)

    def close(self, target: Target, numbers: Iterable[int]) -> None:
        held = target.sequences
        self._release(target, [held.pop(number) for number in numbers if number in held])

    def close_all(self, target: Target) -> None:
        self.close(target, list(target.sequences))

    def give_way(self) -> bool:
        """Frees something for the server's own requests. Returns false once nothing is held."""
        if self._drop_branches():
            return True
        if not self.sequences:
            return False
        self._evict(max(self.targets.values(), key=lambda t: (t.tokens_held, len(t.sequences))))
        return True

    def _drop_branches(self) -> bool:
        for target in self._forks:
            if target.job is not None:
                target.job.drop_branches()
                return True
        return False

    def _evict(self, target: Target) -> None:
        # The newest goes, so that those already running are not traded for each other in turn.
        self.evictions += 1
        self._release(target, [target.sequences.popitem()[1]])

    def _release(self, target: Target, sequences: list[Sequence]) -> None:
        if not sequences:
            return
        for sequence in sequences:
            if target.job is not None:
                target.job.drop(sequence)
            target.prefilling.discard(sequence.number)
            self._hold(target, -sequence.capacity)
        self.sequences -= len(sequences)
        self._engine.free_rows([sequence.row for sequence in sequences])

    def _grow(self, target: Target, sequence: Sequence, length: int) -> bool:
        capacity = _round_up(length, self.limits.block)
        if not self._engine.grow_row(sequence.row, capacity):
            return False
        self._hold(target, capacity - sequence.capacity)
        sequence.capacity = capacity
        return True

    def _hold(self, target: Target, slots: int) -> None:
        target.tokens_held += slots
        self.tokens_held += slots

    def _fork_slots(self, length: int, own: int) -> int:
        page = self.limits.page
        return _round_up(length % page + own, page)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
