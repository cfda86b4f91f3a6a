"""Runs draft forwards on the server's own model."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from spectre.draft.engine import Chunk, Feeds, Step
from spectre.draft.tuning import TOP_TOKENS
from spectre.host import ForwardMode, ScheduleBatch
from spectre.plugin.batches import batch_on
from spectre.plugin.draft.ranks import Ranks
from spectre.plugin.draft.rows import DraftRows
from spectre.plugin.stopwatch import Stamp, has_queue, seconds_between, stamp
from spectre.plugin.uploads import Uploads, aligned_rows

_Ranking = tuple[torch.Tensor, torch.Tensor] | Exception  # tokens and their probabilities, or why not


def rank_tokens(logits: torch.Tensor, token_count: int, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The probabilities of the `top` tokens, and those tokens. Ids from `token_count` are padding."""
    if token_count < logits.shape[1]:
        logits = logits[:, :token_count]
    distribution = logits.softmax(dim=-1, dtype=torch.float32).nan_to_num_()
    return distribution.topk(top) if top > 1 else distribution.max(dim=-1, keepdim=True)


class DraftEngine:
    """A step's top tokens stay on the device, so the next one can be launched before they are read."""

    def __init__(self, scheduler: Any, pool: DraftRows, token_count: int, ranks: Ranks) -> None:
        self.pool = pool
        self.token_count = token_count
        self._scheduler = scheduler
        self._ranks = ranks
        self._table = scheduler.req_to_token_pool.req_to_token
        self._uploads = Uploads(self._table.device)
        self._device_module = scheduler.device_module
        self.lag = int(has_queue(scheduler.device_module))
        self._last_tokens = self._table.new_zeros((1, 1), dtype=torch.int64)
        # For each step in flight, its results and the ends of its time. Only rank 0 has and reads results.
        self._unread: deque[tuple[_Ranking | None, Stamp, Stamp]] = deque(maxlen=None if ranks.leads else 1)
        self._step_batch = self.new_batch(ForwardMode.DECODE)
        self.eager_steps = 0  # that replayed no graph

    def launch(self, feeds: Feeds, top: int, chunks: Sequence[Chunk] = ()) -> None:
        with self.on_forward_stream():
            if self._unread:  # FlashInfer would overwrite a plan that the device has yet to read.
                self._unread[-1][1].synchronize()
            # A gap after the step before is the host's, and counts. A wait behind a local batch does not.
            start = self._unread[-1][2] if self._unread else stamp(self._device_module)
            result = self._launch(self.step_batch(feeds, chunks))
            self.eager_steps += not result.can_run_cuda_graph
            self.rank(result.logits_output.next_token_logits, feeds, top, start)

    def read(self) -> Step:
        ranking, start, end = self._unread.popleft()
        if isinstance(ranking, Exception):
            raise ranking
        assert ranking is not None
        tokens, probabilities = ranking
        end.synchronize()
        return Step(tokens.tolist(), probabilities.numpy(), seconds_between(start, end))

    def abandon(self) -> None:
        """Their memory is about to be freed, and even a step that failed may have writes to it queued."""
        with self.on_forward_stream():
            stamp(self._device_module).synchronize()
        self._unread.clear()

    def step_batch(self, feeds: Feeds, chunks: Sequence[Chunk]) -> ScheduleBatch:
        """On the forward stream, just before its forward. The tokens of `chunks` only get their KV."""
        rows, positions, tokens, forks = feeds
        for row, start, chunk in chunks:
            rows, tokens = rows + [row] * len(chunk), tokens + chunk
            positions = [*positions, *range(start, start + len(chunk))]
        self.pool.forks.lay_out(forks)
        count, batch = len(rows), self._step_batch
        table = aligned_rows(5, count)
        table[:3, :count] = rows, positions, tokens
        table[3], (places, ranks) = table[1] + 1, np.divmod(np.maximum(~table[2], 0), TOP_TOKENS)
        table[4] = places * self._last_tokens.shape[1] + ranks
        on_host, on_device = torch.from_numpy(table[:, :count]), self._uploads.to_device(table)[:, :count]
        batch.req_pool_indices, columns, inputs, batch.seq_lens, sources = on_device.unbind()
        if min(tokens) < 0:
            if self._ranks.leads:
                inputs = torch.where(inputs < 0, self._last_tokens.take(sources), inputs)
            self._ranks.hand_out(inputs)
        batch.input_ids = inputs
        batch.out_cache_loc = self._table[batch.req_pool_indices, columns].to(torch.int64)
        batch.req_pool_indices_cpu, batch.multimodal_inputs = on_host[0], [None] * count
        batch.orig_seq_lens, batch.seq_lens_cpu = batch.seq_lens, on_host[3]
        batch.seq_lens_sum = sum(positions) + count
        self.pool.prepare(batch)
        return batch

    def rank(self, logits: torch.Tensor, feeds: Feeds, top: int, start: Stamp) -> Stamp:
        """At once, since the next replay of a graph overwrites them. Returns the step's end."""
        ranking = self._choose(logits[: len(feeds.rows)], feeds, top) if self._ranks.leads else None
        self.pool.forks.keep()
        self._unread.append((ranking, start, end := stamp(self._device_module)))
        return end

    def _choose(self, logits: torch.Tensor, feeds: Feeds, top: int) -> _Ranking:
        """An error waits for `read`, since no other rank has it and the forward that they shared is good."""
        try:
            if (sampling := self.pool.sampling).by_row:
                owners = {row: owner for row, owner, _, _ in feeds.forks}
                sampling.apply(
                    logits, [owners.get(row, row) for row in feeds.rows], feeds.rows, feeds.positions
                )
            probabilities, self._last_tokens = rank_tokens(logits, self.token_count, top)
            return self._last_tokens.to("cpu", non_blocking=True), probabilities.to("cpu", non_blocking=True)
        except Exception as error:
            self._last_tokens = self._last_tokens.new_zeros((len(logits), top))
            return error

    def prefill(self, chunks: list[Chunk]) -> float:
        with self.on_forward_stream():
            start = stamp(self._device_module)
            batch = self._prefill_batch(chunks)
            self.pool.prepare(batch)
            self._launch(batch)
            end = stamp(self._device_module)
        end.synchronize()
        return seconds_between(start, end)

    def _prefill_batch(self, chunks: list[Chunk]) -> ScheduleBatch:
        ends = aligned_rows(2, len(chunks))
        on_host = ends[:, : len(chunks)]
        on_host.T[:] = [(row, start + len(tokens)) for row, start, tokens in chunks]
        rows, lengths = self._uploads.to_device(ends)[:, : len(chunks)]
        slots = torch.cat([self._table[row, start : start + len(tokens)] for row, start, tokens in chunks])
        counts = [len(tokens) for _, _, tokens in chunks]
        return self.new_batch(
            ForwardMode.EXTEND,
            input_ids=self._uploads.to_device(np.concatenate([chunk[2] for chunk in chunks], dtype=np.int64)),
            out_cache_loc=slots.to(torch.int64),
            req_pool_indices=rows,
            req_pool_indices_cpu=torch.from_numpy(on_host[0]),
            seq_lens=lengths,
            orig_seq_lens=lengths,
            seq_lens_cpu=torch.from_numpy(on_host[1]),
            seq_lens_sum=int(on_host[1].sum()),
            multimodal_inputs=[None] * len(chunks),
            prefix_lens=[start for _, start, _ in chunks],
            extend_lens=counts,
            extend_logprob_start_lens=counts,
            extend_num_tokens=sum(counts),
        )

    def new_batch(self, mode: ForwardMode, **fields: Any) -> ScheduleBatch:
        return batch_on(self._scheduler, reqs=[], forward_mode=mode, **fields)

    def on_forward_stream(self) -> contextlib.AbstractContextManager[Any]:
        scheduler = self._scheduler
        if not scheduler.enable_overlap:
            return contextlib.nullcontext()
        # Graph buffers are shared with the local batch in flight, so queue up behind it.
        scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
        return scheduler.forward_stream_ctx

    def _launch(self, batch: ScheduleBatch) -> Any:
        worker = self._scheduler.tp_worker
        result = worker.forward_batch_generation(batch, is_verify=True)
        # Left set, the next eager local batch would take our finished event for its own fence.
        worker.model_runner.shared_read_done_event = None
        return result
