"""A pair's gain, from its transcripts and timings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean

from spectre.draft import tuning
from spectre.draft.engine import Limits
from spectre.plan.recording import draft_room, drafters_view
from spectre.plan.replay import Replay
from spectre.plan.server import Server
from spectre.plan.timing import Timings
from spectre.settings import Settings
from spectre.sim.machine import CPU_WIDTHS, GPU_WIDTHS, HOST_TIME, Machine, compact, verify_cost
from spectre.sim.pair import LIMITS
from spectre.sim.transcripts import Transcript, Transcripts

_RECURRENT_WIDTH = 4
CPU_TREES, CPU_TREE_BATCH = (2, 3, 4, 5, 6, 8, 12, 16), 4
GPU_TREES, GPU_TREE_TOKENS = (16, 32, 64), 128
_TREE_LAYER_SECONDS = 16e-6  # On a card, each layer attends a second time for a tree.


@dataclass(frozen=True)
class Prediction:
    concurrency: int
    batch: int  # the requests that one replica runs at once
    accepted_length: float
    speedup: float  # of decoding
    speedup_per_device: float
    speedup_with_prefill: float
    plain_tokens_per_second: float  # of one replica's decoding
    speedup_without_drafter: float  # from lookup alone
    speedup_in_trials: float  # as `spectre bench` measures it, with batches that drain


@dataclass(frozen=True)
class Pair:
    target: Server
    drafter: Server
    transcripts: Sequence[Transcript]

    @property
    def acceptance(self) -> float:
        return fmean(rank == 0 for transcript in self.transcripts for rank in transcript.ranks)

    @property
    def mean_tokens(self) -> float:
        """Of a request at its end."""
        return fmean(len(transcript.prompt) + len(transcript.reply) for transcript in self.transcripts)

    @property
    def mean_draft_tokens(self) -> float:
        """The same, as the drafter sees it."""
        return fmean(len(self.view(transcript)) + len(transcript.reply) for transcript in self.transcripts)

    @property
    def widths(self) -> tuple[int, ...]:
        if self.target.is_recurrent:
            return tuple(w for w in CPU_WIDTHS if w <= _RECURRENT_WIDTH) if self.target.is_cpu else (1, 2, 4)
        return CPU_WIDTHS if self.target.is_cpu else GPU_WIDTHS

    @property
    def draft_sequences(self) -> int:
        settings, rows = Settings("draft"), int(self.drafter.most_running * tuning.ROW_SHARE)
        if self.drafter.is_recurrent and (states := self.drafter.info.get("max_mamba_cache_size")):
            rows = min(rows, int(states * settings.kv_share) // tuning.STATE_COPIES)
        return min(settings.max_batch_size, max(1, rows))

    @property
    def draft_tokens(self) -> int:
        return int(self.drafter.pool_tokens * Settings("draft").kv_share)

    def tree_widths(self, batch: int) -> tuple[int, ...]:
        if not self.target.verifies_trees:
            return ()
        if self.target.is_cpu:
            return CPU_TREES if batch <= CPU_TREE_BATCH else ()
        return tuple(width for width in GPU_TREES if batch * width <= GPU_TREE_TOKENS)

    def view(self, transcript: Transcript) -> list[int]:
        return drafters_view(transcript.prompt, len(transcript.reply), draft_room(self.drafter))

    def batch_at(self, concurrency: int) -> int:
        fitting = max(1, int(self.target.pool_tokens / self.mean_tokens))
        return min(-(-concurrency // self.target.replicas), self.target.most_running, fitting)


def machine_of(pair: Pair, target: Timings, drafter: Timings, batch: int) -> Machine:
    rows, contexts = drafter.row_curve(), drafter.context_curve()
    # Rows beyond the batch are branches. The CPU's attention reads their shared prefix once.
    readers = batch if pair.drafter.is_cpu else LIMITS.step_rows
    machine = Machine(
        verify=cache(verify_cost(target.row_curve(), target.context_curve())),
        # The target is nearly always at work.
        step=cache(lambda count: (rows(count) + contexts(min(count, readers))) * drafter.slowdown),
        prefill=drafter.prefill,
        widths=pair.widths,
        interruptible=pair.drafter.is_cpu,
        is_ragged=pair.target.is_ragged,
        host=HOST_TIME,
        trees=cache(pair.tree_widths),
        tree_seconds=0
        if pair.target.is_cpu
        else _TREE_LAYER_SECONDS * pair.target.config.get("num_hidden_layers", 0),
    )
    return compact(machine) if machine.is_ragged and not pair.target.is_cpu else machine


def _limits(pair: Pair) -> Limits:
    """A script's prompts cannot be cut, so the share of KV grows by what a cut would save."""
    tokens = round(pair.draft_tokens * pair.mean_tokens / pair.mean_draft_tokens)
    rows = min(pair.drafter.most_running, LIMITS.step_rows)
    return LIMITS._replace(
        sequences=pair.draft_sequences, tokens=tokens, step_rows=rows, is_recurrent=pair.drafter.is_recurrent
    )


def predict(
    pair: Pair, target: Timings, drafter: Timings, concurrency: int, on_round: Callable[[], None]
) -> Prediction:
    batch, script = pair.batch_at(concurrency), Transcripts(pair.transcripts)
    machine = machine_of(pair, target, drafter, batch)
    replay_on = partial(Replay, script, prefill=target.prefill, batch=batch, on_round=on_round)
    replay = replay_on(machine, limits=_limits(pair))
    served = replay.sustained()
    if (stretch := 1 + (target.slowdown - 1) * served.drafter_duty) > 1:
        slowed = replace(machine, verify=lambda *shape: machine.verify(*shape) * stretch)
        replay = replay_on(slowed, limits=_limits(pair))
        served = replay.sustained()
    drafted, alone = served.seconds, replay_on(machine, limits=None).sustained().seconds
    plain, decoded = machine.plain_step(batch) / batch, sum(len(each.reply) - 1 for each in pair.transcripts)
    prefill = sum(target.prefill(len(each.prompt)) for each in pair.transcripts) / decoded
    target_share = pair.target.devices / (pair.target.devices + pair.drafter.devices)
    return Prediction(
        concurrency=concurrency,
        batch=batch,
        accepted_length=served.accepted_length,
        speedup=plain / drafted,
        speedup_per_device=plain / drafted * target_share,
        speedup_with_prefill=(plain + prefill) / (drafted + prefill),
        plain_tokens_per_second=1 / plain,
        speedup_without_drafter=plain / alone,
        speedup_in_trials=replay.gain_in_trials(machine.plain_step),
    )
