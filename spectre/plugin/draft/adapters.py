"""LoRA on a drafter. Draft rows use the base model, and never load or evict an adapter."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

_users_adapters: ContextVar[Sequence[str | None]] = ContextVar("users_adapters", default=())


def route_rows(original: Callable[..., None], manager: Any, forward_batch: Any) -> None:
    """SGLang lists a batch's adapters from its requests, and our batches have none."""
    if forward_batch.lora_ids:
        return original(manager, forward_batch)
    users, slots = _users_adapters.get(), manager.memory_pool.uid_to_buffer_id
    forward_batch.lora_ids = [*users, *[None] * (forward_batch.batch_size - len(users))]
    if None in slots:
        return original(manager, forward_batch)
    # A slot that no row's adapter is in gets rank 0, so it stands for the base model whatever it holds.
    slots[None] = min(_spare_slots(manager, users))
    try:
        original(manager, forward_batch)
    finally:
        del slots[None]


def has_room_for_base(manager: Any, forward_batch: Any) -> bool:
    return manager is None or bool(_spare_slots(manager, forward_batch.lora_ids))


@contextlib.contextmanager
def after_rows_of(manager: Any, forward_batch: Any) -> Iterator[None]:
    """A batch of ours that is built in the block begins with these users' rows."""
    if manager is None:
        yield
        return
    token = _users_adapters.set(forward_batch.lora_ids)
    try:
        yield
    except Exception:
        manager.prepare_lora_batch(forward_batch)  # They now run alone, and a manager holds one batch.
        raise
    finally:
        _users_adapters.reset(token)


def _spare_slots(manager: Any, adapters: Sequence[str | None]) -> set[int]:
    pool = manager.memory_pool
    taken = {pool.uid_to_buffer_id[adapter] for adapter in set(adapters) - {None}}
    return set(range(len(pool.buffer_id_to_uid))) - taken
