"""Runs draft forwards on the server's own model."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from spectre.draft.engine import Feeds, Step
from spectre.host import ForwardMode, ScheduleBatch
from spectre.plugin.batches import batch_on
from spectre.plugin.draft.rows import DraftRows
from spectre.plugin.stopwatch import Stamp, seconds_between, stamp
from spectre.plugin.uploads import Uploads, aligned_rows
from spectre.settings import MAX_WIDTH

_Column = tuple[torch.Tensor, torch.Tensor]  # a step's best tokens, and their chances


def rank_tokens(logits: torch.Tensor, token_count: int, top: int) -> tuple[torch.Tensor, ...]:
    """The best tokens and their chances, then the `top` ones likewise. Ids from `token_count` are padding."""
    if token_count < logits.shape[1]:
        logits = logits[:, :token_count]
    distribution = logits.softmax(dim=-1).nan_to_num_()
    if not top:
        return distribution.max(dim=-1)[::-1]
    chances, tokens = distribution.topk(top)
    return tokens[:, 0], chances[:, 0], tokens, chances


class DeviceChain:
    """Each step's input is the last one's output, and never leaves the device. Use it on the forward stream.

    `extra` feeds follow the first step's own, and only get their KV.
    """

    def __init__(self, engine: DraftEngine, feeds: Feeds, top: int, lanes: list[int], extra: Feeds) -> None:
        self._token_count = engine.token_count
        self._top, self._ranked_rows = top, len(feeds.rows)
        self._first = Feeds(*(own + more for own, more in zip(feeds, extra, strict=True)))
        self._lanes = lanes
        self._pool, self._sampling = engine.pool, engine.pool.sampling
        self._batches = self._launch_order(engine)
        self._columns: list[_Column] = []
        self._tops: list[torch.Tensor] = []
        self.spans: list[tuple[Stamp, Stamp]] = []  # of each step that has been launched

    @property
    def next_rows(self) -> int:
        return len(self._lanes if self.spans else self._first.rows)

    def next_batch(self) -> ScheduleBatch:
        batch = next(self._batches)
        self._pool.prepare(batch)
        return batch

    def rank(self, logits: torch.Tensor) -> None:
        """At once, since the next replay of a graph overwrites them."""
        if self._sampling.by_row:
            (rows, positions, _), step = self._first, len(self._columns)
            lanes = self._lanes if step else range(self._ranked_rows)
            rows = [rows[i] for i in lanes]
            owners = [self._pool.parent_of.get(row, row) for row in rows]
            self._sampling.apply(logits, owners, rows, [positions[i] + step for i in lanes])
        if self._columns:
            best, chances = rank_tokens(logits, self._token_count, 0)
        else:
            best, chances, *self._tops = rank_tokens(
                logits[: self._ranked_rows], self._token_count, self._top
            )
        self._columns.append((best, chances))

    def read(self) -> list[Step]:
        """Waits for the device."""
        # One copy for both: a float64 holds any token id exactly.
        best, chances = torch.stack(
            [torch.cat(p).double() for p in zip(*self._columns, strict=True)]
        ).tolist()
        on_host = map(int, best), iter(chances)
        tops = [part.tolist() for part in self._tops] or [[], []]
        self.spans[-1][1].synchronize()  # With no row to copy, nothing has waited yet.
        steps = []
        for (column, _), span in zip(self._columns, self.spans, strict=True):
            drafts, odds = (list(itertools.islice(values, len(column))) for values in on_host)
            steps.append(Step(drafts, odds, tops[0], tops[1], seconds_between(*span)))
            tops = [[], []]
        return steps

    def _launch_order(self, engine: DraftEngine) -> Iterator[ScheduleBatch]:
        (rows, positions, tokens), lanes = self._first, self._lanes
        batch = next(engine.step_batches(rows, positions, 1))
        batch.input_ids = engine.upload(tokens)
        yield batch
        rows, positions = [rows[lane] for lane in lanes], [positions[lane] + 1 for lane in lanes]
        best = self._columns[0][0][engine.upload(lanes)]
        for batch in engine.step_batches(rows, positions, MAX_WIDTH - 1):
            batch.input_ids = best
            yield batch
            best = self._columns[-1][0]


class DraftEngine:
    """`decode` and `prefill` end with a wait for the device, so nothing of theirs is in flight afterwards."""

    def __init__(self, scheduler: Any, pool: DraftRows, token_count: int) -> None:
        self.pool = pool
        self.token_count = token_count
        self._scheduler = scheduler
        self._table = scheduler.req_to_token_pool.req_to_token
        self._uploads = Uploads(self._table.device)
        self._device_module = scheduler.device_module
        self._last_column = self._table.shape[1] - 1
        self._step_batch = self.new_batch(ForwardMode.DECODE)
        self.eager_steps = 0  # that replayed no graph

    @property
    def records(self) -> dict[str, Any]:
        """What SGLang's leak checks must count as held."""
        return self.pool.records

    def decode(self, feeds: Feeds, top: int, lanes: list[int], goes_on: Callable[[int], bool]) -> list[Step]:
        chain = DeviceChain(self, feeds, top, lanes, Feeds([], [], []))
        with self.on_forward_stream():
            self.run_step(chain)
            while len(chain.spans) < MAX_WIDTH:
                # One step ahead keeps the device busy. Any further, a newer ask would wait longer, and
                # FlashInfer would overwrite a plan that the device has yet to read.
                chain.spans[-1][0].synchronize()
                if not goes_on(len(chain.spans)):
                    break
                self.run_step(chain)
            return chain.read()

    def run_step(self, chain: DeviceChain) -> None:
        """Launches the chain's next step in a forward of its own."""
        start = chain.spans[-1][1] if chain.spans else stamp(self._device_module)
        result = self._launch(chain.next_batch())
        self.eager_steps += not result.can_run_cuda_graph
        chain.rank(result.logits_output.next_token_logits)
        chain.spans.append((start, stamp(self._device_module)))

    def upload(self, numbers: list[int]) -> torch.Tensor:
        return self._uploads.to_device(np.array(numbers, dtype=np.int64))

    def step_batches(self, rows: list[int], positions: list[int], steps: int) -> Iterator[ScheduleBatch]:
        """The batch of each of `steps` steps in turn, from one transfer."""
        count, batch = len(rows), self._step_batch
        table = aligned_rows(1 + steps, count)
        table[0, :count] = rows
        # Steps past the end of the context are never asked for.
        table[1:, :count] = np.minimum(np.add.outer(range(steps), positions), self._last_column)
        table[1:] += 1
        on_host, on_device = torch.from_numpy(table[:, :count]), self._uploads.to_device(table)
        slots = self._table[on_device[0], on_device[1:] - 1].to(torch.int64)
        batch.req_pool_indices, batch.req_pool_indices_cpu = on_device[0, :count], on_host[0]
        batch.multimodal_inputs = [None] * count
        for step, total in enumerate(table[1:, :count].sum(axis=1).tolist()):
            batch.out_cache_loc = slots[step, :count]
            batch.seq_lens = batch.orig_seq_lens = on_device[1 + step, :count]
            batch.seq_lens_cpu, batch.seq_lens_sum = on_host[1 + step], total
            yield batch

    def prefill(self, chunks: list[tuple[int, int, list[int]]]) -> float:
        with self.on_forward_stream():
            start = stamp(self._device_module)
            batch = self._prefill_batch(chunks)
            self.pool.prepare(batch)
            self._launch(batch)
            end = stamp(self._device_module)
        end.synchronize()
        return seconds_between(start, end)

    def _prefill_batch(self, chunks: list[tuple[int, int, list[int]]]) -> ScheduleBatch:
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
