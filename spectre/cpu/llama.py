"""A lean forward for Llama and Qwen decoders.

With a few rows, a small model spends as long dispatching operators as reading weights. This forward
runs about twenty a layer, in place where it can.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.linalg import vector_norm
from torch.nn.functional import silu

from spectre.cpu.attention_backend import CpuAttentionBackend
from spectre.cpu.linear import Linear, pack_linear
from spectre.host import AttentionType, RotaryEmbedding, get_attn_backend, get_parallel

_FAMILIES = ("Llama", "Qwen2", "Qwen3")


class RmsNorm:
    """Four operators, where torch's own takes twice as many."""

    def __init__(self, weight: torch.Tensor, epsilon: float) -> None:
        width = weight.shape[-1]
        self._gain = weight.detach() * width**0.5
        self._floor = torch.tensor((width * epsilon) ** 0.5)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return x.mul(self._gain).div_(vector_norm(x, 2, -1, True).hypot_(self._floor))


@dataclass(frozen=True)
class _Layer:
    attention_norm: RmsNorm
    qkv: Linear
    qk_norm: RmsNorm | None
    attention: Any
    out: Linear
    mlp_norm: RmsNorm
    gate_up: Linear
    down: Linear


def is_llama_like(decoder: Any) -> bool:
    """Whether `LeanDecoder` computes the same as this module. Subclasses may differ, so they do not count."""
    family = type(decoder).__name__.removesuffix("Model")
    if family not in _FAMILIES or any(
        type(layer).__name__ != f"{family}DecoderLayer" for layer in decoder.layers
    ):
        return False
    rope = decoder.layers[0].self_attn.rotary_emb
    return (
        type(rope).forward_native is RotaryEmbedding.forward_native
        and rope.is_neox_style
        and rope.rotary_dim == rope.head_size
        and all(layer.self_attn.rotary_emb is rope for layer in decoder.layers)
        and all(layer.self_attn.attn.attn_type == AttentionType.DECODER for layer in decoder.layers)
    )


class LeanDecoder:
    """Packs a decoder's weights and stands in for its forward."""

    def __init__(self, decoder: Any) -> None:
        attention = decoder.layers[0].self_attn
        self._heads, self._kv_heads = attention.num_heads, attention.num_kv_heads
        self._head_dim = attention.head_dim
        self._embed = decoder.embed_tokens
        self._turns = torch.complex(*attention.rotary_emb.cos_sin_cache.float().chunk(2, dim=-1))
        self._layers = [self._pack(layer) for layer in decoder.layers]
        self._norm = _norm(decoder.norm)
        self._group = get_parallel().tp_group if get_parallel().tp_size > 1 else None

    def _pack(self, layer: Any) -> _Layer:
        attention, mlp = layer.self_attn, layer.mlp
        # RoPE turns element i of a head with element i + dim/2. Made neighbours, they are one complex
        # number and turn in one product. Queries and keys are reordered alike, so scores are unchanged.
        paired = torch.arange(self._head_dim).view(2, -1).T.flatten()
        order = torch.arange(attention.qkv_proj.weight.shape[0]).view(-1, self._head_dim)
        turned = self._heads + self._kv_heads
        order[:turned] = order[:turned, paired]
        qk_norm = None
        if hasattr(attention, "q_norm"):
            gains = [attention.q_norm.weight] * self._heads + [attention.k_norm.weight] * self._kv_heads
            qk_norm = RmsNorm(torch.stack(gains)[:, paired], attention.q_norm.variance_epsilon)
        return _Layer(
            attention_norm=_norm(layer.input_layernorm),
            qkv=_take_weight(attention.qkv_proj, attention.qkv_proj.bias, order.flatten()),
            qk_norm=qk_norm,
            attention=attention.attn,
            # The ranks' outputs are summed, so only one may add the bias.
            out=_take_weight(
                attention.o_proj, attention.o_proj.bias if get_parallel().tp_rank == 0 else None
            ),
            mlp_norm=_norm(layer.post_attention_layernorm),
            gate_up=_take_weight(mlp.gate_up_proj),
            down=_take_weight(mlp.down_proj),
        )

    def __call__(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        input_embeds: torch.Tensor | None = None,
        pp_proxy_tensors: None = None,
    ) -> torch.Tensor:
        x = self._embed(input_ids) if input_embeds is None else input_embeds.clone()
        # Spare every operator its autograd bookkeeping and its search for tensor subclasses.
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            self._run_layers(x, positions, forward_batch)
        return self._norm(x)

    def _run_layers(self, x: torch.Tensor, positions: torch.Tensor, forward_batch: Any) -> None:
        backend = get_attn_backend()
        direct = isinstance(backend, CpuAttentionBackend)
        slots = forward_batch.out_cache_loc
        turns = self._turns[positions].unsqueeze(1)
        # Each layer's projections land in one buffer, so its views are made only once.
        qkv = x.new_empty(len(x), self._heads + 2 * self._kv_heads, self._head_dim)
        qkv_rows, qk = qkv.flatten(1), qkv[:, : -self._kv_heads]
        qk_pairs = qk.view(torch.complex64)
        q, k, v = qkv.split([self._heads, self._kv_heads, self._kv_heads], dim=1)
        for layer in self._layers:
            qkv_rows.copy_(layer.qkv(layer.attention_norm(x)))
            if layer.qk_norm is not None:
                qk.copy_(layer.qk_norm(qk))
            qk_pairs.mul_(turns)
            if direct:
                attended = backend.attend(q, k, v, layer.attention, slots)
            else:
                attended = layer.attention(q.flatten(1).contiguous(), k, v, forward_batch)
            x.add_(self._sum_ranks(layer.out(attended)))
            gate, up = layer.gate_up(layer.mlp_norm(x)).chunk(2, 1)
            x.add_(self._sum_ranks(layer.down(silu(gate).mul_(up))))

    def _sum_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        if self._group is not None:
            torch.distributed.all_reduce(partial, group=self._group.device_group)
        return partial


def _norm(module: Any) -> RmsNorm:
    return RmsNorm(module.weight, module.variance_epsilon)


def _take_weight(layer: Any, bias: torch.Tensor | None = None, order: torch.Tensor | None = None) -> Linear:
    """Pack a layer's weight, with its outputs in `order`, and free the original."""
    weight = layer.weight.data
    layer.weight.data = weight.new_empty(0, weight.shape[1])
    if order is not None:
        weight, bias = weight[order], None if bias is None else bias[order]
    return pack_linear(weight, bias)
