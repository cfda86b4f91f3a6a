"""The rows and slots that draft work holds in the server's own KV pool."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from sglang.srt.managers.schedule_batch import ReqKvInfo
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.utils import is_pin_memory_available

from spectre.plugin.native_needs import NativeNeeds


def _label(row: int) -> str:
    return f"spectre:{row}"


class DraftRows:
    """Draft KV never enters the prefix cache, so the server's own users cannot get a hit on it."""

    def __init__(self, scheduler: Any, needs: NativeNeeds, max_rows: int) -> None:
        self._scheduler = scheduler
        self._needs = needs
        self._max_rows = max_rows
        self._pool = scheduler.req_to_token_pool
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._device = self._pool.req_to_token.device
        self._pinned = is_pin_memory_available(scheduler.device)
        self.records: dict[str, ReqKvInfo] = {}  # in the form that SGLang's leak checks read
        self._fork_slots: dict[int, torch.Tensor] = {}
        self._allocations = 0

    def spare_rows(self) -> int:
        return max(0, min(self._max_rows - len(self.records), self._needs.spare_rows()))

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
        slots = self._allocate(len(forks) * own) if 0 < len(forks) <= self.spare_rows() else None
        if slots is None:
            return None
        rows, table = self._pool.alloc_rows(len(forks)), self._pool.req_to_token
        parents, lengths = zip(*forks, strict=True)
        children, sources, starts = self._to_device(np.array([rows, parents, lengths]))
        table[children, : max(lengths)] = table[sources, : max(lengths)]
        columns = starts[:, None] + torch.arange(own, device=self._device)
        table[children[:, None], columns] = slots.view(-1, own).to(table.dtype)
        for row, length in zip(rows, lengths, strict=True):
            self.records[_label(row)] = ReqKvInfo(
                req_pool_idx=row, cache_protected_len=length, kv_allocated_len=length + own
            )
        self._fork_slots[rows[0]] = slots
        return rows

    def free_rows(self, rows: list[int]) -> None:
        records = [self.records.pop(label) for label in map(_label, rows) if label in self.records]
        if not records:
            return
        if rows[0] in self._fork_slots:
            self._allocator.free(self._fork_slots.pop(rows[0]))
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
        self._allocations += 1
        evict_from_tree_cache(self._scheduler.tree_cache, count)
        return self._allocator.alloc(count)

    def _to_device(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self._pinned else tensor).to(self._device, non_blocking=True)
