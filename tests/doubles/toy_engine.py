"""Toy models for the simulator's in-memory network, which check every token and every KV slot."""

import contextlib
import functools
import itertools
import random

import numpy as np

from spectre.draft.engine import Step, own_slots
from spectre.sim.drafter import SimulatedEngine

VOCAB = 97
_FOLLOWING = [[(token + offset) % VOCAB for offset in range(1, 10)] for token in range(VOCAB)]


def target_model(context):
    return (sum(context[-3:]) * 31 + context[-1] * 7 + 11) % VOCAB


@functools.lru_cache(2**16)
def _luck_of(context):
    return random.Random(hash(context)).random()


def reference(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(target_model(tokens))
    return tokens[len(prompt) :]


class ToyEngine(SimulatedEngine):
    """Keeps each slot's token as its KV, so a slot that is stale, shared wrongly or freed shows at once."""

    def __init__(self, node, quality, step_seconds, limits, rows, slots):
        super().__init__(node)
        self.quality, self.step_seconds = quality, step_seconds
        self.step_rows, self.page, self.block = limits.step_rows, limits.page, limits.block
        self.max_rows, self.max_slots = rows, slots
        self.rows, self.owned, self.kv = {}, {}, {}
        self.blocks, self.shared = {}, {}  # the slots of each block, and the blocks of each row
        self.filled = set()
        self.numbers = itertools.count(1)
        self.step_sizes = []
        self.chunks, self.freed = [], []  # an item for each call
        self.fork_rows, self.cells, self.branch_slots = [], [], []
        self.context_seconds = self.open_seconds = 0.0
        self.prefill_seconds = lambda tokens: self.step_seconds

    @property
    def pool(self):
        return self

    def batch(self):
        return contextlib.nullcontext()

    def spare_rows(self):
        return self.max_rows - len(self.rows)

    def spare_slots(self):
        return self.max_slots - len(self.kv)

    def open_row(self):
        if not self.spare_rows():
            return None
        self.node.now += self.open_seconds
        row = next(self.numbers)
        self.rows[row], self.owned[row], self.shared[row] = [], set(), []
        return row

    def grow_row(self, row, length):
        slots = [next(self.numbers) for _ in range(length - len(self.rows[row]))]
        if len(self.kv) + len(slots) > self.max_slots:
            return False
        self.kv.update(dict.fromkeys(slots))
        self.rows[row] += slots
        self.owned[row].update(slots)
        return True

    def grow_branches(self, rows, cells):
        slots = [next(self.numbers) for _ in range(cells + rows * own_slots(self.page))]
        if rows > self.spare_rows() or len(slots) > self.spare_slots():
            return None
        assert len(slots) % self.page == 0
        self.kv.update(dict.fromkeys(slots))
        self.cells += slots[:cells]
        self.branch_slots += slots
        self.fork_rows += (opened := [self.open_row() for _ in range(rows)])
        return opened

    def free_branches(self):
        self.free_rows(self.fork_rows)
        for slot in self.branch_slots:
            del self.kv[slot]
        self.fork_rows, self.cells, self.branch_slots = [], [], []

    def copy_cells(self, moves):
        for row, position, cell in moves:
            ToyEngine._write(self, row, position, self.kv[self.cells[cell]])

    def free_rows(self, rows):
        self.freed.append(len(rows))
        for row in rows:
            del self.rows[row], self.shared[row]
            for slot in self.owned.pop(row):
                del self.kv[slot]

    def make_blocks(self, row, count):
        blocks = [next(self.numbers) for _ in range(count)]
        for block in blocks:
            start = len(self.shared[row]) * self.block
            self.blocks[block] = slots = self.rows[row][start : start + self.block]
            assert len(slots) == self.block and self.owned[row].issuperset(slots)
            self.owned[row].difference_update(slots)
            self.shared[row].append(block)
        return blocks

    def share_blocks(self, row, blocks):
        for block in blocks:
            start = len(self.shared[row]) * self.block
            for slot in self.rows[row][start : start + self.block]:
                self.owned[row].remove(slot)
                del self.kv[slot]
            self.rows[row][start : start + self.block] = self.blocks[block]
            self.shared[row].append(block)

    def free_blocks(self, blocks):
        assert set(blocks).isdisjoint(itertools.chain(*self.shared.values())), "freed a block in use"
        for block in blocks:
            for slot in self.blocks.pop(block):
                del self.kv[slot]

    def context(self, row, length):
        return [self.kv[slot] for slot in self.rows[row][:length]]

    def prefill(self, chunks):
        self.chunks.append([len(tokens) for _, _, tokens in chunks])
        for row, start, _ in chunks:
            assert not self.shared[row] or None not in self.context(row, start), "read KV before it was there"
        for row, start, tokens in chunks:
            for position, token in enumerate(tokens, start):
                self._write(row, position, token, fills=position < len(self.shared[row]) * self.block)
        seconds = self.prefill_seconds(sum(self.chunks[-1]))
        self.node.now += seconds
        return seconds

    def _forward(self, feeds, top):
        rows, positions, tokens, forks = feeds
        assert 0 < len(rows) <= self.step_rows
        self.step_sizes.append(len(rows))
        assert len({row for row, *_ in forks}) == len(forks), "two nodes share a row"
        for row, owner, position, cells in forks:
            assert row in self.fork_rows
            self.rows[row] = self.rows[owner][: position + 1 - len(cells)] + [self.cells[c] for c in cells]
            self.owned[row] = {self.cells[cells[-1]]}
            # With pages, it is copied before the forward.
            assert None not in map(self.kv.get, self.rows[row][-4:-1]), "forked from what has no KV yet"
        for feed in zip(rows, positions, tokens, strict=True):
            self._write(*feed)
        ranked = [self._rank(row, position)[:top] for row, position in zip(rows, positions, strict=True)]
        for row, *_ in forks:
            self.rows[row], self.owned[row] = [], set()
        seconds = self.step_seconds * (1 + 0.01 * len(rows)) + self.context_seconds * max(positions)
        return Step(ranked, np.tile([0.7, 0.2, *[0.01] * 6][:top], (len(rows), 1)), seconds)

    def _write(self, row, position, token, fills=False):
        """Only a prefill may write to a block, and only once."""
        slot = self.rows[row][position]
        assert slot not in self.filled if fills else slot in self.owned[row], "wrote into a shared prefix"
        if fills:
            self.filled.add(slot)
        assert 0 <= token < VOCAB
        self.kv[slot] = token

    def _rank(self, row, position):
        context = tuple(map(self.kv.__getitem__, self.rows[row][max(0, position - 7) : position + 1]))
        assert None not in context, "read a slot that was never written"
        right = target_model(context)
        others = _FOLLOWING[right]
        luck = _luck_of(context)
        if luck < self.quality:
            return [right, *others]
        return [others[0], right, *others[1:]] if self.quality and luck < (1 + self.quality) / 2 else others
