"""The rows and slots that draft work holds in the server's own KV pool."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from spectre.host import ReqKvInfo, evict_from_tree_cache
from spectre.plugin.draft.native_needs import NativeNeeds
from spectre.plugin.uploads import Uploads


def _label(row: int) -> str:
    return f"spectre:{row}"


class DraftRows:
    """Draft KV never enters the prefix cache, so the server's own users cannot get a hit on it."""

    def __init__(self, scheduler: Any, needs: NativeNeeds) -> None:
        self._scheduler = scheduler
        self._needs = needs
        self._pool = scheduler.req_to_token_pool
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._page = scheduler.page_size
        self._kv = self._allocator.get_kvcache()
        self._uploads = Uploads(self._pool.req_to_token.device)
        self.records: dict[str, ReqKvInfo] = {}  # in the form that SGLang's leak checks read
        self._fork_slots: dict[int, torch.Tensor] = {}
        self.evicted_cache_tokens = 0  # of the users' prefix cache, to make room for drafts
        self.can_fork = self._page == 1 or self._prepare_page_copies()

    def spare_rows(self) -> int:
        return max(0, self._needs.spare_rows())

    def open_row(self) -> int | None:
        if not self.spare_rows():
            return None
        (row,) = self._pool.alloc_rows(1)
        self.records[_label(row)] = ReqKvInfo(req_pool_idx=row)
        return row

    def grow_row(self, row: int, length: int) -> bool:
        record = self.records[_label(row)]
        slots = self._allocate(length - record.kv_allocated_len)
        if slots is None:
            return False
        self._pool.req_to_token[row, record.kv_allocated_len : length] = slots
        record.kv_allocated_len = length
        return True

    def fork_rows(self, forks: list[tuple[int, int]], own: int) -> list[int] | None:
        """A fork shares its parent's whole pages, and gets a copy of the page that it begins in."""
        if not (self.can_fork and 0 < len(forks) <= self.spare_rows()):
            return None
        parents, lengths = np.array(forks).T
        copied = lengths % self._page
        shared, sizes = lengths - copied, -(-(copied + own) // self._page) * self._page
        slots = self._allocate(int(sizes.sum()))
        if slots is None:
            return None
        rows, table, upload = (
            self._pool.alloc_rows(len(forks)),
            self._pool.req_to_token,
            self._uploads.to_device,
        )
        children, sources = upload(np.array([rows, parents]))
        table[children, : shared.max()] = table[sources, : shared.max()]
        fork, offset = np.nonzero(np.arange(sizes.max()) < sizes[:, None])
        cells = np.array([np.array(rows)[fork], parents[fork], shared[fork] + offset, np.arange(len(fork))])
        children, _, columns, _ = upload(cells)
        table[children, columns] = slots.to(table.dtype)
        if copied.any():
            _, sources, columns, places = upload(np.ascontiguousarray(cells[:, offset < copied[fork]]))
            self._kv.move_kv_cache(slots[places], table[sources, columns].long())
        for row, start, size in zip(rows, shared.tolist(), sizes.tolist(), strict=True):
            self.records[_label(row)] = ReqKvInfo(
                req_pool_idx=row, cache_protected_len=start, kv_allocated_len=start + size
            )
        self._fork_slots[rows[0]] = slots
        return rows

    def free_rows(self, rows: list[int]) -> None:
        records = [self.records.pop(label) for label in map(_label, rows) if label in self.records]
        if not records:
            return
        if rows[0] in self._fork_slots:
            self._allocator.free_segment(self._fork_slots.pop(rows[0]), start_pos=0)
        else:
            for record in records:
                if record.kv_allocated_len:
                    self._scheduler.tree_cache.free_kv_row(record, [(0, record.kv_allocated_len)])
        self._pool.free_rows(rows)
        # Otherwise admission stays shut until one of the server's own requests leaves.
        self._scheduler.running_batch.batch_is_full = False

    def forget_rows(self) -> None:
        """After a flush has reset the pools, freeing would hand the same slots back twice."""
        self.records.clear()
        self._fork_slots.clear()

    def _allocate(self, count: int) -> torch.Tensor | None:
        if count > self._needs.spare_tokens():
            return None
        free = self._allocator.available_size()
        evict_from_tree_cache(self._scheduler.tree_cache, count)
        self.evicted_cache_tokens += self._allocator.available_size() - free
        return self._allocator.alloc(count)

    def _prepare_page_copies(self) -> bool:
        """SGLang readies its copying kernel only for a speculative server, and not every pool has one."""
        padding = self._uploads.to_device(np.zeros(1, dtype=np.int64))
        try:
            if getattr(self._kv, "_kv_copy_config", True) is None and not self._kv.use_hnd:
                self._kv._init_kv_copy_and_warmup()
            self._kv.move_kv_cache(padding, padding)
        except (AssertionError, AttributeError, NotImplementedError):
            return False
        return True
