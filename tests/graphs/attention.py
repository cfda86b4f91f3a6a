"""Quick stand-ins for the attention kernels of Triton and FA3. They read the same index buffers."""

import torch


def _attend(queries, keys, values, scale):
    """The queries are the last tokens of the keys."""
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    heads_first = [tensor.transpose(0, 1) for tensor in (queries, keys, values)]
    attended = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, attn_mask=visible, scale=scale, enable_gqa=True
    )
    return attended.transpose(0, 1)


def decode(q, keys, values, out, kv_indptr, kv_indices, _logits, _lse, _splits, _most, scale, *_, **__):
    ends = kv_indptr.tolist()
    for row in range(len(q)):
        slots = kv_indices[ends[row] : ends[row + 1]]
        out[row : row + 1] = _attend(q[row : row + 1], keys[slots], values[slots], scale)


def extend(q, k, v, out, keys, values, qo_indptr, kv_indptr, kv_indices, *rest, sm_scale=None, **_):
    mask, is_causal, *_ = rest
    assert mask is None and is_causal
    scale = sm_scale or rest[6]
    starts, ends = qo_indptr.tolist(), kv_indptr.tolist()
    for row in range(len(starts) - 1):
        new, slots = slice(starts[row], starts[row + 1]), kv_indices[ends[row] : ends[row + 1]]
        out[new] = _attend(
            q[new], torch.cat((keys[slots], k[new])), torch.cat((values[slots], v[new])), scale
        )


def paged(out, q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, causal, **_):
    """FA3's `flash_attn_with_kvcache`."""
    assert causal
    starts = cu_seqlens_q.tolist()
    for row, length in enumerate(cache_seqlens.tolist()):
        new, pages = slice(starts[row], starts[row + 1]), page_table[row, : -(-length // k_cache.shape[1])]
        keys, values = (cache[pages].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        out[new] = _attend(q[new], keys, values, softmax_scale)
