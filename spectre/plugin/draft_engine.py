"""Runs draft forwards on the server's own model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from spectre.draft.engine import Logits
from spectre.plugin.draft_rows import DraftRows
from spectre.plugin.native_needs import NativeNeeds

_STEPS_AHEAD = 8
_STEP_OFFSETS = np.arange(_STEPS_AHEAD)[:, None]


def read_logits(logits: torch.Tensor, token_count: int, top: int) -> tuple[Logits, torch.Tensor]:
    """Also returns the best tokens on the device. Ids from `token_count` are padding."""
    if token_count < logits.shape[1]:
        logits = logits[:, :token_count]
    if not top:
        best = logits.argmax(dim=-1)
        return Logits(best.tolist(), [], []), best
    chances, tokens = logits.softmax(dim=-1).nan_to_num_().topk(top)
    top_tokens = tokens.tolist()
    return Logits([row[0] for row in top_tokens], top_tokens, chances.tolist()), tokens[:, 0].contiguous()


@dataclass
class _Chain:
    """The inputs of the next steps of one set of rows, so that only the first pays for a transfer."""

    rows: list[int]
    allocations: int  # A later allocation may have changed the slots.
    positions: np.ndarray  # [step, row]
    lengths_on_host: tuple[torch.Tensor, ...]
    lengths: tuple[torch.Tensor, ...]
    slots: tuple[torch.Tensor, ...]
    tokens: list[int]
    input_ids: torch.Tensor
    step: int = 0

    def continues(self, rows: list[int], positions: list[int], tokens: list[int]) -> bool:
        return (
            self.step < _STEPS_AHEAD
            and tokens == self.tokens
            and rows == self.rows
            and positions == self.positions[self.step].tolist()
        )


class DraftEngine(DraftRows):
    def __init__(self, scheduler: Any, needs: NativeNeeds, max_rows: int, token_count: int) -> None:
        super().__init__(scheduler, needs, max_rows)
        self._token_count = token_count
        self._last_column = self._pool.req_to_token.shape[1] - 1
        self._step_batch = self._new_batch(ForwardMode.DECODE)
        self._chain: _Chain | None = None
        self.eager_steps = 0  # that replayed no graph

    def decode(self, rows: list[int], positions: list[int], tokens: list[int], top: int) -> Logits:
        chain, batch = self._chain, self._step_batch
        if not (
            chain and chain.allocations == self._allocations and chain.continues(rows, positions, tokens)
        ):
            chain = self._chain = self._start_chain(rows, positions, tokens)
        step = chain.step
        batch.input_ids, batch.out_cache_loc = chain.input_ids, chain.slots[step]
        batch.seq_lens = batch.orig_seq_lens = chain.lengths[step]
        batch.seq_lens_cpu, batch.seq_lens_sum = chain.lengths_on_host[step], sum(positions) + len(rows)
        logits, chain.input_ids = self._forward(batch, top)
        chain.tokens, chain.step = logits.best.copy(), step + 1
        return logits

    def _start_chain(self, rows: list[int], positions: list[int], tokens: list[int]) -> _Chain:
        on_host = np.empty((2 + 2 * _STEPS_AHEAD, len(rows)), dtype=np.int64)
        on_host[0], on_host[1] = rows, tokens
        columns, lengths = on_host[2:-_STEPS_AHEAD], on_host[-_STEPS_AHEAD:]
        columns[0] = positions
        # Steps past the end of the table are never asked for.
        np.minimum(columns[0] + _STEP_OFFSETS, self._last_column, out=columns)
        np.add(columns, 1, out=lengths)
        on_device = self._to_device(on_host)
        vectors = on_device.unbind()
        host_vectors = torch.from_numpy(on_host).unbind()
        slots = self._pool.req_to_token[vectors[0], on_device[2:-_STEPS_AHEAD]].to(torch.int64)
        self._step_batch.req_pool_indices, self._step_batch.req_pool_indices_cpu = vectors[0], host_vectors[0]
        return _Chain(
            rows=rows.copy(),
            allocations=self._allocations,
            positions=columns,
            lengths_on_host=host_vectors[-_STEPS_AHEAD:],
            lengths=vectors[-_STEPS_AHEAD:],
            slots=slots.unbind(),
            tokens=tokens,
            input_ids=vectors[1],
        )

    def prefill(self, chunks: list[tuple[int, int, list[int]]]) -> None:
        ends = [(row, start + len(tokens)) for row, start, tokens in chunks]
        on_host = np.array(ends, dtype=np.int64).T.copy()
        rows, lengths = self._to_device(on_host)
        table = self._pool.req_to_token
        slots = torch.cat([table[row, start : start + len(tokens)] for row, start, tokens in chunks])
        counts = [len(tokens) for _, _, tokens in chunks]
        batch = self._new_batch(
            ForwardMode.EXTEND,
            input_ids=self._to_device(np.concatenate([tokens for _, _, tokens in chunks], dtype=np.int64)),
            out_cache_loc=slots.to(torch.int64),
            req_pool_indices=rows,
            req_pool_indices_cpu=torch.from_numpy(on_host[0]),
            seq_lens=lengths,
            orig_seq_lens=lengths,
            seq_lens_cpu=torch.from_numpy(on_host[1]),
            seq_lens_sum=int(on_host[1].sum()),
            prefix_lens=[start for _, start, _ in chunks],
            extend_lens=counts,
            extend_logprob_start_lens=counts,
            extend_num_tokens=sum(counts),
        )
        self._forward(batch, 0)

    def _new_batch(self, mode: ForwardMode, **fields: Any) -> ScheduleBatch:
        scheduler = self._scheduler
        return ScheduleBatch(
            reqs=[],
            req_to_token_pool=self._pool,
            token_to_kv_pool_allocator=self._allocator,
            tree_cache=scheduler.tree_cache,
            model_config=scheduler.model_config,
            device=scheduler.device,
            spec_algorithm=scheduler.spec_algorithm,
            forward_mode=mode,
            **fields,
        )

    def _forward(self, batch: ScheduleBatch, top: int) -> tuple[Logits, torch.Tensor]:
        scheduler = self._scheduler
        if not scheduler.enable_overlap:
            return self._run(batch, top)
        # Graph buffers are shared with the native batch in flight, so queue up behind it.
        with scheduler.forward_stream_ctx:
            scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
            return self._run(batch, top)

    def _run(self, batch: ScheduleBatch, top: int) -> tuple[Logits, torch.Tensor]:
        """Ends with a copy to the host, so nothing of ours is in flight when the scheduler resumes."""
        worker = self._scheduler.tp_worker
        result = worker.forward_batch_generation(batch, is_verify=True)
        # Left set, the next eager native batch would take our finished event for its own fence.
        worker.model_runner.shared_read_done_event = None
        self.eager_steps += batch is self._step_batch and not result.can_run_cuda_graph
        return read_logits(result.logits_output.next_token_logits, self._token_count, top)
