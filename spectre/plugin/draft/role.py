"""Joins the drafter's policy to SGLang's scheduler loop, on rank 0 of each replica."""

from __future__ import annotations

import atexit
import logging
import time
from dataclasses import asdict, replace
from typing import Any

from spectre.draft.service import Service
from spectre.host import get_parallel
from spectre.link.endpoints import bind_endpoints, display, is_same_user_only, replica_ports
from spectre.link.keys import load_drafter_keys
from spectre.link.orders import Order, Refusal
from spectre.link.transport import Router
from spectre.link.vocabulary import Vocabulary
from spectre.plugin.containment import Containment
from spectre.plugin.draft.worker import DraftWorker
from spectre.settings import RELEASE, Settings

logger = logging.getLogger(__name__)

_WARNING_SECONDS = 60.0
_NO_BRANCHES = "branches, since this KV pool cannot copy a token's KV"
_RECURRENT = "branches, prefix reuse and mixed batches, since the model is recurrent"


class DraftRole:
    def __init__(
        self, scheduler: Any, settings: Settings, vocabulary: Vocabulary, worker: DraftWorker
    ) -> None:
        self._scheduler = scheduler
        self._settings = settings
        self._worker = worker
        limits, vocab_size = worker.limits, scheduler.model_config.vocab_size
        self.switched_off = (
            [_RECURRENT] if limits.is_recurrent else [] if limits.can_branch else [_NO_BRANCHES]
        )
        keys = load_drafter_keys(settings.keys) if settings.keys else None
        same_user = is_same_user_only(settings)
        ports = replica_ports(settings, get_parallel().dp_size)
        # A router may give a server that stands alone a rank too.
        port = ports[get_parallel().dp_rank if len(ports) > 1 else 0]
        self._address = display(settings.zmq_addr, port)
        self.link = Router(bind_endpoints(settings.zmq_addr, port), keys, same_user=same_user)
        atexit.register(self.link.close)
        self.service = Service(
            settings,
            worker.all_engines,
            limits,
            self.link,
            time.monotonic,
            vocabulary,
            vocab_size,
            worker.all_mixers,
        )
        self.service.replicas = [other for other in ports if other != port]
        self.contained = Containment(self.service.drop_everything, "targets will send their sequences again")
        # An update of the weights may reach only some ranks, so they drop the KV in their next turn.
        self.has_stale_kv = False
        self._logged_failures = 0
        self._next_warning = 0.0
        logger.info(
            "SPECTRE %s drafter listens on %s (%s), for up to %d sequences and %d tokens",
            *(RELEASE, self._address),
            "encrypted" if keys else "this user only" if same_user else "unencrypted, open to all",
            *(limits.sequences, limits.tokens),
        )

    @property
    def is_busy(self) -> bool:
        return self.service.scheduler.has_work

    def take_turn(self, running_batch: Any, last_batch: Any) -> None:
        try:
            self._draft(running_batch, last_batch)
        finally:
            scheduler = self.service.scheduler
            self._worker.all_mixers.hold_prefill(
                scheduler.mixed is not None and scheduler.valve.holds_prefill
            )

    def _draft(self, running_batch: Any, last_batch: Any) -> None:
        """Runs a burst of draft work, then makes sure that the next local batch has its memory."""
        if self.has_stale_kv:
            self.has_stale_kv = False
            self.service.drop_everything()
        if self._scheduler.weight_updater.offload_tags:
            # The model's memory is released. Asks go unanswered, which opens the targets' breakers.
            self.service.discard_messages()
            return
        needs = self._worker.needs
        local_present = needs.update(running_batch, last_batch)
        with self.contained:
            self._worker.mixer.update(running_batch, last_batch)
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
        self._worker.all_engines.pool.forget_rows()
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
            "address": self._address,
            "leaving": service.leaving,
            "drained": service.is_drained,
            "sequences": cache.sequences,
            "kv_tokens": cache.tokens_held,
            "idle_kv_tokens": cache.idle_tokens,
            "rows": len(self._worker.rows.records),
            "switched_off": self.switched_off,
            "native_load": scheduler.valve.native_load,
            "limits": {"sequences": cache.limits.sequences, "kv_tokens": cache.limits.tokens},
            "targets": [
                {
                    "id": target.peer,
                    "state": "up" if target.greeted else "refused" if target.complaint else "connecting",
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
                "eager_steps": self._worker.all_engines.eager_steps,
                "drafted_tokens": scheduler.drafted_tokens,
                "prefilled_tokens": scheduler.prefilled_tokens,
                "reused_tokens": cache.reused_tokens,
                "busy_seconds": scheduler.busy_seconds,
                "valve_openings": scheduler.valve.openings,
                "longest_burst": scheduler.valve.longest_burst,
                "evicted_sequences": service.admission.evictions,
                "evicted_cache_tokens": self._worker.rows.evicted_cache_tokens,
                "internal_errors": self.contained.errors,
                **asdict(service.faults),
            },
            "link": self.link.counters(),
        }
