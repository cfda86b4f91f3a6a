"""Runs an attention plan against one layer's KV."""

from collections.abc import Callable

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from spectre.cpu.attention_plan import Block

Kernel = Callable[..., torch.Tensor]


def attend(
    plan: list[Block],
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Map queries [tokens, heads, dim] and pools [slots, KV heads, dim] to [tokens, heads * dim].

    A head's sink is the score of one more key, whose value is zero.
    """
    if len(plan) == 1 and isinstance(plan[0].tokens, slice):
        return _attend_in_parts(plan[0], queries, keys, values, scale, sinks)
    output = queries.new_empty(queries.shape[0], queries.shape[1] * values.shape[2])
    for block in plan:
        output[block.tokens] = _attend_in_parts(block, queries[block.tokens], keys, values, scale, sinks)
    return output


def _attend_in_parts(
    block: Block,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Each part of a softmax counts by its share of the denominator."""
    if sinks is None and not block.spans:
        return _attend_block(scaled_dot_product_attention, block, queries, keys, values, scale)
    parts = (
        _attend_block(_attend_with_totals, part, queries, keys, values, scale)
        .unflatten(1, (queries.shape[1], -1))
        .tensor_split([-1], dim=2)
        for part in (block, *block.spans)
    )
    attended, totals = next(parts)
    for other, other_totals in parts:
        attended = attended.lerp(other, (other_totals - totals).sigmoid())
        totals = totals.logaddexp(other_totals)
    if sinks is not None:
        attended = attended * (totals - sinks[:, None]).sigmoid()
    return attended.flatten(1).to(queries.dtype)


def _attend_with_totals(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    scale: float,
    is_causal: bool = False,
    **_: bool,
) -> torch.Tensor:
    """In float32, with one more column: the logarithm of the softmax's denominator."""
    dim = values.shape[-1]
    if dim != keys.shape[-1]:  # This kernel takes heads of one size.
        values = pad(values, (0, keys.shape[-1] - dim))
    output, totals = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        queries, keys, values, is_causal=is_causal, attn_mask=mask, scale=scale
    )
    return torch.cat((output[..., :dim], totals[..., None]), dim=-1)


def _attend_block(
    kernel: Kernel,
    block: Block,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    tokens, _, dim = queries.shape
    kv_heads = keys.shape[1]
    keys, values = _read(keys, block), _read(values, block)
    if keys.dtype != queries.dtype:
        keys, values = keys.to(queries.dtype), values.to(queries.dtype)
    if not block.folded:
        queries = queries.transpose(0, 1).unsqueeze(0)
        output = kernel(
            queries, keys, values, block.mask, is_causal=block.causal, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).reshape(tokens, -1)
    if block.queries == 1:
        queries = queries.view(block.stack, kv_heads, -1, dim)
        return kernel(queries, keys, values, block.mask, scale=scale).reshape(tokens, -1)
    queries = queries.view(block.stack, block.queries, kv_heads, -1, dim).transpose(1, 2).flatten(2, 3)
    output = kernel(queries, keys, values, block.mask, scale=scale)
    return output.unflatten(2, (block.queries, -1)).transpose(1, 2).reshape(tokens, -1)


def _read(pool: torch.Tensor, block: Block) -> torch.Tensor:
    """The block's slots as [stack, KV heads, keys, dim]: a view of the pool if they are contiguous."""
    if isinstance(block.slots, slice):
        first, count = block.slots.start, block.slots.stop - block.slots.start
    else:
        pool = pool.index_select(0, block.slots)
        first, count = 0, pool.shape[0]
    length = count // block.stack
    _, heads, dim = pool.shape
    per_slot, per_head, _ = pool.stride()
    # One operator instead of a slice, a view and a transpose: at one row their overhead shows.
    return pool.as_strided(
        (block.stack, heads, length, dim),
        (length * per_slot, per_head, per_slot, 1),
        pool.storage_offset() + first * per_slot,
    )
