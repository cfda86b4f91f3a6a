"""The recurrent states that draft work holds in the server's own pool of them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from spectre.draft.states import BLANK, StateCopies
from spectre.draft.tuning import STATE_COPIES
from spectre.host import EvictParams
from spectre.plugin.draft.local_needs import LocalNeeds
from spectre.plugin.draft.rows import DraftRows

_MOST_STATES_A_REQUEST = 5  # What SGLang sizes the pool by, with the prefix cache and overlap scheduling


class RecurrentNeeds(LocalNeeds):
    """SGLang admits a request without asking whether states are free, and stops if none is."""

    def update(self, running_batch: Any, last_batch: Any) -> bool:
        is_present = super().update(running_batch, last_batch)
        return is_present or bool(self._scheduler.grammar_manager.grammar_queue)

    def spare_rows(self) -> int:
        scheduler = self._scheduler
        pool, cache, most = scheduler.req_to_token_pool, scheduler.tree_cache, scheduler.max_running_requests
        each = min(_MOST_STATES_A_REQUEST, pool.mamba_allocator.size // most)
        running = len(self._running) + (scheduler.chunked_req is not None)
        arriving = min(most, len(scheduler.waiting_queue) + len(scheduler.grammar_manager.grammar_queue))
        needed = each * arriving + max(0, each - 1 - pool.mamba_initial_tracking_slots) * running
        free = pool.mamba_allocator.available_size()
        free += cache.mamba_evictable_size() if cache.supports_mamba() else 0
        return min(super().spare_rows(), (free - needed) // STATE_COPIES)


class RecurrentRows(DraftRows):
    """Each row has a few states. Before a forward its latest is copied, and the row points at the copy."""

    is_recurrent = True

    def __init__(self, scheduler: Any, needs: LocalNeeds) -> None:
        super().__init__(scheduler, needs)
        self._states = self._pool.mamba_allocator
        table = self._pool.req_to_token
        self._slots = table.new_zeros((len(table), STATE_COPIES), dtype=torch.int64)
        self._copies: dict[int, StateCopies] = {}

    def most_rows(self, share: float) -> int:
        return min(super().most_rows(share), int(self._states.size * share) // STATE_COPIES)

    def open_row(self) -> int | None:
        if (row := super().open_row()) is None:
            return None
        if (lacking := STATE_COPIES - self._states.available_size()) > 0:
            self._scheduler.tree_cache.evict(EvictParams(num_tokens=0, mamba_num=lacking))
        if (slots := self._states.alloc(STATE_COPIES)) is None:
            self.free_rows([row])
            return None
        self._slots[row] = self.record_of(row).mamba_pool_idx = slots
        self._copies[row] = StateCopies(STATE_COPIES)
        return row

    def roll_back_row(self, row: int, length: int, settled: int) -> int:
        return self._copies[row].roll_back(length, settled)

    def free_rows(self, rows: list[int]) -> None:
        if held := [self.record_of(row).mamba_pool_idx for row in rows if self._copies.pop(row, None)]:
            self._states.free(torch.cat(held))
        super().free_rows(rows)

    def forget_rows(self) -> None:
        super().forget_rows()
        self._copies.clear()

    def prepare(self, batch: Any) -> None:
        super().prepare(batch)
        rows, ends = batch.req_pool_indices_cpu.tolist(), batch.seq_lens_cpu.tolist()
        starts = batch.prefix_lens or [end - 1 for end in ends]
        moves = [
            (row, *self._copies[row].advance(*span)) for row, *span in zip(rows, starts, ends, strict=True)
        ]
        moves.sort(key=lambda move: move[1] != BLANK)
        blank = sum(source == BLANK for _, source, _ in moves)
        in_table, sources, places = self._uploads.to_device(np.ascontiguousarray(np.array(moves).T))
        into = self._slots[in_table, places]
        if blank:
            self._pool.mamba_pool.clear_slots(into[:blank])
        if blank < len(moves):
            self._pool.mamba_pool.copy_from(self._slots[in_table[blank:], sources[blank:]], into[blank:])
        self._pool.req_index_to_mamba_index_mapping[in_table] = into.int()
        if self._pool.enable_mamba_extra_buffer:
            # Left out, a graph would keep those of the users' last batch, and put our states in their cache.
            batch.mamba_track_indices = batch.mamba_track_seqlens = torch.zeros_like(into)
            batch.mamba_track_mask = torch.zeros_like(into, dtype=torch.bool)
