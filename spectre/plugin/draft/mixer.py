"""Runs a draft step in the forward of the server's own decode batch."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from spectre.draft.engine import Chunk, Feeds, Timing
from spectre.host import CaptureHiddenMode, ForwardBatch, ForwardMode, get_exec
from spectre.plugin.draft import adapters
from spectre.plugin.draft.engine import DraftEngine
from spectre.plugin.draft.ranks import Ranks
from spectre.plugin.stopwatch import Stamp, has_queue, seconds_between, stamp


class BatchMixer:
    """Our rows go last, in a batch of our own. SGLang gets its rows' logits, and samples them as ever.

    Nothing here waits for the device, so the overlap scheduler keeps its lead.
    """

    def __init__(self, scheduler: Any, engine: DraftEngine, step_rows: int, ranks: Ranks) -> None:
        self._scheduler = scheduler
        self._engine = engine
        self._step_rows = step_rows
        self._ranks = ranks
        self._adapters = scheduler.tp_worker.model_runner.lora_manager
        self._merged = engine.new_batch(ForwardMode.DECODE)
        features = get_exec().features
        # These record every row of a forward for its requests.
        records_rows = features.enable_return_routed_experts or features.enable_return_indexer_topk
        # A forward that failed would have moved the users' recurrent states on, and could not run again.
        self._is_possible = not (records_rows or engine.pool.is_recurrent)
        self._was_plain = True  # the last decode batch, which the next will be much like
        self._extra_rows = 0  # that it had beyond one a request, as beams do
        self._step: tuple[Feeds, int, list[Chunk]] | None = None
        self._failure: Exception | None = None
        self._spans: deque[tuple[int, int, Stamp, Stamp]] = deque()  # a Timing's counts, then its ends
        self._in_flight = int(has_queue(scheduler.device_module))
        # Mixed chunks share their budget with the decoding requests, which could leave a prompt none.
        self._full_chunk = None if scheduler.is_mixed_chunk else scheduler.chunked_prefill_size
        self.spare_tokens = 0
        self.decodes = self.prefills = self.is_mid_prompt = self.holds_prefill = False

    def update(self, running_batch: Any, last_batch: Any) -> None:
        """Foresees the next batch. It raises what `forward` caught, since only now can we recover."""
        if failure := self._failure:
            self._failure = None
            raise failure
        scheduler, requests = self._scheduler, len(running_batch.reqs)
        if last_batch and last_batch is not running_batch and last_batch.forward_mode.is_extend():
            requests += len(last_batch.reqs) - (last_batch.chunked_req is not None)
        if not requests:
            self._was_plain, self._extra_rows = True, 0
        spare_tokens = self._step_rows - requests - self._extra_rows
        self.spare_tokens = max(0, spare_tokens) if self._is_possible and self._was_plain else 0
        self.decodes = requests > 0
        self.is_mid_prompt = scheduler.chunked_req is not None
        self.prefills = self.is_mid_prompt or bool(scheduler.waiting_queue)

    def take_timings(self) -> list[Timing]:
        """The scheduler has the results of every batch but the last, so this does not wait."""
        timings = []
        while len(self._spans) > self._in_flight:
            prompt_tokens, rows, start, end = self._spans.popleft()
            end.synchronize()
            timings.append(Timing(prompt_tokens, rows, seconds_between(start, end)))
        return timings

    def limit_prefill(self, tokens: int) -> None:
        scheduler, full = self._scheduler, self._full_chunk
        if full:
            # SGLang rounds a chunk down to these, and a prompt whose chunk came to nothing would never start.
            unit = math.lcm(scheduler.page_size, scheduler.truncation_align_size or 1)
            scheduler.chunked_prefill_size = min(full, max(unit, tokens // unit * unit)) if tokens else full

    def hold_prefill(self, holds: bool) -> None:
        """Whether the next batch must be a decode, though a prefill waits."""
        self.holds_prefill = holds

    @property
    def is_waiting(self) -> bool:
        return self._step is not None

    def add_step(self, feeds: Feeds, top: int, chunks: list[Chunk]) -> None:
        self._step = feeds, top, chunks

    def run_alone(self) -> None:
        step, self._step = self._step, None
        assert step is not None
        self._engine.launch(*step)

    def abandon(self) -> None:
        self._step = None

    def forward(self, run: Callable[[Any], Any], forward_batch: Any) -> Any:
        """Stands in for the model runner's forward of a local batch, on its stream."""
        step, device, prompt_tokens = self._step, self._scheduler.device_module, 0
        if forward_batch.forward_mode.is_decode():
            count, has_room = (
                forward_batch.batch_size,
                adapters.has_room_for_base(self._adapters, forward_batch),
            )
            self._was_plain = has_room and _is_plain(forward_batch)
            self._extra_rows = count - len(forward_batch.rids)
            rows = len(step[0].rows) + sum(len(chunk[2]) for chunk in step[2]) if step else 0
            if step and self._was_plain and count + rows <= self._step_rows:
                self._step = None
                try:
                    with (
                        self._ranks.failing_together(),
                        adapters.after_rows_of(self._adapters, forward_batch),
                    ):
                        return self._run_mixed(run, forward_batch, *step)
                except Exception as error:
                    # A decode writes the same KV each time that it runs, so the batch can run again alone.
                    self._failure = error
        else:
            prompt_tokens = len(forward_batch.input_ids)
        start = stamp(device)
        output = run(forward_batch)
        self._spans.append((prompt_tokens, 0, start, stamp(device)))
        return output

    def _run_mixed(
        self, run: Callable[[Any], Any], forward_batch: Any, feeds: Feeds, top: int, chunks: list[Chunk]
    ) -> Any:
        scheduler, merged, count = self._scheduler, self._merged, forward_batch.batch_size
        start, ours = stamp(scheduler.device_module), self._engine.step_batch(feeds, chunks)
        merged.input_ids = torch.cat((forward_batch.input_ids, ours.input_ids))
        merged.req_pool_indices = torch.cat((forward_batch.req_pool_indices, ours.req_pool_indices))
        merged.out_cache_loc = torch.cat((forward_batch.out_cache_loc, ours.out_cache_loc))
        merged.seq_lens = merged.orig_seq_lens = torch.cat((forward_batch.seq_lens, ours.seq_lens))
        merged.seq_lens_cpu = torch.cat((forward_batch.seq_lens_cpu, ours.seq_lens_cpu))
        merged.seq_lens_sum = forward_batch.seq_lens_sum + ours.seq_lens_sum
        merged.multimodal_inputs = (forward_batch.mm_inputs or [None] * count) + ours.multimodal_inputs
        runner = scheduler.tp_worker.model_runner
        output = run(ForwardBatch.init_new(merged, runner, return_hidden_states_before_norm=False))
        logits = output.logits_output.next_token_logits
        self._spans.append(
            (0, len(ours.input_ids), start, self._engine.rank(logits[count:], feeds, top, start))
        )
        self._engine.eager_steps += not output.can_run_graph
        output.logits_output = replace(output.logits_output, next_token_logits=logits[:count])
        return output


def _is_plain(forward_batch: Any) -> bool:
    """Whether its forward takes only token ids, and gives only logits."""
    embeddings = forward_batch.input_embeds, forward_batch.replace_embeds
    histories = forward_batch.ngram_embedding_info, forward_batch.engram_history
    return (
        forward_batch.capture_hidden_mode == CaptureHiddenMode.NULL
        and forward_batch.seq_lens_cpu is not None
        and all(extra is None for extra in (*embeddings, *histories))
    )
