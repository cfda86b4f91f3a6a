"""Runs a few fixed texts through the worker's own rounds, before the scheduler's loop, for their logits."""

from __future__ import annotations

import copy
import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from spectre.host import Req, SamplingParams, get_alloc_reserve_per_decode
from spectre.plugin.batches import batch_on
from spectre.plugin.target.carry import Carry
from spectre.plugin.target.trees import NO_DRAFT

# Real text, since a model is far noisier on random tokens. Each has the length of its prompt.
_TEXTS = (
    (
        21,
        "The ferry left the harbour an hour late, because fog lay over the channel and the pilot was ill. ",
    ),
    (5, "To find the area of a triangle, multiply its base by its height and divide the product by two. "),
    (12, "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"),
)
_MOST_PROMPT_TOKENS = 2048  # SGLang always leaves memory for a forward of this size.


class Step(NamedTuple):
    """One round. Each request has some right drafts, and wrong ones after them or, in a tree, among them."""

    width: int
    right: Sequence[int]
    wrong: Sequence[int]
    is_tree: bool = False


class NoRoomError(Exception):
    """The context or the KV pool is too small for a tree of this width."""


class Row(NamedTuple):
    """The logits after one token that the round kept."""

    request: int
    position: int
    step: int
    is_last_of_width: bool
    logits: torch.Tensor


class Probes:
    """It stands in for the sampler too. The texts decide what is accepted, so a near tie changes nothing."""

    def __init__(self, scheduler: Any, tokenizer: Any, reply_tokens: int) -> None:
        self._scheduler, self._worker = scheduler, scheduler.draft_worker
        self._starts = _prompt_lengths(scheduler, reply_tokens + get_alloc_reserve_per_decode())
        self._texts, self._vocab_size = [], scheduler.model_config.vocab_size
        for start, (_, text) in zip(self._starts, _TEXTS, strict=False):
            tokens = itertools.cycle(tokenizer.encode(text))
            self._texts.append(list(itertools.islice(tokens, start + reply_tokens + self._worker.widest)))
        self._samples = self._logits = torch.empty(0)

    @property
    def count(self) -> int:
        return len(self._texts)

    def run(self, steps: Sequence[Step], prefilled: int = 0, most: int | None = None) -> list[Row]:
        """Up to `most` texts. `prefilled` more tokens of each count as its prompt."""
        scheduler, rows = self._scheduler, []
        self._worker.sampler = self
        try:
            batch = self._prefill([start + prefilled for start in self._starts[:most]])
            for index, step in enumerate(steps):
                rows += self._run_round(batch, step, index)
            return rows
        finally:
            del self._worker.sampler
            scheduler.tp_worker.model_runner.shared_read_done_event = None
            # Nothing else is in the pools yet, and a forward that failed may have left them in any state.
            scheduler.req_to_token_pool.clear()
            scheduler.token_to_kv_pool_allocator.clear()

    def sample(self, _batch: Any, output: Any, *_: Any) -> torch.Tensor:
        self._logits = output.next_token_logits.to("cpu", torch.float32, copy=True)
        return self._samples

    def commit(self, *_: Any) -> None:
        """Probes have no penalties."""

    def _prefill(self, lengths: list[int]) -> Any:
        scheduler, reqs = self._scheduler, []
        for index, (text, length) in enumerate(zip(self._texts, lengths, strict=False)):
            params = SamplingParams(temperature=0, max_new_tokens=len(text))
            req = Req(f"spectre-probe-{index}", "", array("q", text[:length]), params)
            req.full_untruncated_fill_ids, req.extend_end = req.origin_input_ids, length
            req.logprob_start_len = -1
            reqs.append(req)
        batch = batch_on(scheduler, reqs=reqs)
        batch.prepare_for_extend()
        self._share_sizes(batch)
        batch.input_ids, batch.prefill_input_ids_cpu = batch.prefill_input_ids_cpu.to(batch.device), None
        scheduler.tp_worker.forward_batch_generation(copy.copy(batch), is_verify=True)
        following = [text[length] for text, length in zip(self._texts, lengths, strict=False)]
        batch.spec_info = Carry(torch.tensor(following, device=batch.device), batch.seq_lens_cpu)
        return batch

    def _run_round(self, batch: Any, step: Step, index: int) -> list[Row]:
        lengths, width = batch.seq_lens.tolist(), step.width
        candidates, parents, depths = np.zeros((3, len(lengths), width), np.int64)
        samples, paths = np.empty_like(candidates), []
        for request, (text, at) in enumerate(zip(self._texts, lengths, strict=False)):
            right, nodes = step.right[request], step.right[request] + step.wrong[request]
            # A tree's right drafts are spread out up to its last column, so every one has to be moved.
            paths.append(
                [0, *(depth * (nodes if step.is_tree else right) // right for depth in range(1, right + 1))]
            )
            for column in range(1, nodes + 1):
                is_right, fork = column in paths[-1], max(each for each in paths[-1] if each < column)
                parent = fork if is_right or (step.is_tree and column % 3) else column - 1
                parents[request, column], depths[request, column] = parent, depths[request, parent] + 1
                token = text[at + depths[request, column]]
                candidates[request, column] = token if is_right else (token + column) % self._vocab_size
            candidates[request, 1 + nodes :] = NO_DRAFT
            samples[request] = [text[at + depth + 1] for depth in depths[request]]
        self._samples = torch.tensor(samples, device=batch.device)
        batch.prepare_for_decode()
        self._share_sizes(batch)
        if step.is_tree and width not in self._worker.widths.trees.offered:
            raise NoRoomError
        # As in the scheduler, what a forward changes in the batch is thrown away.
        result = self._worker.run_round(copy.copy(batch), candidates, parents if step.is_tree else None)
        batch.spec_info, batch.seq_lens = result.next_draft_input, result.new_seq_lens
        self._pass_on_lengths(batch)
        logits = self._logits.view(len(lengths), width, -1)
        return [
            Row(request, length + depth, index, 0 < column == width - 1, logits[request, column])
            for request, (length, path) in enumerate(zip(lengths, paths, strict=True))
            for depth, column in enumerate(path)
        ]

    def _share_sizes(self, batch: Any) -> None:
        """Ranks that exchange their rows, as under DP attention, must first learn how many each has."""
        self._scheduler.dp_attn_adapter.maybe_prepare_mlp_sync_batch(batch)

    def _pass_on_lengths(self, batch: Any) -> None:
        lengths, scheduler = batch.seq_lens.cpu(), self._scheduler
        for req, length in zip(batch.reqs, lengths.tolist(), strict=True):
            req.kv.kv_committed_len = length
        batch.seq_lens_cpu, batch.seq_lens_sum = lengths, int(lengths.sum())
        # Under overlap, a backend that can do without the host's lengths gets none after a verify.
        does_without = scheduler.enable_overlap and not scheduler.future_map.needs_cpu_seq_lens
        if does_without and batch.spec_info.lengths is None:
            batch.seq_lens_cpu = batch.seq_lens_sum = None


def _prompt_lengths(scheduler: Any, growth: int) -> list[int]:
    """Of as many as the server has room for. The first passes the model's window, if one prefill can."""
    longest = min(scheduler.max_req_len, scheduler.draft_worker.widths.longest_sequence) - growth
    pool, ahead = scheduler.token_to_kv_pool_allocator.available_size(), growth + scheduler.page_size
    lengths = [min(length, longest) for length, _ in _TEXTS][: scheduler.max_running_requests]
    while lengths and (longest < 1 or sum(lengths) + len(lengths) * ahead > pool):
        lengths.pop()
    chunk = max(scheduler.chunked_prefill_size or 0, 0) or _MOST_PROMPT_TOKENS
    # A prefill also takes a part of each reply, and the routed experts' buffer holds only a chunk.
    room = min(chunk, _MOST_PROMPT_TOKENS, pool) - len(lengths) * ahead - sum(lengths[1:])
    window = scheduler.tp_worker.model_runner.sliding_window_size or 0
    if lengths and (past_window := min(2 * window, room, longest)) > max(window, lengths[0]):
        lengths[0] = past_window
    return lengths
