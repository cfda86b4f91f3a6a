"""Batches that SPECTRE builds itself, on the server's own pools."""

from typing import Any

from spectre.host import ScheduleBatch


def batch_on(scheduler: Any, **fields: Any) -> ScheduleBatch:
    return ScheduleBatch(
        req_to_token_pool=scheduler.req_to_token_pool,
        token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
        tree_cache=scheduler.tree_cache,
        model_config=scheduler.model_config,
        device=scheduler.device,
        spec_algorithm=scheduler.spec_algorithm,
        **fields,
    )
