"""A pair's gain and its range, from its recordings and the two cost models."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean

from spectre.plan.recording import Recording
from spectre.plan.replay import Replay, Served
from spectre.plan.server import Server
from spectre.plan.timing import PASSES, seconds_of
from spectre.policy.cost import CostModel, Shape
from spectre.sim.machine import HOST_DOUBT, HOST_TIME, Machine, compact
from spectre.sim.pair import LIMITS
from spectre.sim.transcripts import Transcripts

_DEVIATIONS = 2  # to each end of a range, which should then hold 19 gains of 20
_REPLY_SPREAD = 0.3  # Replies differ by about so much in their gain. That counts as one more of them.
_TREE_LAYER_SECONDS = 16e-6  # On a card, each layer attends a second time for a tree.


@dataclass(frozen=True)
class Prediction:
    """Speed-ups are of decoding, against the target as it runs today."""

    concurrency: int
    batch: int  # the requests that one replica runs at once
    accepted_length: float
    speedup: float
    speedup_low: float
    speedup_high: float
    speedup_per_device: float
    speedup_with_prefill: float
    speedup_without_drafter: float  # from lookup alone
    speedup_without_drafter_low: float
    speedup_in_trials: float  # as `spectre bench` measures it, with batches that drain
    tokens_per_second_today: float  # of one replica's decoding
    doubts: dict[str, float]  # how far each cause would take an end of the range, as a logarithm


@dataclass(frozen=True)
class Pair:
    target: Server
    drafter: Server
    recordings: Sequence[Recording]
    verifies: CostModel  # of the target's steps
    drafts: CostModel

    @cached_property
    def tokens(self) -> int:
        return sum(len(each.reply) for each in self.recordings)

    @property
    def acceptance(self) -> float:
        return fmean(rank == 0 for each in self.recordings for rank in each.ranks)

    @cached_property
    def accepted_length_today(self) -> float:
        return (self.tokens - len(self.recordings)) / sum(each.steps for each in self.recordings)

    @cached_property
    def length(self) -> float:
        """Of a request at its end."""
        return fmean(len(each.prompt) + len(each.reply) for each in self.recordings)

    @cached_property
    def seen_length(self) -> float:
        """The same, as the drafter sees it."""
        return fmean(len(each.seen) for each in self.recordings)

    def batch_at(self, concurrency: int) -> int:
        fitting = max(1, int(self.target.pool_tokens / self.length))
        return min(-(-concurrency // self.target.replicas), self.target.most_running, fitting)

    def drafters_for(self, batch: int) -> int:
        """The drafter's replicas that one of the target's keeps busy."""
        return min(max(1, self.drafter.replicas // self.target.replicas), batch)

    def shape(self, batch: int, width: float, length: float = 0.0) -> Shape:
        """Half way through the replies."""
        context = (length or self.length) - self.tokens / len(self.recordings) / 2
        return Shape(round(batch * width), batch, round(batch * max(context, 1)))

    def step_today(self, batch: int) -> float:
        return seconds_of(self.verifies, self.shape(batch, self.target.width))

    def draft_step(self, batch: int, width: float = 1) -> float:
        return seconds_of(self.drafts, self.shape(batch, width, self.seen_length))

    def head_share(self, batch: int) -> float:
        """The most of today's step that its own drafts take: each no more than our drafter's, or a verify."""
        steps = self.target.draft_steps
        return min(steps * self.draft_step(batch) / self.step_today(batch), steps / (steps + 1))


def machine_of(pair: Pair, batch: int) -> Machine:
    target, drafters, without_head = pair.target, pair.drafters_for(batch), 1 - pair.head_share(batch) / 2
    slowdown = math.exp(pair.drafts.slowdown)  # The target is nearly always at work.

    def step(rows: int) -> float:
        # Rows beyond the batch are branches. The CPU's attention reads their shared prefix once.
        readers = -(-(min(rows, batch) if pair.drafter.is_cpu else rows) // drafters)
        return pair.draft_step(readers, max(1, rows / drafters / readers)) * slowdown

    def prefill(tokens: int) -> float:
        seen = math.ceil(tokens * pair.seen_length / pair.length / drafters)
        return seconds_of(pair.drafts, Shape(seen, 1)) * slowdown

    machine = Machine(
        verify=cache(lambda *size: seconds_of(pair.verifies, pair.shape(*size)) * without_head),
        step=cache(step),
        prefill=cache(prefill),
        widths=target.widths,
        interruptible=pair.drafter.is_cpu,
        is_ragged=target.is_ragged,
        host=HOST_TIME,
        trees=cache(target.tree_widths),
        tree_seconds=_TREE_LAYER_SECONDS * target.config.get("num_hidden_layers", 0) * (not target.is_cpu),
    )
    return compact(machine) if machine.is_ragged and not target.is_cpu else machine


def predict(pair: Pair, concurrency: int, on_round: Callable[[], None]) -> Prediction:
    batch, script, drafter = pair.batch_at(concurrency), Transcripts(pair.recordings), pair.drafter
    machine, drafters = machine_of(pair, batch), pair.drafters_for(batch)
    limits = LIMITS._replace(
        sequences=drafters * drafter.draft_sequences,
        # A script's prompts cannot be cut, so the share of KV grows by what a cut saves.
        tokens=round(drafters * drafter.draft_tokens * pair.length / pair.seen_length),
        step_rows=min(drafters * drafter.most_running, LIMITS.step_rows),
        is_recurrent=drafter.is_recurrent,
    )

    def prefill(tokens: int) -> float:
        return seconds_of(pair.verifies, Shape(tokens, 1))

    pace_today = cache(lambda batch: pair.step_today(batch) / pair.accepted_length_today)
    replay = Replay(script, machine, limits, prefill, math.exp(pair.verifies.slowdown))
    served = replay.sustained(batch, on_round)
    alone = Replay(script, machine, None, prefill, 1.0).sustained(batch, on_round)
    today, doubts = pace_today(batch), _doubts(pair, batch, served)
    gain, (down, up) = today / served.pace, _ends(doubts)
    prefills = batch * sum(prefill(len(each.prompt)) for each in pair.recordings) / pair.tokens
    return Prediction(
        concurrency=concurrency,
        batch=batch,
        accepted_length=served.accepted_length,
        speedup=gain,
        speedup_low=gain * down,
        speedup_high=gain * up,
        speedup_per_device=gain * pair.target.devices / (pair.target.devices + drafters * drafter.devices),
        speedup_with_prefill=(today + prefills) / (served.pace + prefills),
        speedup_without_drafter=today / alone.pace,
        speedup_without_drafter_low=today / alone.pace * _ends(_doubts(pair, batch, alone))[0],
        speedup_in_trials=replay.gain_in_trials(batch, pace_today),
        tokens_per_second_today=batch / today,
        doubts=doubts,
    )


def _doubts(pair: Pair, batch: int, served: Served) -> dict[str, float]:
    replies = [(pair.recordings[index], pace) for index, pace in served.paces.items()]
    ours, theirs = [pace * (len(r.reply) - 1) for r, pace in replies], [r.steps for r, _ in replies]
    scatter = sum((a / fmean(ours) - b / fmean(theirs)) ** 2 for a, b in zip(ours, theirs, strict=True))
    verify, today = pair.shape(batch, served.width), pair.shape(batch, pair.target.width)
    seconds = served.pace * served.accepted_length
    deviations = {
        "replies": math.sqrt(scatter + _REPLY_SPREAD**2) / len(replies),
        "verifies": pair.verifies.doubt(verify._replace(busy=served.duty), today),
        # A slower drafter lengthens a round by no more than its own work grows.
        "drafter": served.duty * math.sqrt((pair.verifies.noise + pair.drafts.noise) / PASSES),
        "host": HOST_DOUBT * HOST_TIME.of_round(batch) / seconds * min(served.width - 1, 1),
    }
    doubts = {cause: _DEVIATIONS * deviation for cause, deviation in deviations.items()}
    return doubts | {"head": -math.log(1 - pair.head_share(batch) / 2)}


def _ends(doubts: dict[str, float]) -> tuple[float, float]:
    """The errors are independent. The head's share has bounds instead, and the range takes in both."""
    spread = math.exp(math.hypot(*(doubt for cause, doubt in doubts.items() if cause != "head")))
    without_head = math.exp(-doubts["head"])
    return without_head / spread, spread * without_head / (2 * without_head - 1)
