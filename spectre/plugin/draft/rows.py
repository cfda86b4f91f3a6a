"""The rows and slots that draft work holds in the server's own KV pool."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from spectre.draft import tuning
from spectre.draft.engine import Guide, own_slots
from spectre.host import EvictParams, ReqKvInfo
from spectre.link.protocol import Sampling
from spectre.plugin.draft.blocks import BlockSlots
from spectre.plugin.draft.forks import Forks
from spectre.plugin.draft.local_needs import LocalNeeds
from spectre.plugin.draft.sampling import DraftSampling
from spectre.plugin.uploads import Uploads

# SGLang compiles its copying kernel for each size, so copies have only these, all compiled at the start.
_COPY_SIZES = (16, 64, 256)


def _label(row: int) -> str:
    return f"spectre:{row}"


class DraftRows:
    """Draft KV never enters the prefix cache, so the server's own users cannot get a hit on it."""

    is_recurrent = False

    def __init__(self, scheduler: Any, needs: LocalNeeds) -> None:
        self._scheduler = scheduler
        self._needs = needs
        self._pool = scheduler.req_to_token_pool
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._page = scheduler.page_size
        self._kv = self._allocator.get_kvcache()
        self._uploads = Uploads(self._pool.req_to_token.device)
        self.records: dict[str, ReqKvInfo] = {}  # in the form that SGLang's leak checks read
        block = math.lcm(tuning.BLOCK_TOKENS, self._page)
        self.blocks = BlockSlots(self._pool.req_to_token, self._allocator.size, block)
        self.sampling = DraftSampling(self._pool.req_to_token, self._allocator.size + self._page)
        self.forks = Forks(self._pool.req_to_token, self._page, self._copy)
        self._in_batch = False
        self._growing: dict[int, int] = {}  # by row, the slots that it was promised
        self._freed: list[torch.Tensor] = []  # whole pages that the allocator has yet to get back
        self._promised = 0  # the former less the latter, in slots
        self._making: dict[int, list[int]] = {}  # by row, the blocks that its promised slots will become
        self._sharing: dict[int, tuple[int, list[int]]] = {}  # by row, (start, blocks) not yet written to it
        self.evicted_cache_tokens = 0  # of the users' prefix cache, to make room for drafts
        self.can_copy = not self.is_recurrent and self._prepare_copies()

    def record_of(self, row: int) -> ReqKvInfo:
        return self.records[_label(row)]

    def most_rows(self, share: float) -> int:
        """For sequences, when targets may hold that share of the memory."""
        return int(self._pool.size * tuning.ROW_SHARE)

    def prepare(self, batch: Any) -> None:
        """Just before the batch's forward, on its stream."""
        self.sampling.record(batch)

    def spare_rows(self) -> int:
        return max(0, self._needs.spare_rows())

    def spare_slots(self) -> int:
        return min(self._allocator.available_size(), self._needs.spare_tokens()) - self._promised

    def open_row(self) -> int | None:
        if not self.spare_rows():
            return None
        (row,) = self._pool.alloc_rows(1)
        self.records[_label(row)] = ReqKvInfo(req_pool_idx=row)
        return row

    def set_sampling(self, row: int, sampling: Sampling) -> None:
        self.sampling.add(row, sampling)

    def set_guide(self, number: int, guide: Guide | None) -> None:
        self.sampling.set_guide(number, guide)

    def grow_row(self, row: int, length: int) -> bool:
        promised = self._growing.get(row, 0)
        count = length - self.record_of(row).kv_allocated_len - promised
        if self._promised + count > self._needs.spare_tokens():
            return False
        self._growing[row] = promised + count
        self._promised += count
        self._settle()
        return True

    def grow_branches(self, rows: int, cells: int) -> list[int] | None:
        count = cells + rows * own_slots(self._page)
        if rows > self.spare_rows() or (slots := self._allocate(count)) is None:
            return None
        opened = self._pool.alloc_rows(rows) if rows else []
        self.records |= {_label(row): ReqKvInfo(req_pool_idx=row) for row in opened}
        self.forks.add(opened, slots, cells)
        return opened

    def free_branches(self) -> None:
        rows, slots = self.forks.clear()
        self.free_rows(rows)
        self._free(slots)

    def copy_cells(self, moves: list[tuple[int, int, int]]) -> None:
        self.forks.copy_cells(moves)

    def free_rows(self, rows: list[int]) -> None:
        if not self._making.keys().isdisjoint(rows):
            self._settle_now()  # Others may share those blocks already.
        records = [self.records.pop(label) for label in map(_label, rows) if label in self.records]
        if not records:
            return
        freed = [self._own_slots(record, record.kv_allocated_len) for record in records]
        for row in rows:
            self._promised -= self._growing.pop(row, 0)
            self._sharing.pop(row, None)
            self.sampling.by_row.pop(row, None)
        self._pool.free_rows(rows)
        self._free(freed)

    def make_blocks(self, row: int, count: int) -> list[int]:
        if row in self._making:
            self._settle_now()
        blocks, record = self.blocks.name(count), self.record_of(row)
        if record.cache_protected_len + count * self.blocks.size <= record.kv_allocated_len:
            self._make(row, blocks)
        else:
            self._making[row] = blocks
        return blocks

    def share_blocks(self, row: int, blocks: list[int]) -> None:
        if row in self._growing or row in self._sharing:
            self._settle_now()
        record = self.record_of(row)
        end = record.cache_protected_len + len(blocks) * self.blocks.size
        replaced = self._own_slots(record, min(end, record.kv_allocated_len))
        record.cache_protected_len, record.kv_allocated_len = end, max(end, record.kv_allocated_len)
        self._sharing[row] = end - len(blocks) * self.blocks.size, blocks
        self._free([replaced])

    def free_blocks(self, blocks: list[int]) -> None:
        self._free(self.blocks.take(blocks))

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Each free copies SGLang's whole free list, and an eviction may rank its cache: so one of each."""
        self.defer_changes(True)
        try:
            yield
        finally:
            self.defer_changes(False)

    def defer_changes(self, defers: bool) -> None:
        self._in_batch = defers
        self._settle()

    def forget_rows(self) -> None:
        """After a flush has reset the pools, freeing would hand the same slots back twice."""
        self.records.clear()
        self.forks.clear()
        self.sampling.by_row.clear()
        self.blocks.clear()

    def _own_slots(self, record: ReqKvInfo, end: int) -> torch.Tensor:
        return self._pool.req_to_token[record.req_pool_idx, record.cache_protected_len : end]

    def _make(self, row: int, blocks: list[int]) -> None:
        record = self.record_of(row)
        end = record.cache_protected_len + len(blocks) * self.blocks.size
        self.blocks.write(blocks, self._own_slots(record, end))
        record.cache_protected_len = end

    def _free(self, freed: list[torch.Tensor]) -> None:
        if count := sum(map(len, freed)):
            self._freed += freed
            self._promised -= count
        # Otherwise admission stays shut until one of the server's own requests leaves.
        self._scheduler.running_batch.batch_is_full = False
        self._settle()

    def _settle(self) -> None:
        if not self._in_batch:
            self._settle_now()

    def _settle_now(self) -> None:
        freed, growing, making, sharing = self._freed, self._growing, self._making, self._sharing
        self._freed, self._growing, self._making, self._sharing, self._promised = [], {}, {}, {}, 0
        # First, since these are views of rows that may have a new owner.
        if freed:
            self._allocator.free_segment(torch.cat(freed).long(), start_pos=0)
        if growing:
            self._grow(growing)
        for row, blocks in making.items():
            self._make(row, blocks)
        for row, (start, blocks) in sharing.items():
            slots = self.blocks.read(blocks)
            self._pool.req_to_token[row, start : start + len(slots)] = slots

    def _grow(self, growing: dict[int, int]) -> None:
        counts = list(growing.values())
        slots = self._allocate(sum(counts))
        if slots is None:
            raise RuntimeError("the KV pool could not give the slots that it counted as free")
        for row, part in zip(growing, slots.split(counts), strict=True):
            record = self.record_of(row)
            start, record.kv_allocated_len = record.kv_allocated_len, record.kv_allocated_len + len(part)
            self._pool.req_to_token[row, start : record.kv_allocated_len] = part

    def _allocate(self, count: int) -> torch.Tensor | None:
        if count > self._needs.spare_tokens():
            return None
        if count > (free := self._allocator.available_size()):
            # Outside a group, each evicted prefix would copy the free list. Inside one the free count
            # stands still, so `evict_for_alloc`, which watches it, would empty the cache.
            self._allocator.free_group_begin()
            try:
                self._scheduler.tree_cache.evict(EvictParams(num_tokens=count - free))
            finally:
                self._allocator.free_group_end()
            self.evicted_cache_tokens += self._allocator.available_size() - free
        return self._allocator.alloc(count)

    def _copy(self, into: torch.Tensor, source: torch.Tensor) -> None:
        count = len(into)
        spare = next((size - count for size in _COPY_SIZES if size >= count), -count % _COPY_SIZES[-1])
        self._kv.move_kv_cache(pad(into, (0, spare)), pad(source, (0, spare)))  # Nobody reads slot 0.
        self.sampling.copy(into, source)

    def _prepare_copies(self) -> bool:
        """SGLang readies its copying kernel only for a speculative server, and not every pool has one."""
        padding = self._uploads.to_device(np.zeros(_COPY_SIZES[-1], dtype=np.int64))
        try:
            if getattr(self._kv, "_kv_copy_config", True) is None and not self._kv.use_hnd:
                self._kv._init_kv_copy_and_warmup()
            for size in _COPY_SIZES:
                self._kv.move_kv_cache(padding[:size], padding[:size])
        except (AssertionError, AttributeError, NotImplementedError):
            return False
        return True
