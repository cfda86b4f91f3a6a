"""The drafter's KV: each target's sequences and branches, and the blocks that they share."""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import accumulate

from spectre.draft.engine import Limits, Pool
from spectre.draft.prefixes import Block, Index, Prefixes
from spectre.settings import MAX_WIDTH

_KEPT_CHANCES = 2 * MAX_WIDTH  # for the drafts under test, and a look-ahead past them


@dataclass(eq=False, slots=True)
class Sequence:
    """`tokens[:committed]` came from the target and the rest are drafts. `tokens[:computed]` have KV.

    `tokens[:shared]` lie in `blocks`. They end before the last committed token, which a step may run again.
    """

    number: int
    row: int
    tokens: list[int]
    committed: int
    scope: bytes | None  # Without one it shares nothing.
    whole: int = 0  # the room that its target asked for, when only a first piece may have come
    computed: int = 0
    capacity: int = 0
    shared: int = 0
    blocks: list[Block] = field(default_factory=list)
    chances: bytes = b""  # of its last tokens, as far as they were drafted here

    def chances_of(self, start: int, stop: int) -> bytes:
        """For `tokens[start:stop]`, with 0 where there is none."""
        count = len(self.tokens) - start
        return self.chances[-count:].rjust(count, b"\0")[: stop - start] if stop > start else b""


@dataclass(eq=False)
class Holding:
    """What one target has in the cache."""

    # A plain dict would find its newest only by walking over all that were deleted after it.
    sequences: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    slots: int = 0  # in use, with each block counted once
    blocks: Index = field(default_factory=dict)  # idle ones too


class DraftCache:
    """The only writer of sequences and holdings. It frees only idle blocks unasked."""

    def __init__(self, pool: Pool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.branches: dict[Holding, tuple[list[int], int]] = {}  # (rows, slots), the oldest first
        self.sequences = 0
        self.tokens_held = 0  # in use
        self.reused_tokens = 0
        self._prefixes = Prefixes(pool, limits.block)

    @property
    def idle_tokens(self) -> int:
        return self._prefixes.idle_tokens

    @property
    def occupancy(self) -> float:
        return min(1.0, max(self.sequences / self.limits.sequences, self.tokens_held / self.limits.tokens))

    def open(
        self, held: Holding, number: int, prompt: list[int], scope: bytes | None, whole: int
    ) -> Sequence | None:
        """None if there is no row."""
        if (row := self.pool.open_row()) is None:
            return None
        sequence = held.sequences[number] = Sequence(number, row, prompt.copy(), len(prompt), scope, whole)
        self.sequences += 1
        return sequence

    def reuse(self, held: Holding, sequence: Sequence) -> None:
        """Takes the listed blocks that it needs, with KV or still without."""
        self._share(held, sequence, sequence.committed - 1)

    def publish(self, held: Holding, sequence: Sequence) -> None:
        """Lists the rest of its blocks. It must then be prefilled, since no draft step may write to them."""
        self._publish(held, sequence, sequence.committed - 1)

    def catch_up(self, sequence: Sequence) -> Block | None:
        """Counts the KV that others have computed in its blocks. Returns the first that still lacks KV."""
        size = self.limits.block
        while sequence.computed < sequence.shared:
            index, done = divmod(sequence.computed, size)
            block = sequence.blocks[index]
            sequence.computed += block.computed - done
            self.reused_tokens += block.computed - done
            if block.computed < size:
                return block
        return None

    def uncomputed(self, sequence: Sequence) -> int:
        """The tokens that its prefill has left."""
        return sequence.committed - sequence.computed

    def shortfall(self, sequence: Sequence, length: int) -> int:
        return _round_up(length, self.limits.block) - sequence.capacity

    def grow(self, held: Holding, sequence: Sequence, length: int) -> bool:
        extra = self.shortfall(sequence, length)
        self.make_room(extra)
        if grown := self.pool.grow_row(sequence.row, sequence.capacity + extra):
            sequence.capacity += extra
            self._count(held, extra)
        return grown

    def make_room(self, slots: int) -> None:
        """Idle blocks give way, so that this many more fit in the share at no cost to the server's users."""
        if idle := self.idle_tokens:
            spare = min(self.limits.tokens - self.tokens_held - idle, self.pool.spare_slots())
            self.drop_idle(slots - spare)

    def drop_idle(self, slots: int) -> None:
        self._prefixes.drop_idle(slots)

    def follow(self, sequence: Sequence, start: int, delta: list[int], tested: list[int]) -> None:
        """Makes these the tokens from `start`, with `delta` committed. What agrees with them keeps its KV."""
        tokens, path = sequence.tokens, delta + tested
        sequence.committed = start + len(delta)
        if tokens[start : start + len(path)] != path:
            same, known = start, len(tokens)
            for token in path:
                if same == known or tokens[same] != token:
                    break
                same += 1
            tokens[start:], sequence.chances = path, b""
            if sequence.computed > same:
                sequence.computed = same

    def rewind(self, sequence: Sequence, length: int) -> None:
        if (extra := len(sequence.tokens) - length) > 0:
            del sequence.tokens[length:]
            sequence.chances = sequence.chances[:-extra]
        if sequence.computed > length:
            sequence.computed = length

    def extend(self, sequences: list[Sequence], lanes: list[list[int]], chances: bytes) -> None:
        """Appends what steps have drafted, a lane to each. Every token but the last has KV."""
        end = 0
        for sequence, lane in zip(sequences, lanes, strict=False):
            start, end = end, end + len(lane)
            sequence.tokens += lane
            sequence.chances = sequence.chances[-_KEPT_CHANCES:] + chances[start:end]
            sequence.computed = len(sequence.tokens) - 1

    def advance(self, sequence: Sequence, end: int) -> tuple[int, int, list[int]]:
        """Counts `tokens[:end]` as computed, and returns the new ones as a chunk."""
        start, sequence.computed = sequence.computed, end
        self._mark_computed(sequence, start)
        return sequence.row, start, sequence.tokens[start:end]

    def affordable_forks(self, lengths: list[int], own: int) -> int:
        """How many forks at these lengths, from the first, fit in the spare rows and in the share."""
        lengths, spare = lengths[: self.pool.spare_rows()], self.limits.tokens - self.tokens_held
        return bisect_right(list(accumulate(self._fork_slots(lengths, own))), spare)

    def fork(self, held: Holding, forks: list[tuple[Sequence, int]], own: int) -> list[int]:
        """Returns a row for each (parent, length), with room for `own` more tokens, or none at all."""
        if not forks:
            return []
        slots = sum(self._fork_slots([length for _, length in forks], own))
        self.make_room(slots)
        if rows := self.pool.fork_rows([(parent.row, at) for parent, at in forks], own):
            self.branches[held] = rows, slots
            self._count(held, slots)
        return rows or []

    def release_branches(self, held: Holding) -> None:
        if held in self.branches:
            rows, slots = self.branches.pop(held)
            self._count(held, -slots)
            self.pool.free_rows(rows)

    def keep(self, held: Holding, sequence: Sequence) -> None:
        """Just before its release: lists its committed KV, with which a chat's next turn begins."""
        self._publish(held, sequence, min(sequence.computed, sequence.committed))

    def release(self, held: Holding, numbers: list[int]) -> None:
        """Their branches must have gone first."""
        if sequences := [held.sequences.pop(number) for number in numbers]:
            self.sequences -= len(sequences)
            self._count(held, -sum(sequence.capacity - sequence.shared for sequence in sequences))
            self.pool.free_rows([sequence.row for sequence in sequences])
            self._count(held, -sum(self._prefixes.let_go(s.blocks) for s in sequences if s.blocks))

    def flush(self, held: Holding) -> None:
        """Frees its idle blocks."""
        self._prefixes.flush(held.blocks)

    def forget(self, held: Holding) -> None:
        """Frees all its blocks. Its sequences must have gone first."""
        self._prefixes.forget(held.blocks)

    def _share(self, held: Holding, sequence: Sequence, end: int) -> None:
        start, computed = sequence.shared, sequence.computed
        if sequence.scope is None:
            return
        parent = sequence.blocks[-1] if start else sequence.scope
        if not (found := self._prefixes.find(held.blocks, parent, sequence.tokens, range(start, end))):
            return
        self.pool.share_blocks(sequence.row, [block.handle for block in found])
        sequence.blocks += found
        sequence.shared += len(found) * self.limits.block
        replaced = min(sequence.shared, sequence.capacity) - start
        self._count(held, self._prefixes.use(found) - replaced)
        sequence.capacity = max(sequence.capacity, sequence.shared)
        # What it computed itself still counts, as far as these blocks have it too.
        for index, block in enumerate(found):
            if block.computed < self.limits.block:
                sequence.computed = min(computed, start + index * self.limits.block + block.computed)
                break
        self.catch_up(sequence)

    def _publish(self, held: Holding, sequence: Sequence, end: int) -> None:
        self._share(held, sequence, end)
        start = sequence.shared
        if sequence.scope is None or (count := (end - start) // self.limits.block) <= 0:
            return
        parent = sequence.blocks[-1] if start else sequence.scope
        handles = self.pool.make_blocks(sequence.row, count)
        sequence.blocks += self._prefixes.add(
            held.blocks, parent, sequence.tokens, range(start, end), handles
        )
        sequence.shared += count * self.limits.block
        self._mark_computed(sequence, start)

    def _mark_computed(self, sequence: Sequence, start: int) -> None:
        size = self.limits.block
        for first in range(start - start % size, min(sequence.computed, sequence.shared), size):
            sequence.blocks[first // size].computed = min(sequence.computed - first, size)

    def _count(self, held: Holding, slots: int) -> None:
        held.slots += slots
        self.tokens_held += slots

    def _fork_slots(self, lengths: list[int], own: int) -> list[int]:
        if (page := self.limits.page) == 1:
            return [own] * len(lengths)
        return [_round_up(length % page + own, page) for length in lengths]


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
