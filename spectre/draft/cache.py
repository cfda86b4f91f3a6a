"""The drafter's KV: each target's sequences and branches, and the blocks that they share."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from spectre.draft.branches import Branches
from spectre.draft.engine import Chunk, Limits, Pool
from spectre.draft.prefixes import Block, Index, Prefixes
from spectre.draft.splits import Splits
from spectre.draft.tree import Node


@dataclass(eq=False, slots=True)
class Sequence:
    """`tokens[:committed]` came from the target and the rest is the trunk. `tokens[:computed]` have KV.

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
    root: Node | None = None  # as of the last ask with a depth
    cells: list[int] = field(default_factory=list)
    splits: Splits | None = None  # Its translator writes these, if its target has another tokenizer.


@dataclass(eq=False)
class Holding:
    """What one target has in the cache."""

    # A plain dict would find its newest only by walking over all that were deleted after it.
    sequences: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    slots: int = 0  # in use, with each block counted once
    blocks: Index = field(default_factory=dict)  # idle ones too


class DraftCache:
    """The only writer of sequences and holdings, but for a job that grows their trees."""

    def __init__(self, pool: Pool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.branches = Branches(pool, limits, self._spare_slots, self.make_room)
        self.sequences = 0
        self._slots = 0  # of all holdings
        self.reused_tokens = 0
        self._prefixes = Prefixes(pool, limits.block)

    @property
    def tokens_held(self) -> int:
        """In use."""
        return self._slots + self.branches.slots

    @property
    def idle_tokens(self) -> int:
        return self._prefixes.idle_tokens

    @property
    def occupancy(self) -> float:
        return min(1.0, max(self.sequences / self.limits.sequences, self._slots / self.limits.tokens))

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
            tokens[start:] = path
            if sequence.root and sequence.root.position >= same:
                sequence.root = None
            if sequence.computed > same:
                sequence.computed = same

    def rewind(self, sequence: Sequence, length: int) -> None:
        del sequence.tokens[length:]
        if sequence.computed > length:
            sequence.computed = length

    def advance(self, sequence: Sequence, end: int) -> Chunk:
        """Counts `tokens[:end]` as computed, and returns the new ones as a chunk."""
        start, sequence.computed = sequence.computed, end
        self._mark_computed(sequence, start)
        return sequence.row, start, sequence.tokens[start:end]

    def replant(self, ends: dict[Sequence, int]) -> dict[Sequence, list[Node]]:
        """Roots each tree at the last committed token, and returns its trunk from there.

        That goes through `tokens[:end]`, and then along the best guesses as far as those have run.
        """
        moves: list[tuple[int, int, int]] = []
        trunks = {sequence: self._replant(sequence, end, moves) for sequence, end in ends.items()}
        if moves:
            self.pool.copy_cells(moves)
        return trunks

    def drop_branches(self, sequences: Iterable[Sequence]) -> None:
        """`sequences` are all that there are."""
        for sequence in sequences:
            if sequence.cells:
                sequence.root, sequence.cells = None, []
        self.branches.release()

    def keep(self, held: Holding, sequence: Sequence) -> None:
        """Just before its release: lists its committed KV, with which a chat's next turn begins."""
        self._publish(held, sequence, min(sequence.computed, sequence.committed))

    def release(self, held: Holding, numbers: list[int]) -> None:
        if sequences := [held.sequences.pop(number) for number in numbers]:
            self.sequences -= len(sequences)
            self._count(held, -sum(sequence.capacity - sequence.shared for sequence in sequences))
            self.pool.free_rows([sequence.row for sequence in sequences])
            self._count(held, -sum(self._prefixes.let_go(s.blocks) for s in sequences if s.blocks))
            for sequence in sequences:
                self.branches.keep(sequence, [])
            if not self.sequences:
                self.branches.release()

    def flush(self, held: Holding) -> None:
        """Frees its idle blocks."""
        self._prefixes.flush(held.blocks)

    def forget(self, held: Holding) -> None:
        """Frees all its blocks. Its sequences must have gone first."""
        self._prefixes.forget(held.blocks)

    def _replant(self, sequence: Sequence, end: int, moves: list[tuple[int, int, int]]) -> list[Node]:
        tokens, first, node = sequence.tokens, sequence.committed - 1, sequence.root

        def join_trunk(node: Node) -> Node:
            if node.cells and node.position == sequence.computed:
                moves.append((sequence.row, node.position, node.cells[-1]))
                sequence.computed += 1
            node.cells = ()
            return node

        while node and node.position < first:
            node = join_trunk(node).children.get(tokens[node.position + 1])
        node = sequence.root = node if node and node.position == first else Node(tokens[first], first)
        trunk = [join_trunk(node)]
        while True:
            at, child = node.position + 1, None
            if at < end:
                child = node.graft(tokens[at])
            elif at <= sequence.computed and node.guesses and (best := node.children.get(node.guesses[0])):
                if best.cells and at < sequence.capacity:
                    tokens[at:], sequence.computed, child = [best.token], at, best
                elif best.cells == () and at < sequence.computed and tokens[at] == best.token:
                    child = best
            if len(node.children) > (child is not None):  # What was the trunk has lost its KV.
                node.children = {t: c for t, c in node.children.items() if c.cells != () or c is child}
            if child is None:
                break
            trunk.append(node := join_trunk(child))
        if sequence.computed != at or not node.guesses:
            self.rewind(sequence, at)
        for node in trunk[max(sequence.computed - first, 0) :]:  # They run again.
            node.guesses, node.children = (), {t: c for t, c in node.children.items() if c.cells == ()}
        return trunk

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

    def _spare_slots(self) -> int:
        """Within the share, and not from the users' prefix cache."""
        return min(self.limits.tokens - self.tokens_held, self.pool.spare_slots() + self.idle_tokens)

    def _count(self, held: Holding, slots: int) -> None:
        held.slots += slots
        self._slots += slots


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
