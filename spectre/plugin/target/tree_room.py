"""Which widths of trees a batch can have, and the KV slots that they need beyond SGLang's own reserve."""

from __future__ import annotations

from typing import Any

import torch

from spectre.host import alloc_for_spec_decode, evict_from_tree_cache


class TreeRoom:
    """Every rank has one, and they allocate alike. Only the few requests of a small batch hold more."""

    def __init__(self, chain_width: int, longest_sequence: int) -> None:
        self._chain_width, self._longest_sequence = chain_width, longest_sequence
        self.largest_batches: dict[int, int] = {}  # by width, ascending
        self.why_none = ""
        # For the round that was last prepared: its widths, and a length that no request and its tree exceed
        self.offered: tuple[int, ...] = ()
        self.longest = 0

    @property
    def widest(self) -> int:
        return max(self.largest_batches, default=0)

    def drop(self, reason: str, width: int | None = None) -> None:
        """One width, or all."""
        self.largest_batches = {w: size for w, size in self.largest_batches.items() if width not in (w, None)}
        self.why_none = self.why_none or ("" if self.largest_batches else reason)

    def prepare(self, batch: Any) -> None:
        self.offered = ()
        if widths := tuple(w for w, largest in self.largest_batches.items() if len(batch.reqs) <= largest):
            # Under overlap one tree may be uncounted. A chain must fit behind this one, even if the next
            # round gets no more slots: SGLang's reserve counts on no round gaining more than a chain.
            ahead = 2 * self.widest + self._chain_width
            self.longest = max(req.kv.kv_committed_len for req in batch.reqs) + ahead
            if self.longest <= self._longest_sequence and self._allocate(batch, ahead):
                self.offered = widths

    def _allocate(self, batch: Any, ahead: int) -> bool:
        kvs, allocator = [req.kv for req in batch.reqs], batch.token_to_kv_pool_allocator
        if all(kv.kv_allocated_len - kv.kv_committed_len >= ahead for kv in kvs):
            return True
        # One width more, so that most rounds allocate nothing.
        wanted = (min(kv.kv_committed_len + ahead + self.widest, self._longest_sequence) for kv in kvs)
        starts, page = [kv.kv_allocated_len for kv in kvs], allocator.page_size
        ends = [max(start, -(-end // page) * page) for start, end in zip(starts, wanted, strict=True)]
        # With less to spare, the slots would soon cost a request its place.
        needed = sum(ends) - sum(starts)
        evict_from_tree_cache(batch.tree_cache, with_spare := needed + len(kvs) * (ahead + page))
        if allocator.available_size() < with_spare:
            return False
        starts_cpu, ends_cpu = (torch.tensor(each, dtype=torch.int32) for each in (starts, ends))
        alloc_for_spec_decode(
            batch.tree_cache,
            batch.req_to_token_pool,
            reqs=batch.reqs,
            req_pool_indices=batch.req_pool_indices,
            cur_kv_lens=starts_cpu.to(batch.device, non_blocking=True),
            cur_kv_lens_cpu=starts_cpu,
            nxt_kv_lens=ends_cpu.to(batch.device, non_blocking=True),
            nxt_kv_lens_cpu=ends_cpu,
            num_needed_tokens=needed,
            batch=batch,
        )
        return True


def prepare_room(_result: None, batch: Any) -> None:
    """After SGLang's own allocation for a round, and so on its stream."""
    batch.req_to_token_pool._spectre_tree_room.prepare(batch)
