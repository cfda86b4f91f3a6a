"""Whose tokens run next. `schedule` returns a batch, and `update` takes its results and returns messages."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import TypeVar

from spectre.draft import tuning
from spectre.draft.admission import Target
from spectre.draft.batch import Batch, Demand
from spectre.draft.budget import ChunkSizes, MixedBudget
from spectre.draft.cache import DraftCache, Sequence
from spectre.draft.engine import Mixer, Step
from spectre.draft.inbox import Inbox
from spectre.draft.job import Job
from spectre.draft.valve import Valve
from spectre.link.protocol import Ask, Message, Notice, Reply
from spectre.settings import Settings

# A timer may say 0, which the protocol does not allow.
_LEAST_SECONDS = 1e-6
_T = TypeVar("_T")


class DraftScheduler:
    """It runs no forward and sends nothing."""

    def __init__(
        self, settings: Settings, cache: DraftCache, targets: Collection[Target], inbox: Inbox
    ) -> None:
        self._cache = cache
        self._targets = targets
        self._inbox = inbox
        self._step_rows = cache.limits.step_rows
        self._budget = MixedBudget(self._step_rows)
        self._sizes = ChunkSizes(cache.limits.chunk)
        self._steps_to_chunk = tuning.STEPS_BETWEEN_CHUNKS
        self._may_prefill = True
        self._caught_up = False  # in the last forward
        self.mixed: Batch | None = None  # until it is launched
        self.in_flight: deque[Batch] = deque()  # from then until `update`
        self.busy_seconds = 0.0
        self.steps = self.merged_steps = self.drafted_tokens = self.prefilled_tokens = 0
        self.valve = Valve(settings)

    @property
    def has_work(self) -> bool:
        is_queued = self.has_prompts or any(target.job for target in self._targets)
        return is_queued or bool(self.mixed or self.in_flight or self._inbox)

    @property
    def has_prompts(self) -> bool:
        return any(target.prefilling.waiting for target in self._targets)

    def begin_turn(self, now: float, local_present: bool, mixer: Mixer | None) -> None:
        self.valve.observe(now, local_present)
        self._may_prefill = True
        if not mixer:
            return
        for prompt_tokens, rows, seconds in mixer.take_timings():
            if prompt_tokens:
                self._sizes.record_local(prompt_tokens, max(seconds, _LEAST_SECONDS))
            else:
                self._budget.record_batch(rows, seconds)
        may_mix = not (self.valve.is_idle or self.valve.takes_turns)
        self._budget.observe(mixer if may_mix else None, self.valve.has_priority)
        mixer.limit_prefill(self._sizes.local if may_mix and self._cache.sequences else 0)

    def end_turn(self, lone_steps: int, local_prefill_waits: bool) -> None:
        self.valve.record_burst(lone_steps, self.has_work and not (self.mixed or self.in_flight))
        self.valve.hold_prefill(lone_steps, bool(self.mixed) and local_prefill_waits)

    def schedule(self) -> Batch | None:
        """Steps may be in flight. With None, nothing more can run before those are read."""
        drafting = self._demands()
        prefilling = self._rotate([target for target in self._targets if target.prefilling.waiting])
        if self._cache.limits.is_recurrent:
            behind = [job for _, job, *_ in drafting if job.behind]
            drafting = [demand for demand in drafting if demand[1] not in behind]
            if behind and self.in_flight:
                return None
            # In turn with drafts and prompts, so that a target that is always behind starves nobody.
            is_owed = (drafting and self._caught_up) or (prefilling and self._steps_to_chunk <= 0)
            self._caught_up = bool(behind and not is_owed)
            if self._caught_up:
                return self._schedule_catch_up(behind)
        if drafting and self._budget.is_timing_due:
            return self._schedule_decode(drafting, ends_turn=True)
        if (drafting or prefilling) and (batch := self._schedule_mixed(drafting, prefilling)):
            return batch
        if drafting and (self._steps_to_chunk > 0 or not prefilling):
            return self._schedule_decode(drafting)
        may_prefill = prefilling and self._may_prefill and not self.in_flight
        return self._schedule_prefill(prefilling) if may_prefill else None

    def update(self, batch: Batch, step: Step | None, prefill_seconds: float) -> list[tuple[Target, Message]]:
        self.prefilled_tokens += batch.prefill_tokens
        seconds = self._record_step(batch, step) if step else self._record_prefill(batch, prefill_seconds)
        stepped = [job for _, job, _ in batch.shares]
        for target in self._targets:
            if target.job:
                target.job.record(len(batch.feeds.rows) * (target.job in stepped), seconds)
        if step:
            batch.hand_out(step)
        return [*self.replies(), *((target, Notice(ready=ready)) for target, ready in batch.ready.items())]

    def replies(self) -> list[tuple[Target, Message]]:
        """Ends the jobs that are done."""
        done = [t for t in self._targets if t.job and t.job.is_done(self._sizes.step_seconds)]
        return [(target, self.end_job(target)) for target in done]

    def fits_next_batch(self, batch: Batch) -> bool:
        return len(batch.feeds.rows) + batch.prefill_tokens <= self._budget.spare_now

    def start_job(self, target: Target, ask: Ask, ends: dict[Sequence, int]) -> None:
        """Branches come only from idle capacity: rows that no target needs, and that delay no user."""
        limits = self._cache.limits
        may_branch = limits.can_branch and not (self._is_shared or limits.is_recurrent)
        target.job = Job(self._cache, ask, ends, may_branch)

    def end_job(self, target: Target, is_cut_short: bool = False) -> Reply:
        job, target.job = target.job, None
        assert job is not None
        return job.superseded(self._is_shared) if is_cut_short else job.reply(self._is_shared)

    @property
    def _is_shared(self) -> bool:
        return not (self.valve.is_idle or self._budget.spares_users)

    def _demands(self) -> list[Demand]:
        jobs = [(target, target.job) for target in self._targets if target.job]
        demands = [(target, job, *job.demand(self._sizes.step_seconds)) for target, job in jobs]
        return self._rotate([demand for demand in demands if demand[2] or demand[3]])

    def _add_drafts(self, batch: Batch, drafting: list[Demand], rows: int) -> None:
        """While the server has users, a step has a row for each sequence, and more only if nearly free."""
        chains = sum([job.sequences for _, job, *_ in drafting])
        batch.add_drafts(
            drafting, rows, rows if self.valve.is_idle else max(chains, self._budget.free_tokens)
        )
        self._steps_to_chunk -= bool(batch.shares)

    def _schedule_decode(self, drafting: list[Demand], ends_turn: bool = False) -> Batch:
        batch = Batch(ends_turn=ends_turn)
        self._add_drafts(batch, drafting, self._step_rows)
        return batch

    def _schedule_prefill(self, prefilling: list[Target]) -> Batch:
        batch, self._steps_to_chunk = Batch(), tuning.STEPS_BETWEEN_CHUNKS
        batch.add_prompts(self._cache, prefilling, self._sizes.ours)
        batch.busy_seconds = self._sizes.overrun(batch.prefill_work)
        return batch

    def _schedule_mixed(self, drafting: list[Demand], prefilling: list[Target]) -> Batch | None:
        """Leaves the next step to the next local batch, with prompt tokens too if few are waiting."""
        budget, tokens = self._budget, 0
        if not budget.spare_now:
            return None
        demand = sum([max(owed, min(owed + more, job.sequences)) for _, job, owed, more in drafting])
        budget.observe_demand(demand)
        if budget.is_crowded:
            return None
        if prefilling:
            waiting = sum(target.prefilling.tokens for target in prefilling)
            if tokens := budget.prompt_tokens(demand, waiting, self._sizes.ours):
                self._steps_to_chunk = tuning.STEPS_BETWEEN_CHUNKS
            elif not drafting or self._steps_to_chunk <= 0:
                return None
        batch = Batch()
        self._add_drafts(batch, drafting, budget.spare_now - tokens)
        batch.add_prompts(self._cache, prefilling if tokens else [], tokens)
        batch.is_mixed = bool(batch.feeds.rows or batch.chunks)
        return batch

    def _schedule_catch_up(self, jobs: list[Job]) -> Batch:
        batch, behind = Batch(is_catch_up=True), dict.fromkeys(s for job in jobs for s in job.behind)
        batch.add_catch_up(self._cache, list(behind), self._sizes.ours)
        self._steps_to_chunk -= 1
        for job in jobs:
            job.replan()
        return batch

    def _record_prefill(self, batch: Batch, seconds: float) -> float:
        if not batch.chunks:
            return 0.0
        seconds = self._record(seconds)
        if not batch.is_catch_up:
            self._may_prefill = not self._budget.spare_now  # Decoding requests wait out one chunk at a time.
            self._sizes.record_ours(batch.prefill_tokens, batch.prefill_work, seconds)
        return seconds

    def _record_step(self, batch: Batch, step: Step) -> float:
        if not (batch.is_mixed or batch.is_catch_up):
            self._budget.record_lone_step(step.seconds)
        self._sizes.record_step(seconds := self._record(step.seconds))
        self.drafted_tokens += len(step.tokens)
        return seconds

    def _record(self, seconds: float) -> float:
        seconds = max(seconds, _LEAST_SECONDS)
        self.steps += 1
        self.busy_seconds += seconds
        return seconds

    def _rotate(self, targets: list[_T]) -> list[_T]:
        turn = self.steps % max(len(targets), 1)
        return targets[turn:] + targets[:turn]
