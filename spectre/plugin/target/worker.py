"""The speculative worker that SGLang's scheduler calls for each batch, on every tensor-parallel rank."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from spectre.host import (
    BaseSpecWorker,
    ChainSampler,
    GenerationBatchResult,
    get_exec,
    get_spec,
    uses_ssm_state,
)
from spectre.plugin import noise
from spectre.plugin.flags import settings_of
from spectre.plugin.target import adapters, outputs, recurrent
from spectre.plugin.target.backends import prefer_compact, refuse_unverifiable
from spectre.plugin.target.carry import Carry
from spectre.plugin.target.graph_budget import captured_widths, make_room_for_tree_logits, widest_tree
from spectre.plugin.target.lockstep import Lockstep
from spectre.plugin.target.ragged import pack, prepare_ragged
from spectre.plugin.target.sampling import sharing_noise
from spectre.plugin.target.trees import NO_DRAFT, Trees, move_path
from spectre.plugin.target.verify import (
    ChainInput,
    count_run,
    lay_out,
    prepare_decode,
    prepare_trees,
    prepare_verify,
)
from spectre.plugin.target.widths import Widths
from spectre.plugin.uploads import Uploads
from spectre.plugin.validation import check_sliding_window

if TYPE_CHECKING:
    from spectre.plugin.target.role import TargetRole


class SpectreWorker(BaseSpecWorker):
    """Only the first rank of an attention group has a `role`. The others follow it in `Lockstep`."""

    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        self._target_worker = target_worker
        self._draft_worker = None
        self._runner = target_worker.model_runner
        settings = settings_of(server_args)
        assert settings is not None
        self._lockstep = Lockstep()
        self._group = self._lockstep.group
        self._uploads = Uploads(self._runner.device)
        check_sliding_window(self._runner.sliding_window_size is not None, get_exec().kernel, get_spec())
        refuse_unverifiable(self._runner)
        adapters.keep_expert_buffers(self._runner.lora_manager)
        self._is_recurrent = uses_ssm_state(self._runner.model_config)
        self.widest: int = get_spec().speculative_num_draft_tokens
        outputs.make_room_for_routed_experts(self._runner, self.widest)
        self._captured, self._widest_tree = (
            captured_widths(self.widest, settings),
            widest_tree(server_args, settings),
        )
        if self._widest_tree:
            make_room_for_tree_logits(self._runner)
        self.role: TargetRole | None = None
        # SGLang's gauges read these two.
        self.speculative_num_draft_tokens = self.widest
        self.speculative_num_steps = self.widest - 1

    def init_attention_backends(self) -> None:
        prefer_compact(self._runner)

    def init_cuda_graphs(self) -> None:
        self.widths = Widths(self._runner, self._captured, self._widest_tree)
        noise.compile_hash(self._runner.model_config.vocab_size, self._runner.device)
        self._runner._spectre_widths = self.widths
        self._runner.req_to_token_pool._spectre_tree_room = self.widths.trees

    def forward_batch_generation(
        self, batch: Any, on_publish: Callable[[torch.Tensor], None] | None = None, **_: Any
    ) -> GenerationBatchResult:
        mode = batch.forward_mode
        run = self._idle if mode.is_idle() else self._serve_round if mode.is_decode() else self._prefill
        result = run(batch)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    def run_round(
        self, batch: Any, candidates: np.ndarray, parents: np.ndarray | None = None
    ) -> GenerationBatchResult:
        """A round of trees has the column of each candidate's parent."""
        trees = None if parents is None else Trees(candidates, parents, self._uploads)
        with self.widths.using(width := candidates.shape[1], trees is not None):
            return self._verify(batch, candidates, trees) if width > 1 else self._decode(batch, candidates)

    def _prefill(self, batch: Any) -> GenerationBatchResult:
        if self.role is not None:
            self.role.before_prefill(batch)
        self.sampler.open(batch)
        with sharing_noise(self._runner, batch):
            result = self._target_worker.forward_batch_generation(batch)
        if self._group.world_size > 1:
            self._group.broadcast(result.next_token_ids, src=0)
        if self.role is not None:
            self.role.after_prefill(batch, result.next_token_ids)
            outputs.stop_drafting_if_customized(result.logits_output, self.role)
        result.new_seq_lens = batch.seq_lens
        result.next_draft_input = Carry(result.next_token_ids.to(torch.int64), batch.seq_lens_cpu)
        return result

    def _serve_round(self, batch: Any) -> GenerationBatchResult:
        if batch.spec_info.arrivals:
            self._adopt(batch)
        candidates, *parents = self._candidates(batch)
        width = candidates.shape[1]
        self.speculative_num_draft_tokens, self.speculative_num_steps = width, width - 1
        result = self.run_round(batch, candidates, *parents)
        if self.role is not None:
            self.role.after_verify(result)
        result.cap_lens = torch.from_numpy((candidates != NO_DRAFT).sum(axis=1))
        result.speculative_num_draft_tokens = width
        return result

    def _idle(self, batch: Any) -> GenerationBatchResult:
        """Under DP attention, a group without requests still runs its share of the others' experts."""
        width = 1 if batch.is_extend_in_batch else self._candidates(batch).shape[2]
        nothing = batch.seq_lens
        batch.spec_info = ChainInput(width, nothing, nothing) if width > 1 else None
        with contextlib.nullcontext() if batch.is_extend_in_batch else self.widths.using(width):
            result = self._target_worker.forward_batch_generation(batch, is_verify=True)
        result.next_token_ids = result.new_seq_lens = nothing
        result.next_draft_input = Carry(nothing)
        return result

    def _candidates(self, batch: Any) -> np.ndarray:
        most_cells = max(self.widest, 2 * max(self.widths.trees.offered, default=0))
        return self._lockstep.candidates(self.role, batch.reqs, most_cells)

    def _adopt(self, batch: Any) -> None:
        """Some may have ended with their first token."""
        arrivals = set(batch.spec_info.arrivals)
        reqs = [req for req in batch.reqs if req in arrivals]
        self.sampler.adopt(reqs)
        if self.role is not None:
            self.role.introduce(reqs)

    def _decode(self, batch: Any, candidates: np.ndarray) -> GenerationBatchResult:
        result = self._forward(batch, candidates, prepare_decode(batch))
        result.new_seq_lens = batch.seq_lens
        result.next_draft_input = Carry(result.next_token_ids, batch.seq_lens_cpu)
        return result

    def _verify(self, batch: Any, candidates: np.ndarray, trees: Trees | None) -> GenerationBatchResult:
        width, room = candidates.shape[1], self.widths.trees
        if trees is not None and not self.widths.has_ragged_trees:
            cells = room.largest_batches[width] * width * room.longest
            prepare_trees(batch, candidates, trees, cells, self._uploads)
            result = self._forward(batch, candidates, batch.spec_info.positions, trees)
        elif self.widths.is_ragged:
            needed = int(np.count_nonzero(candidates != NO_DRAFT))
            rows = self.widths.rows_to_run(len(candidates), needed)
            widest = max(self.widths.holding(width), width)
            packing = prepare_ragged(
                batch, pack(candidates, rows - needed, widest), rows, widest, self._uploads, trees
            )
            drafts = trees or packing.drafts.view(candidates.shape)
            result = self._forward(batch, candidates, batch.spec_info.positions, drafts, packing.spread)
        else:
            tokens, drafts = self._uploads.to_device(lay_out(candidates)).unbind()
            result = self._forward(batch, candidates, prepare_verify(batch, tokens), drafts)
        if self._is_recurrent:
            recurrent.commit_states(self._target_worker, batch, result.accept_lens, width)
        result.new_seq_lens = batch.seq_lens + result.accept_lens
        bonus = result.next_token_ids.view(candidates.shape).gather(1, result.accept_lens[:, None] - 1)
        result.next_draft_input = Carry(bonus.view(-1))
        return result

    def _forward(
        self,
        batch: Any,
        candidates: np.ndarray,
        positions: torch.Tensor,
        drafts: torch.Tensor | Trees | None = None,
        spread: torch.Tensor | None = None,
    ) -> GenerationBatchResult:
        """`spread` gives each candidate's row of a ragged forward, so that what follows sees one width."""
        shape, fed = candidates.shape, batch.input_ids
        if self._is_recurrent:
            recurrent.plan_snapshots(batch)
        result = self._target_worker.forward_batch_generation(batch, is_verify=True)
        output = result.logits_output
        if batch.return_hidden_states:
            outputs.keep_hidden_states(output, spread)
        if spread is not None:
            output.next_token_logits = output.next_token_logits.index_select(0, spread)
            positions = positions.index_select(0, spread)
        chains = (fed if spread is None else fed.index_select(0, spread)).view(shape)
        trees = drafts if isinstance(drafts, Trees) else None
        sampled = self.sampler.sample(batch, output, candidates, chains, positions, trees)
        if self._group.world_size > 1:
            self._group.broadcast(sampled, src=0)
        if isinstance(drafts, Trees):
            # From here on, the accepted path is a chain like any other.
            path, result.accept_lens = drafts.follow(sampled)
            chains, sampled = chains.gather(1, path), sampled.gather(1, path)
            slots = batch.out_cache_loc if spread is None else batch.out_cache_loc.index_select(0, spread)
            move_path(self._runner.token_to_kv_pool, slots.view(shape), path, self.widths.has_ragged_trees)
            outputs.keep_path(batch, output, path)
        else:
            result.accept_lens = (
                torch.ones_like(batch.seq_lens) if drafts is None else count_run(sampled, drafts)
            )
        result.next_token_ids = sampled.view(-1)
        self.sampler.commit(batch, chains, sampled, result.accept_lens)
        # Made on the forward stream and read on others, so they must outlive this call.
        result.extra_keep_alive_refs = [batch.spec_info, batch.out_cache_loc, fed]
        return result

    @functools.cached_property
    def sampler(self) -> Any:
        """Made at the first forward, so that its tables belong to the forward's stream."""
        return ChainSampler(self._runner, self._uploads)


def recapture_every_width(original: Callable[[Any], None], runner: Any) -> None:
    with runner._spectre_widths.recapturing():
        original(runner)
