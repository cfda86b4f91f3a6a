"""Whole blocks of KV that one target's sequences share, and that stay for its later ones."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from spectre.draft.engine import Pool

# (the block before, or the scope of a first block; its tokens). Bytes, whose hash a peer cannot steer.
Key = tuple["Block | bytes", bytes]
Index = dict[Key, "Block"]


@dataclass(eq=False, slots=True)
class Block:
    """It is listed before it has KV, so that prompts that arrive together are prefilled once."""

    index: Index
    key: Key
    handle: int  # the pool's
    computed: int  # of its tokens
    users: int = 1


class Prefixes:
    """Whoever uses a block uses those before it, and lets go from the end. So none outlives its parent."""

    def __init__(self, pool: Pool, size: int) -> None:
        self._pool = pool
        self._size = size
        self._idle: OrderedDict[Block, None] = OrderedDict()  # the longest unused first

    @property
    def idle_tokens(self) -> int:
        return len(self._idle) * self._size

    def find(self, index: Index, parent: Block | bytes, tokens: list[int], span: range) -> list[Block]:
        """The listed blocks that follow `parent` with these tokens, as far as they lie within `span`."""
        found = []
        for content in self._contents(tokens, span):
            if (block := index.get((parent, content))) is None:
                break
            found.append(parent := block)
        return found

    def add(
        self, index: Index, parent: Block | bytes, tokens: list[int], span: range, handles: list[int]
    ) -> list[Block]:
        """Lists new blocks where `find` found none. Each has one user, and no KV yet."""
        added = []
        for content, handle in zip(self._contents(tokens, span), handles, strict=True):
            block = index[parent, content] = Block(index, (parent, content), handle, 0)
            added.append(parent := block)
        return added

    def use(self, blocks: list[Block]) -> int:
        """Returns the slots that were idle."""
        idle = self.idle_tokens
        for block in blocks:
            if not block.users:
                del self._idle[block]
            block.users += 1
        return idle - self.idle_tokens

    def let_go(self, blocks: list[Block]) -> int:
        """Returns the slots that nobody uses any more. Only blocks with all their KV are kept."""
        unused = []
        for block in reversed(blocks):
            block.users -= 1
            if not block.users:
                unused.append(block)
        self._idle.update((block, None) for block in unused if block.computed == self._size)
        self._free([block for block in unused if block.computed < self._size])
        return len(unused) * self._size

    def drop_idle(self, slots: int) -> None:
        """Frees at least that many, or all."""
        count = min(-(-slots // self._size), len(self._idle))
        self._free([self._idle.popitem(last=False)[0] for _ in range(count)])

    def flush(self, index: Index) -> None:
        """Frees its idle blocks."""
        idle = [block for block in index.values() if block in self._idle]
        for block in idle:
            del self._idle[block]
        self._free(idle)

    def forget(self, index: Index) -> None:
        """No sequence has its blocks any more."""
        for block in index.values():
            self._idle.pop(block, None)  # After an error, the counts may be wrong.
        self._free(list(index.values()))

    def _free(self, blocks: list[Block]) -> None:
        if blocks:
            for block in blocks:
                del block.index[block.key]
            self._pool.free_blocks([block.handle for block in blocks])

    def _contents(self, tokens: list[int], span: range) -> Iterator[bytes]:
        for start in range(span.start, span.stop - self._size + 1, self._size):
            yield array("i", tokens[start : start + self._size]).tobytes()
