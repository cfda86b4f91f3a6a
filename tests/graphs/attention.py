"""Quick stand-ins for the attention kernels of Triton and FA3. They read the same index buffers."""

from unittest import mock

import torch


def _attend(queries, keys, values, scale, window=-1, sinks=None):
    """The queries are the last tokens of the keys."""
    behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    hidden = (behind < 0) | (behind > window) if window > 0 else behind < 0
    keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
    scores = (torch.einsum("qhd,khd->hqk", queries, keys) * scale).masked_fill(hidden, -torch.inf)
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
    mask, is_causal, *_ = rest
    assert mask is None and is_causal
    features = sm_scale or rest[6], options["sliding_window_size"], options["sinks"]
    starts, ends = qo_indptr.tolist(), kv_indptr.tolist()
    for row in range(len(starts) - 1):
        new, slots = slice(starts[row], starts[row + 1]), kv_indices[ends[row] : ends[row + 1]]
        seen = torch.cat((keys[slots], k[new])), torch.cat((values[slots], v[new]))
        out[new] = _attend(q[new], *seen, *features)


def paged(out, q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, causal, **_):
    """FA3's `flash_attn_with_kvcache`."""
    assert causal
    starts = cu_seqlens_q.tolist()
    for row, length in enumerate(cache_seqlens.tolist()):
        new, pages = slice(starts[row], starts[row + 1]), page_table[row, : -(-length // k_cache.shape[1])]
        keys, values = (cache[pages].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        out[new] = _attend(q[new], keys, values, softmax_scale)
