"""Quick stand-ins for the attention kernels of Triton and FA3. They read the same index buffers."""

from unittest import mock

import torch


def _attend(queries, keys, values, scale, window=-1, sinks=None, mask=None, totals=None):
    """Without a mask, the queries are the last tokens of the keys."""
    behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    hidden = (behind < 0) | (behind > window) if window > 0 else behind < 0
    hidden = hidden if mask is None else ~mask.bool().view(hidden.shape)
    keys, values = (
        part.to(queries.dtype).repeat_interleave(queries.shape[1] // part.shape[1], 1)
        for part in (keys, values)
    )
    scores = (torch.einsum("qhd,khd->hqk", queries, keys) * scale).masked_fill(hidden, -torch.inf)
    if totals is not None:
        totals.copy_(scores.logsumexp(dim=2))
    if sinks is not None:
        scores = torch.cat((scores, sinks.float()[:, None, None].expand(-1, len(queries), 1)), dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=2)[..., : len(keys)], values)


def without_windows():
    real = _attend
    return mock.patch(f"{__name__}._attend", lambda *inputs: real(*inputs[:4], -1, *inputs[5:]))


def decode(q, keys, values, out, kv_indptr, kv_indices, _logits, _lse, _splits, _most, scale, *_, **options):
    ends = kv_indptr.tolist()
    for row in range(len(q)):
        slots = kv_indices[ends[row] : ends[row + 1]]
        out[row : row + 1] = _attend(
            q[row : row + 1], keys[slots], values[slots], scale, -1, options["sinks"]
        )


def extend(q, k, v, out, keys, values, qo_indptr, kv_indptr, kv_indices, *rest, sm_scale=None, **options):
    mask, is_causal, mask_indptr, *_ = rest
    assert is_causal
    features = sm_scale or rest[6], options["sliding_window_size"], options["sinks"]
    starts, ends = qo_indptr.tolist(), kv_indptr.tolist()
    for row in range(len(starts) - 1):
        new, slots = slice(starts[row], starts[row + 1]), kv_indices[ends[row] : ends[row + 1]]
        # Without a prefix, MLA attends to heads of another shape than its pool's.
        parts = (keys, k), (values, v)
        seen = (
            torch.cat((pool[slots].to(q.dtype), own[new])) if len(slots) else own[new] for pool, own in parts
        )
        own = None if mask is None else mask[mask_indptr[row] : mask_indptr[row + 1]]
        out[new] = _attend(q[new], *seen, *features, own)


def paged(
    out, totals, q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, causal, **_
):
    """FA3's `flash_attn_with_kvcache`."""
    starts = cu_seqlens_q.tolist()
    for row, length in enumerate(cache_seqlens.tolist()):
        new, pages = slice(starts[row], starts[row + 1]), page_table[row, : -(-length // k_cache.shape[1])]
        keys, values = (cache[pages].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        mask = None if causal else torch.ones(len(q[new]), length)
        out[new] = _attend(q[new], keys, values, softmax_scale, -1, None, mask, totals[:, new])


def merge_states(first, first_totals, second, second_totals):
    return first.lerp(second, (second_totals - first_totals).sigmoid()[..., None]), None
