"""What every rank of a drafter has: its part of the draft KV, and the forwards that fill it."""

from __future__ import annotations

from typing import Any

from spectre.draft.engine import Limits
from spectre.host import get_parallel, uses_ssm_state
from spectre.plugin import noise
from spectre.plugin.draft.engine import DraftEngine
from spectre.plugin.draft.local_needs import LocalNeeds
from spectre.plugin.draft.mixer import BatchMixer
from spectre.plugin.draft.ranks import Ranks
from spectre.plugin.draft.recurrent import RecurrentNeeds, RecurrentRows
from spectre.plugin.draft.rows import DraftRows
from spectre.settings import Settings


class DraftWorker:
    def __init__(self, scheduler: Any, settings: Settings, token_count: int) -> None:
        vocab_size = scheduler.model_config.vocab_size
        is_recurrent = uses_ssm_state(scheduler.model_config)
        self.ranks = ranks = Ranks(get_parallel().tp_group)
        self.needs = (RecurrentNeeds if is_recurrent else LocalNeeds)(scheduler)
        self.rows = (RecurrentRows if is_recurrent else DraftRows)(scheduler, self.needs)
        self.limits = _limits(scheduler, settings, self.rows)
        engine = DraftEngine(scheduler, self.rows, min(token_count, vocab_size), ranks)
        noise.compile_hash(vocab_size, scheduler.device)
        self.mixer = BatchMixer(scheduler, engine, self.limits.step_rows, ranks)
        # For rank 0's decisions: a call on these is made on every rank.
        self.all_engines: DraftEngine = ranks.share("engine", engine, pool=ranks.share("pool", self.rows))
        self.all_mixers: BatchMixer = ranks.share("mixer", self.mixer)

    @property
    def block_slots(self) -> int:
        """Those that SGLang's leak checks find in no row's record."""
        return self.rows.blocks.held + self.rows.forks.held


def _limits(scheduler: Any, settings: Settings, pool: DraftRows) -> Limits:
    rows, block = scheduler.req_to_token_pool.size, pool.blocks.size
    # A step beyond the largest graph would run eagerly. Without graphs, backends size buffers by the pool.
    graph_rows = getattr(scheduler.tp_worker.model_runner.decode_cuda_graph_runner, "max_bs", rows)
    tokens = int(scheduler.max_total_num_tokens * settings.kv_share) // block * block
    chunk = scheduler.chunked_prefill_size or 0
    return Limits(
        sequences=min(settings.max_batch_size, max(1, pool.most_rows(settings.kv_share))),
        tokens=max(tokens, 1),
        length=max(min(scheduler.model_config.context_len // block * block, tokens), 1),
        step_rows=min(rows, graph_rows),
        chunk=chunk if chunk > 0 else scheduler.max_prefill_tokens,
        block=block,
        page=scheduler.page_size,
        is_recurrent=pool.is_recurrent,
        can_branch=pool.can_copy,
    )
