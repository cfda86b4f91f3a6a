"""Joins the drafter's policy to SGLang's scheduler loop."""

from __future__ import annotations

import atexit
import logging
import time
from dataclasses import asdict, replace
from typing import Any

from spectre.draft.engine import Limits
from spectre.draft.service import Service
from spectre.host import uses_ssm_state
from spectre.link.endpoints import bind_endpoints, is_same_user_only
from spectre.link.keys import load_drafter_keys
from spectre.link.orders import Order, Refusal
from spectre.link.transport import Router
from spectre.link.vocabulary import Vocabulary
from spectre.plugin import noise
from spectre.plugin.containment import Containment
from spectre.plugin.draft.engine import DraftEngine
from spectre.plugin.draft.local_needs import LocalNeeds
from spectre.plugin.draft.mixer import BatchMixer
from spectre.plugin.draft.recurrent import RecurrentNeeds, RecurrentRows
from spectre.plugin.draft.rows import DraftRows
from spectre.settings import RELEASE, Settings

logger = logging.getLogger(__name__)

_WARNING_SECONDS = 60.0
_NO_BRANCHES = "branches, since this KV pool cannot copy a token's KV"
_RECURRENT = "branches, prefix reuse and mixed batches, since the model is recurrent"


class DraftRole:
    def __init__(self, scheduler: Any, settings: Settings, vocabulary: Vocabulary, token_count: int) -> None:
        self._scheduler = scheduler
        self._settings = settings
        vocab_size = scheduler.model_config.vocab_size
        is_recurrent = uses_ssm_state(scheduler.model_config)
        self._needs = (RecurrentNeeds if is_recurrent else LocalNeeds)(scheduler)
        self._rows = (RecurrentRows if is_recurrent else DraftRows)(scheduler, self._needs)
        limits = _limits(scheduler, settings, self._rows)
        self.engine = DraftEngine(scheduler, self._rows, min(token_count, vocab_size))
        noise.compile_hash(vocab_size, scheduler.device)
        self.mixer = BatchMixer(scheduler, self.engine, limits.step_rows)
        self.switched_off = [_RECURRENT] if is_recurrent else [] if self._rows.can_copy else [_NO_BRANCHES]
        keys = load_drafter_keys(settings.keys) if settings.keys else None
        same_user = is_same_user_only(settings)
        self.link = Router(bind_endpoints(settings.zmq_addr, settings.zmq_port), keys, same_user=same_user)
        atexit.register(self.link.close)
        self.service = Service(
            settings, self.engine, limits, self.link, time.monotonic, vocabulary, vocab_size, self.mixer
        )
        self.contained = Containment(self.service.drop_everything, "targets will send their sequences again")
        self._logged_failures = 0
        self._next_warning = 0.0
        logger.info(
            "SPECTRE %s drafter listens on %s:%d (%s), for up to %d sequences and %d tokens",
            *(RELEASE, settings.zmq_addr, settings.zmq_port),
            "encrypted" if keys else "this user only" if same_user else "unencrypted, open to all",
            *(limits.sequences, limits.tokens),
        )

    @property
    def is_busy(self) -> bool:
        return self.service.scheduler.has_work

    @property
    def holds_prefill(self) -> bool:
        scheduler = self.service.scheduler
        return scheduler.mixed is not None and scheduler.valve.holds_prefill

    @property
    def block_slots(self) -> int:
        """Those that SGLang's leak checks find in no row's record."""
        return self._rows.blocks.held + self._rows.forks.held

    def take_turn(self, running_batch: Any, last_batch: Any) -> None:
        """Runs a burst of draft work, then makes sure that the next local batch has its memory."""
        if self._scheduler.weight_updater.offload_tags:
            # The model's memory is released. Asks go unanswered, which opens the targets' breakers.
            self.service.discard_messages()
            return
        needs = self._needs
        local_present = needs.update(running_batch, last_batch)
        with self.contained:
            self.mixer.update(running_batch, last_batch)
            self.service.run(local_present)
        needs.reclaim(self.service, local_present)

    def housekeep(self) -> None:
        failures, now = self.link.counters()["auth_failures"], time.monotonic()
        if failures > self._logged_failures and now >= self._next_warning:
            # A refused target keeps trying, so this cannot be said for each attempt.
            self._logged_failures, self._next_warning = failures, now + _WARNING_SECONDS
            logger.warning(
                "SPECTRE refused a connection that is not authorised; "
                "give both sides --spectre-keys from one spectre keygen"
            )

    def forget_flushed(self) -> None:
        self._rows.forget_rows()
        self.service.drop_everything()

    def apply(self, order: Order) -> list[str]:
        """Returns what now holds."""
        if self.service.leaving and not order.drain:
            raise Refusal("this drafter is shutting down; start it again instead")
        self.service.drain(bool(order.drain))
        return [
            "the drafter is drained, and serves only its own users" if order.drain else "drafting is resumed"
        ]

    def retune(self, changes: dict[str, Any]) -> None:
        leaves = changes.pop("leaving", False)
        if unknown := changes.keys() - {"draft_priority", "max_draft_priority_steps", "take_turns"}:
            raise ValueError(f"a drafter has no setting {min(unknown)}")
        self._settings = replace(self._settings, **{name: int(value) for name, value in changes.items()})  # type: ignore[arg-type]
        self.service.scheduler.valve.retune(self._settings)
        if leaves and not self.service.leaving:
            self.service.leave()

    def status(self) -> dict[str, Any]:
        service = self.service
        cache, scheduler = service.cache, service.scheduler
        return {
            "role": "draft",
            "leaving": service.leaving,
            "drained": service.is_drained,
            "sequences": cache.sequences,
            "kv_tokens": cache.tokens_held,
            "idle_kv_tokens": cache.idle_tokens,
            "rows": len(self._rows.records),
            "switched_off": self.switched_off,
            "native_load": scheduler.valve.native_load,
            "limits": {"sequences": cache.limits.sequences, "kv_tokens": cache.limits.tokens},
            "targets": [
                {
                    "id": target.peer,
                    "state": "up" if target.greeted else "refused",
                    "reason": target.complaint,
                    "sequences": len(target.held.sequences),
                    "steps": target.steps,
                    "rows": target.rows,
                }
                for target in service.targets.values()
            ],
            "totals": {
                "steps": scheduler.steps,
                "merged_steps": scheduler.merged_steps,
                "eager_steps": self.engine.eager_steps,
                "drafted_tokens": scheduler.drafted_tokens,
                "prefilled_tokens": scheduler.prefilled_tokens,
                "reused_tokens": cache.reused_tokens,
                "busy_seconds": scheduler.busy_seconds,
                "valve_openings": scheduler.valve.openings,
                "longest_burst": scheduler.valve.longest_burst,
                "evicted_sequences": service.admission.evictions,
                "evicted_cache_tokens": self._rows.evicted_cache_tokens,
                "internal_errors": self.contained.errors,
                **asdict(service.faults),
            },
            "link": self.link.counters(),
        }


def _limits(scheduler: Any, settings: Settings, pool: DraftRows) -> Limits:
    rows, block = scheduler.req_to_token_pool.size, pool.blocks.size
    # A step beyond the largest graph would run eagerly. Without graphs, backends size buffers by the pool.
    graph_rows = getattr(scheduler.tp_worker.model_runner.decode_cuda_graph_runner, "max_bs", rows)
    tokens = int(scheduler.max_total_num_tokens * settings.kv_share) // block * block
    chunk = scheduler.chunked_prefill_size or 0
    return Limits(
        sequences=min(settings.max_batch_size, max(1, pool.most_rows(settings.kv_share))),
        tokens=max(tokens, 1),
        length=max(min(scheduler.model_config.context_len // block * block, tokens), 1),
        step_rows=min(rows, graph_rows),
        chunk=chunk if chunk > 0 else scheduler.max_prefill_tokens,
        block=block,
        page=scheduler.page_size,
        is_recurrent=pool.is_recurrent,
        can_branch=pool.can_copy,
    )
