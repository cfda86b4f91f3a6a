"""The sequences that a drafter holds, per target, within its share of the server's KV."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from spectre.draft.engine import Engine

if TYPE_CHECKING:
    from spectre.draft.job import Job

# Taken ahead of need while the share is half empty, since each allocation costs host time.
_GENEROUS_TOKENS = 96


@dataclass(frozen=True)
class Limits:
    sequences: int
    tokens: int
    length: int  # of one sequence
    step_rows: int
    chunk: int = 4096  # tokens in one prefill
    block: int = 32  # slots are taken this many at a time
    can_fork: bool = True


class Sequence:
    """`tokens[:committed]` came from the target and the rest are drafts. `tokens[:fed]` have KV."""

    __slots__ = ("capacity", "committed", "fed", "number", "prefilling", "row", "tokens")

    def __init__(self, number: int, row: int) -> None:
        self.number = number
        self.row = row
        self.tokens: list[int] = []
        self.committed = 0
        self.fed = 0
        self.capacity = 0
        self.prefilling = False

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
    prefilling: dict[int, Sequence] = field(default_factory=dict)
    job: Job | None = None
    tokens_held: int = 0
    steps: int = 0
    rows: int = 0

    def record_step(self, rows: int) -> None:
        self.steps += 1
        self.rows += rows


class Store:
    """Owns every sequence's row. When the share is full, the target that holds most of it gives way."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self.limits = limits
        self.targets: dict[int, Target] = {}
        self.evictions = 0

    @property
    def sequences(self) -> int:
        return sum(len(target.sequences) for target in self.targets.values())

    @property
    def tokens_held(self) -> int:
        return sum(target.tokens_held for target in self.targets.values())

    @property
    def occupancy(self) -> float:
        return min(1.0, max(self.sequences / self.limits.sequences, self.tokens_held / self.limits.tokens))

    def open(self, target: Target, number: int) -> Sequence | None:
        if self.sequences >= self.limits.sequences:
            richest = max(self.targets.values(), key=lambda other: len(other.sequences))
            if len(richest.sequences) <= len(target.sequences) + 1:
                return None
            self._evict(richest)
        row = self._engine.open_row()
        if row is None:
            return None
        target.sequences[number] = Sequence(number, row)
        return target.sequences[number]

    def reserve(self, target: Target, sequence: Sequence, length: int) -> bool:
        if length > self.limits.length:
            return False
        limits = self.limits
        if 2 * (self.tokens_held + length + _GENEROUS_TOKENS) < limits.tokens and self._grow(
            target, sequence, min(length + _GENEROUS_TOKENS, limits.length)
        ):
            return True
        extra = self._in_blocks(length) - sequence.capacity
        while self.tokens_held + extra > limits.tokens:
            richest = max(self.targets.values(), key=lambda other: other.tokens_held)
            if richest.tokens_held <= target.tokens_held + extra:
                return False
            self._evict(richest)
        return self._grow(target, sequence, length)

    def _grow(self, target: Target, sequence: Sequence, length: int) -> bool:
        capacity = self._in_blocks(length)
        if not self._engine.grow_row(sequence.row, capacity):
            return False
        target.tokens_held += capacity - sequence.capacity
        sequence.capacity = capacity
        return True

    def _in_blocks(self, length: int) -> int:
        return -(-length // self.limits.block) * self.limits.block

    def close(self, target: Target, number: int) -> None:
        sequence = target.sequences.pop(number, None)
        if sequence is None:
            return
        if target.job is not None:
            target.job.drop(sequence)
        target.prefilling.pop(number, None)
        target.tokens_held -= sequence.capacity
        self._engine.free_rows([sequence.row])

    def close_all(self, target: Target) -> None:
        for number in list(target.sequences):
            self.close(target, number)

    def give_way(self) -> bool:
        """Frees something for the server's own requests. Returns false once nothing is held."""
        for target in self.targets.values():
            if target.job is not None and target.job.drop_branches():
                return True
        if not self.sequences:
            return False
        self._evict(max(self.targets.values(), key=lambda t: (t.tokens_held, len(t.sequences))))
        return True

    def _evict(self, target: Target) -> None:
        # The newest goes, so that those already running are not traded for each other in turn.
        self.evictions += 1
        self.close(target, next(reversed(target.sequences)))
