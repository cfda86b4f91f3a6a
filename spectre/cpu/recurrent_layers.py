"""What surrounds the recurrence in a hybrid model, in place of SGLang's Triton kernels.

A graph's empty places have the slot -1. Here they use slot 0, which belongs to no request.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu


def convolve_prompts(
    x: Tensor, weight: Tensor, bias: Tensor | None, conv_states: Tensor, **given: Any
) -> Tensor:
    """`x` is [channels, tokens], prompt after prompt."""
    outs, slots, resumed = [], given["cache_indices"].tolist(), given["has_initial_state"].tolist()
    for new, slot, is_resumed in zip(x.split(given["seq_lens_cpu"], dim=1), slots, resumed, strict=True):
        before = conv_states[slot] if is_resumed else torch.zeros_like(conv_states[slot])
        window = torch.cat((before.to(x.dtype), new), dim=1)
        conv_states[slot] = window[:, new.shape[1] :]
        outs.append(_convolve(window, weight, bias))
    return torch.cat(outs).T


def convolve_round(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, _activation: str, **given: Any
) -> Tensor:
    """`x` is [batch, channels], or for a verify [batch, channels, width]."""
    slots, kept = given["conv_state_indices"].clamp(min=0), conv_state.shape[2]
    window = torch.cat((conv_state[slots].to(x.dtype), x.reshape(*x.shape[:2], -1)), dim=2)
    out, window = _convolve(window, weight, bias), window.to(conv_state.dtype)
    conv_state[slots] = window[..., -kept:]
    if x.ndim == 2:
        return out[:, 0]
    copies = window[..., 1:].unfold(2, kept, 1).transpose(1, 2)
    given["intermediate_conv_window"][given["intermediate_state_indices"], : x.shape[2]] = copies
    return out.mT


def _convolve(window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[…, channels, tokens] -> […, tokens, channels]"""
    out = (window.unfold(-1, weight.shape[1], 1) * weight[:, None]).sum(dim=-1).mT.contiguous()
    return silu(out if bias is None else out + bias)


def commit_states(
    caches: Any,
    slots: Tensor,
    steps: Tensor,
    track_slots: Tensor | None,
    track_steps: Tensor | None,
    **_: Any,
) -> None:
    """Takes each request's state from a verify's copies, and where asked a snapshot for the prefix cache."""
    pools = (caches.temporal, *caches.conv), (caches.intermediate_ssm, *caches.intermediate_conv_window)
    for into, step in ((slots, steps), (track_slots, track_steps)):
        if into is not None and step is not None:
            (requests,) = ((into >= 0) & (step >= 0)).nonzero(as_tuple=True)
            for states, copies in zip(*pools, strict=True):
                states[:, into[requests]] = copies[:, requests, step[requests]]


def snapshot_states(
    conv: Tensor, recurrent: Tensor, slots: Tensor, is_due: Tensor, track_slots: Tensor, size: int, **_: Any
) -> None:
    source, into = (torch.where(is_due[:size], indices[:size], 0) for indices in (slots, track_slots))
    for states in (conv, recurrent):
        states[:, into] = states[:, source]


def split_by_head(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_dim: int, value_dim: int
) -> tuple[Tensor, ...]:
    """Qwen3-Next's projections hold each key head's parts together."""
    values = value_heads // key_heads * value_dim
    *qkv, z = qkvz.unflatten(1, (key_heads, -1)).split([key_dim, key_dim, values, values], dim=2)
    b, a = (part.flatten(1) for part in ba.unflatten(1, (key_heads, -1)).chunk(2, dim=2))
    return torch.cat([part.flatten(1) for part in qkv], dim=1), z.reshape(-1, value_heads, value_dim), b, a


def split_by_part(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_dim: int, value_dim: int
) -> tuple[Tensor, ...]:
    qkv, z = qkvz.tensor_split([2 * key_heads * key_dim + value_heads * value_dim], dim=1)
    return qkv.contiguous(), z.reshape(-1, value_heads, value_dim), *ba.chunk(2, dim=1)


def gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    opening = gate.sigmoid() if norm.activation == "sigmoid" else silu(gate)
    return rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps) * opening


def gate_output(attended: Tensor, gate: Tensor, **_: Any) -> Tensor:
    return attended * gate.sigmoid().reshape(attended.shape)


def add_shared_expert(hidden: Tensor, gate_weight: Tensor, shared: Tensor, total: Tensor) -> None:
    total.addcmul_((hidden @ gate_weight).sigmoid()[:, None], shared)
