"""The recurrence of Gated DeltaNet layers, as in Qwen3-Next and Qwen3.5, in place of SGLang's Triton kernels.

A state is [heads, value, key]. The arguments bear SGLang's names, since it passes them by keyword.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

_CHUNK = 64  # The prefix cache reads a prefill's states at multiples of this.


def gates(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of each token's decay, and its learning rate, as [1, tokens, heads]."""
    return (-A_log.float().exp() * softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def decode(
    _kernel: Any,
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    ssm_states: Tensor,
    cache_indices: Tensor,
    **layer: Any,
) -> Tensor:
    _, heads, value_dim, key_dim = ssm_states.shape
    qk, v = mixed_qkv.tensor_split([mixed_qkv.shape[1] - heads * value_dim], dim=1)
    q, k = qk.unflatten(1, (2, -1, key_dim)).unbind(1)
    g, beta = gates(layer["A_log"], a, b, layer["dt_bias"])
    slots = cache_indices.clamp(min=0)
    out, state = _step(ssm_states[slots], *_unit(q, k, heads), v.unflatten(1, (heads, -1)), g[0], beta[0])
    ssm_states[slots] = state.to(ssm_states.dtype)
    return out[None].to(mixed_qkv.dtype)


def verify(_kernel: Any, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **given: Any) -> Tensor:
    """Leaves the states as they are, and keeps a copy after each position for the commit to choose from."""
    width, copies = given["cache_steps"], given["intermediate_states_buffer"]
    g, beta = gates(given["A_log"], a, b, given["dt_bias"])
    chains = [
        part.unflatten(0, (-1, width)) for part in (*_unit(q[0], k[0], v.shape[2]), v[0], g[0], beta[0])
    ]
    size = len(chains[0])
    state, outs = given["ssm_states"][given["cache_indices"][:size].clamp(min=0)], []
    for position in range(width):
        out, state = _step(state, *(chain[:, position] for chain in chains))
        copies[given["intermediate_state_indices"][:size], position] = state.to(copies.dtype)
        outs.append(out)
    return torch.stack(outs, dim=1).flatten(0, 1)[None].to(v.dtype)


def prefill(
    _kernel: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    ssm_states: Tensor,
    **given: Any,
) -> tuple[Tensor, None, Tensor]:
    """Also returns the state before each chunk."""
    inputs = [part.transpose(0, 1).float() for part in (*_unit(q[0], k[0], v.shape[2]), v[0], g[0], beta[0])]
    bounds, outs, before = given["query_start_loc"].tolist(), [], []
    for slot, start, end in zip(given["cache_indices"].tolist(), bounds, bounds[1:], strict=False):
        state = ssm_states[slot].to(torch.float32, copy=True)
        for first in range(start, end, _CHUNK):
            before.append(state)
            out, state = _chunk(state, *(part[:, first : min(first + _CHUNK, end)] for part in inputs))
            outs.append(out)
        ssm_states[slot] = state
    return torch.cat(outs, dim=1).transpose(0, 1)[None].to(v.dtype), None, torch.stack(before)[None]


def _unit(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Scaled queries and unit keys, one for each value head."""
    both = torch.stack((q, k)).float()
    both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = both.repeat_interleave(heads // q.shape[1], dim=2)
    return q * q.shape[-1] ** -0.5, k


def _step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    state = state * g.exp()[..., None, None]
    error = (v[..., None] - state @ k[..., None]) * beta[..., None, None]
    state = state.addcmul_(error, k[..., None, :])
    return (state @ q[..., None]).squeeze(-1), state


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """`_step` for many tokens, as [heads, tokens, …]. Each error rests on those before: one solve."""
    total, beta = g.cumsum(dim=1)[..., None], beta[..., None]
    between, since_start = (total - total.mT).tril().exp().tril(), total.exp()
    errors = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * between,
        beta * (v - since_start * (k @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    out = since_start * (q @ state.mT) + ((q @ k.mT) * between) @ errors
    return out, since_start[:, -1:] * state + errors.mT @ (k * between[:, -1, :, None])
