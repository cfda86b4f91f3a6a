"""KV for a drafter whose sliding-window layers have another shape than its full ones, as Gemma 4's do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from spectre.host import SWAKVPool, get_exec, get_hybrid_layer_ids, get_parallel
from spectre.plugin.validation import window_shape


def build_kv_pool(
    original: Callable[..., Any], builder: Any, *, max_total_num_tokens: int, **given: Any
) -> Any:
    """SGLang's single pool has one shape. So take its pair of pools, with the same slots in both."""
    model, size = builder.model_config, max_total_num_tokens
    ranks = get_parallel().tp_size
    heads, dim = window_shape(model, ranks)
    if (heads, dim) == (model.get_num_kv_heads(ranks), model.head_dim):
        return original(builder, max_total_num_tokens=size, **given)
    sliding, full = get_hybrid_layer_ids(model.hf_config.architectures, model.hf_text_config)
    pool = SWAKVPool(
        *(size, size, builder.pool_page_size, builder.kv_cache_dtype),
        *(model.get_num_kv_heads(ranks), model.head_dim, sliding, full, builder.device),
        swa_head_num=heads,
        swa_head_dim=dim,
        swa_v_head_dim=model.swa_v_head_dim,
        v_head_dim=model.v_head_dim,
        enable_kv_cache_copy=True,
        enable_memory_saver=get_exec().features.enable_memory_saver,
    )
    slots = torch.arange(size + builder.pool_page_size + 1, device=builder.device)
    slots[-1] = -1  # SGLang's mark for no slot
    pool.register_mapping(slots)
    return pool
