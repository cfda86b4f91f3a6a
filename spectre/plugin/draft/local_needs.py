"""How much of the KV pool a drafter's own requests are about to need. Draft work gets only the rest."""

from __future__ import annotations

from typing import Any

from spectre.draft.service import Service
from spectre.host import CLIP_MAX_NEW_TOKENS


class LocalNeeds:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._running: list[Any] = []
        self._tokens: int | None = None

    def update(self, running_batch: Any, last_batch: Any) -> bool:
        """Returns whether the server has any request of its own."""
        scheduler = self._scheduler
        self._running, self._tokens = running_batch.reqs, None
        if last_batch and last_batch is not running_batch:
            self._running = self._running + last_batch.reqs
        return bool(self._running or scheduler.waiting_queue or scheduler.chunked_req is not None)

    def spare_rows(self) -> int:
        scheduler = self._scheduler
        # Requests beyond the server's own limit would wait with or without us.
        admissible = max(0, scheduler.max_running_requests - len(self._running))
        return scheduler.req_to_token_pool.available_size() - min(len(scheduler.waiting_queue), admissible)

    def spare_tokens(self) -> int:
        scheduler = self._scheduler
        if self._tokens is None:
            self._tokens = self._count_tokens()
        free = scheduler.token_to_kv_pool_allocator.available_size() + scheduler.tree_cache.evictable_size()
        return free - self._tokens

    def reclaim(self, service: Service, local_present: bool) -> None:
        """Takes back what the next local batch needs. Idle blocks go first, and for its cache's sake too."""
        cache = service.cache
        while True:
            if cache.idle_tokens:
                cache.drop_idle(self._shortfall())
            is_short = local_present and cache.sequences and min(self.spare_rows(), self.spare_tokens()) < 0
            if not (is_short and service.give_way()):
                return

    def _shortfall(self) -> int:
        """The slots to free, so that no request of the server's waits for any or evicts a cached prefix."""
        scheduler = self._scheduler
        arriving = [*scheduler.waiting_queue, *scheduler.grammar_manager.grammar_queue]
        unadmitted = sum(map(self._to_admit, arriving)) - sum(
            map(self._to_admit, scheduler.waiting_queue[:1])
        )
        if scheduler.chunked_req is not None:
            arriving.append(scheduler.chunked_req)
        written = sum(map(_to_prefill, arriving)) + (len(arriving) + len(self._running)) * scheduler.page_size
        free = scheduler.token_to_kv_pool_allocator.available_size()
        return max(written - free, unadmitted - self.spare_tokens())

    def _count_tokens(self) -> int:
        """What SGLang's admission sets aside for the running requests, plus the next one to be admitted."""
        scheduler = self._scheduler
        page, ratio = scheduler.page_size, scheduler.new_token_ratio_tracker.current
        tokens = sum(int(_to_generate(req) * ratio) + 2 * page for req in self._running)
        next_up = scheduler.chunked_req, *scheduler.waiting_queue[:1]
        return tokens + sum(self._to_admit(req) for req in next_up if req is not None)

    def _to_admit(self, req: Any) -> int:
        return _to_prefill(req) + _to_generate(req) + 2 * self._scheduler.page_size + 1


def _to_prefill(req: Any) -> int:
    return len(req.origin_input_ids) + len(req.output_ids) - req.kv.kv_allocated_len


def _to_generate(req: Any) -> int:
    return min(max(req.sampling_params.max_new_tokens - len(req.output_ids), 0), CLIP_MAX_NEW_TOKENS)
