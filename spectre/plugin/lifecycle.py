"""The hooks that give a scheduler its role and pass it the events of the server's life."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import zmq

from spectre.host import (
    SetInternalStateReq,
    SetInternalStateReqOutput,
    get_alloc_reserve_per_decode,
    get_model,
    get_parallel,
    get_serving,
)
from spectre.link.vocabulary import Vocabulary
from spectre.plugin.control import admin_key
from spectre.plugin.control.applying import apply
from spectre.plugin.control.envelope import holds_order
from spectre.plugin.draft.role import DraftRole
from spectre.plugin.draft.worker import DraftWorker
from spectre.plugin.flags import settings_of
from spectre.plugin.metrics import Metrics
from spectre.plugin.target.graph_budget import log_reserve
from spectre.plugin.target.plain_features import allow_prefill_only
from spectre.plugin.target.role import TargetRole
from spectre.plugin.target.self_check import SKIPPED, check_verifies
from spectre.settings import RELEASE

logger = logging.getLogger(__name__)

STATUS_VERSION = 1
_HOUSEKEEPING_SECONDS = 0.5
_PREFIX = "spectre_"


class _Process:
    """A scheduler has its process to itself, and some hooks are given nothing that leads back to it."""

    role: TargetRole | DraftRole | None = None  # on an attention group's first rank
    draft_worker: DraftWorker | None = None  # on every rank
    metrics: Metrics | None = None
    next_housekeeping = 0.0
    tasks: list[asyncio.Task[Any]] = []  # noqa: RUF012


@contextlib.contextmanager
def _in_step() -> Iterator[None]:
    """For each hook in which a drafter's role may touch its KV, if only to recover from an error."""
    with _Process.draft_worker.ranks.in_step() if _Process.draft_worker else contextlib.nullcontext():
        yield


def start(_result: None, scheduler: Any, server_args: Any, *args: Any, **kwargs: Any) -> None:
    settings = settings_of(server_args)
    assert settings is not None
    tokenizer = _tokenizer_of(scheduler)
    if settings.role == "target":
        # A request that fills the whole pool could not reserve its next round, and SGLang would abort it.
        room = scheduler.max_total_num_tokens - get_alloc_reserve_per_decode() - scheduler.page_size
        scheduler.max_req_len = min(scheduler.max_req_len, room)
        allow_prefill_only()
        self_check = SKIPPED if settings.no_self_check else check_verifies(scheduler, tokenizer)
    else:
        worker = _Process.draft_worker = DraftWorker(
            scheduler, settings, max(tokenizer.get_vocab().values()) + 1
        )
    if get_parallel().attn_tp_rank != 0:
        return
    vocabulary = Vocabulary.of_tokenizer(tokenizer)
    role: TargetRole | DraftRole
    if settings.role == "target":
        role = scheduler.draft_worker.role = TargetRole(scheduler, settings, vocabulary, self_check)
        log_reserve(scheduler)
    else:
        role = DraftRole(scheduler, settings, vocabulary, worker)
    for feature in role.switched_off:
        logger.warning("SPECTRE switched off %s", feature)
    if scheduler.idle_sleeper is not None:
        scheduler.idle_sleeper.poller.register(role.link.fileno(), zmq.POLLIN)
    if scheduler.metrics_collector_context.current_scheduler_metrics_enabled:
        _Process.metrics = Metrics(scheduler.metrics_collector.labels)
    _Process.role = role


@_in_step()
def take_turn(_scheduler: Any, running_batch: Any, last_batch: Any, *args: Any, **kwargs: Any) -> None:
    if (role := _Process.role) is not None:
        with role.contained:
            role.take_turn(running_batch, last_batch)
        _housekeep()
    elif (worker := _Process.draft_worker) is not None:
        worker.needs.update(running_batch, last_batch)


def take_decode_turn(scheduler: Any, running_batch: Any) -> None:
    """The decode server of a disaggregated pair has a loop of its own."""
    take_turn(scheduler, running_batch, scheduler.last_batch)


def carry_step(
    original: Callable[..., Any], runner: Any, forward_batch: Any, *args: Any, **kwargs: Any
) -> Any:
    """Our own forwards come by here too, and are those with nothing to sample."""
    if (worker := _Process.draft_worker) is None:
        return original(runner, forward_batch, *args, **kwargs)

    def run(chosen: Any) -> Any:
        with worker.ranks.forward():
            return original(runner, chosen, *args, **kwargs)

    return (
        run(forward_batch)
        if forward_batch.sampling_info is None
        else worker.mixer.forward(run, forward_batch)
    )


def hold_prefill(is_deferred: bool, *args: Any, **kwargs: Any) -> bool:
    return is_deferred or (_Process.draft_worker is not None and _Process.draft_worker.mixer.holds_prefill)


@_in_step()
def housekeep(*args: Any, **kwargs: Any) -> None:
    """A paused scheduler takes no turns, and a drafter must still hear of the requests that it retracted."""
    _housekeep()


def _housekeep() -> None:
    role, now = _Process.role, time.monotonic()
    if role is not None and now >= _Process.next_housekeeping:
        _Process.next_housekeeping = now + _HOUSEKEEPING_SECONDS
        with role.contained:
            role.housekeep()
            if _Process.metrics is not None:
                _Process.metrics.export(role.status())


@_in_step()
def add_status(output: Any, *args: Any, **kwargs: Any) -> None:
    admin_key.hide(output.internal_state)
    if (role := _Process.role) is not None:
        with role.contained:
            output.internal_state["spectre"] = {
                "version": STATUS_VERSION,
                "release": RELEASE,
                "rank": get_parallel().dp_rank or 0,
                **role.status(),
            }


@_in_step()
def retune(original: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    """Takes an operator's orders, and the private settings that spare benchmarks and tests a restart."""
    if holds_order(request.server_args):
        # Other tensor-parallel ranks follow rank 0's rounds, and nobody reads their answer.
        role = _Process.role
        applied, outcome = apply(role, request.server_args, scheduler.server_args) if role else (True, "")
        return SetInternalStateReqOutput(updated=applied, rid=outcome)
    if not request.server_args or not all(name.startswith(_PREFIX) for name in request.server_args):
        return original(scheduler, request)
    try:
        if _Process.role is not None:
            _Process.role.retune(
                {name.removeprefix(_PREFIX): value for name, value in request.server_args.items()}
            )
    except (ValueError, OverflowError) as error:
        logger.warning("SPECTRE settings unchanged: %s", error)
        return SetInternalStateReqOutput(updated=False)
    return SetInternalStateReqOutput(updated=True)


def close_request(req: Any, *args: Any, **kwargs: Any) -> None:
    """Every finish, abort and retraction releases the request's KV."""
    if isinstance(_Process.role, TargetRole):
        _Process.role.close(req)


def close_offloaded(_manager: Any, req: Any) -> None:
    """SGLang 0.5 frees this request's KV by itself."""
    close_request(req)


@_in_step()
def forget_flushed(flushed: bool, *args: Any, **kwargs: Any) -> None:
    if flushed and isinstance(_Process.role, DraftRole):
        with _Process.role.contained:
            _Process.role.forget_flushed()


def renew_scopes(flushed: bool, *args: Any, **kwargs: Any) -> None:
    """A target's flush frees what its drafters have kept, and puts it out of reach until they hear."""
    if flushed and isinstance(_Process.role, TargetRole):
        _Process.role.scopes.renew()
        with _Process.role.contained:
            _Process.role.coordinator.fleet.recall()


def forget_old_weights(*args: Any, **kwargs: Any) -> None:
    """An update need not flush, and a prefix in steady use would then keep its stale KV for good."""
    if isinstance(_Process.role, DraftRole):
        _Process.role.has_stale_kv = True


def sleep_unless_busy(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not (isinstance(_Process.role, DraftRole) and _Process.role.is_busy):
        original(*args, **kwargs)


def add_records(records: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """SGLang's leak checks count these as held."""
    if _Process.draft_worker is not None:
        records.update(_Process.draft_worker.rows.records)


def add_block_slots(held: int, *args: Any, **kwargs: Any) -> int:
    """A record counts only with a row, and shared blocks have none."""
    return held + _Process.draft_worker.block_slots if _Process.draft_worker else held


def announce_leaving(_result: None, handler: Any, *args: Any, **kwargs: Any) -> None:
    """SIGTERM reaches only the HTTP process, so pass it on to the scheduler."""
    if settings_of(handler.tokenizer_manager.server_args) is not None:
        request = SetInternalStateReq(server_args={f"{_PREFIX}leaving": 1})
        _Process.tasks.append(asyncio.ensure_future(handler.tokenizer_manager.set_internal_state(request)))


def _tokenizer_of(scheduler: Any) -> Any:
    if scheduler.tokenizer is not None:
        return scheduler.tokenizer
    from spectre.host import get_tokenizer

    # Under --skip-tokenizer-init the handshake still has to compare vocabularies.
    model = get_model()
    return get_tokenizer(
        get_serving().tokenizer_path,
        trust_remote_code=model.trust_remote_code,
        tokenizer_revision=model.revision,
    )
