"""The `spectre_cpu` attention backend: prefill, decode, and verification of chains and trees of any width."""

from typing import Any

import torch
from torch.nn.functional import pad

from spectre.cpu import ATTENTION_BACKEND
from spectre.cpu.attention import attend
from spectre.cpu.attention_plan import Block, Row, plan_attention
from spectre.host import AttentionBackend, AttentionType, SWAKVPool


def batch_rows(forward_batch: Any, req_to_token: torch.Tensor) -> list[Row]:
    """Where each of the batch's sequences keeps its KV, the tokens of this forward included."""
    lengths = forward_batch.seq_lens.tolist()
    mode, trees = forward_batch.forward_mode, None
    if mode.is_target_verify():
        layout, trees = forward_batch.spec_info.ragged_verify_layout, forward_batch.spec_info.trees
        width = forward_batch.spec_info.draft_token_num
        queries = [width] * len(lengths) if layout is None else layout.verify_lens_cpu
        lengths = [length + count for length, count in zip(lengths, queries, strict=True)]
    elif mode.is_extend():
        queries = forward_batch.extend_seq_lens.tolist()
    else:
        queries = [1] * len(lengths)
    table = req_to_token.numpy()
    rows, first_token = [], 0
    indices = forward_batch.req_pool_indices.tolist()
    for request, (index, length, count) in enumerate(zip(indices, lengths, queries, strict=True)):
        if count:
            ancestors = None if trees is None else trees.ancestors[request, :count, :count]
            rows.append(Row(table[index, :length], first_token, count, ancestors))
        first_token += count
    return rows


class CpuAttentionBackend(AttentionBackend):
    verifies_any_width = True

    def __init__(self, model_runner: Any) -> None:
        super().__init__()
        if model_runner.model_config.is_encoder_decoder:
            raise ValueError("Encoder-decoder models need --attention-backend torch_native on a CPU")
        if model_runner.use_mla_backend:
            from spectre.host import AttentionBackendRegistry, AttnForwardMethod

            # Prefills too attend to the latent KV, which is then one shared head like any other.
            AttentionBackendRegistry.register(ATTENTION_BACKEND, lambda *_: AttnForwardMethod.MLA)
        self.req_to_token_pool = model_runner.req_to_token_pool
        self.token_to_kv_pool = model_runner.token_to_kv_pool
        self._keeps_windows_apart = isinstance(self.token_to_kv_pool, SWAKVPool)
        self._rows: list[Row] = []
        self._tokens = 0
        self._plans: dict[tuple[int, int | None], list[Block]] = {}

    def support_triton(self) -> bool:
        return False

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """The length of the requests with which ranks pad their batches to one size."""
        return 1

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._rows = batch_rows(forward_batch, self.req_to_token_pool.req_to_token)
        self._tokens, self._plans = sum(row.queries for row in self._rows), {}

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        slots: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Store `k` and `v` in `slots`, then attend. All three are [tokens, heads, dim]."""
        keys, values = self.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        window = layer.sliding_window_size if (layer.sliding_window_size or -1) > 0 else None
        if window and self._keeps_windows_apart:
            slots = self.token_to_kv_pool.translate_loc_from_full_to_swa(slots)
        if k is not None and v is not None:
            if k.dtype != keys.dtype:
                k, v = k.to(keys.dtype), v.to(values.dtype)
            keys.index_put_((slots,), k)
            values.index_put_((slots,), v)
        heads_per_kv = layer.tp_q_head_num // layer.tp_k_head_num
        plan = self._plans.get((heads_per_kv, window))
        if plan is None:
            rows = [self._within(row, window) for row in self._rows] if window else self._rows
            plan = self._plans[heads_per_kv, window] = plan_attention(
                rows, heads_per_kv=heads_per_kv, key_bytes=keys[0].nbytes, dtype=q.dtype, window=window
            )
        if (spare := len(q) - self._tokens) > 0:  # Ranks that exchange rows may add some of no request.
            return pad(attend(plan, q[:-spare], keys, values, layer.scaling, sinks), (0, 0, 0, spare))
        return attend(plan, q, keys, values, layer.scaling, sinks)

    def _within(self, row: Row, window: int) -> Row:
        slots = row.slots[-row.queries - window :]
        if self._keeps_windows_apart:
            slots = self.token_to_kv_pool.full_to_swa_index_mapping.numpy()[slots]
        return Row(slots, row.first_token, row.queries)

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if layer.attn_type != AttentionType.DECODER or layer.is_cross_attention:
            raise ValueError("Attention that is not causal needs --attention-backend torch_native on a CPU")
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        return self.attend(q, k if save_kv_cache else None, v, layer, forward_batch.out_cache_loc, sinks)

    forward_decode = forward_extend
