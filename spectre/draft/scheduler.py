"""Whose tokens run next. `schedule` returns a batch, and `update` takes its results and returns messages."""

from __future__ import annotations

from collections.abc import Collection

from spectre.draft import tuning
from spectre.draft.admission import Target
from spectre.draft.batch import Batch
from spectre.draft.budget import ChunkSizes, MixedBudget
from spectre.draft.cache import DraftCache, Sequence
from spectre.draft.engine import Mixer, Step
from spectre.draft.inbox import Inbox
from spectre.draft.job import Job
from spectre.draft.valve import Valve
from spectre.link.protocol import MAX_BRANCHES, Ask, Message, Notice, Reply
from spectre.settings import MAX_WIDTH, Settings

# A timer may say 0, which the protocol does not allow.
_LEAST_SECONDS = 1e-6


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
        self.mixed: Batch | None = None  # from `schedule` until `update`
        self.busy_seconds = 0.0
        self.steps = self.merged_steps = self.drafted_tokens = self.prefilled_tokens = 0
        self.valve = Valve(settings)

    @property
    def has_work(self) -> bool:
        is_queued = any(target.job or target.prefilling.waiting for target in self._targets)
        return is_queued or bool(self.mixed or self._inbox)

    @property
    def lone_steps(self) -> int:
        return self.steps - self.merged_steps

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
        self.valve.record_burst(lone_steps, self.has_work and not self.mixed)
        self.valve.hold_prefill(lone_steps, bool(self.mixed) and local_prefill_waits)

    def schedule(self, most_steps: int) -> Batch | None:
        drafting = self._rotate([target for target in self._targets if target.job])
        prefilling = self._rotate([target for target in self._targets if target.prefilling.waiting])
        if self._cache.limits.is_recurrent:
            behind = [target.job for target in drafting if target.job and target.job.behind]
            drafting = [target for target in drafting if target.job not in behind]
            # In turn with chains and prompts, so that a target that is always behind starves nobody.
            is_owed = (drafting and self._caught_up) or (prefilling and self._steps_to_chunk <= 0)
            self._caught_up = bool(behind and not is_owed)
            if self._caught_up:
                return self._schedule_catch_up(behind)
        if drafting and self._budget.is_timing_due:
            return self._schedule_decode(drafting, 1, ends_turn=True)
        if (drafting or prefilling) and (batch := self._schedule_mixed(drafting, prefilling)):
            return batch
        if prefilling:
            most_steps = min(most_steps, self._steps_to_chunk)
        if drafting and most_steps > 0:
            return self._schedule_decode(drafting, most_steps)
        return self._schedule_prefill(prefilling) if prefilling and self._may_prefill else None

    def update(self, batch: Batch, steps: list[Step], prefill_seconds: float) -> list[tuple[Target, Message]]:
        self.mixed = None
        self.prefilled_tokens += batch.prefill_tokens
        if batch.chunks and not batch.is_mixed:
            self._record_prefill(batch, self._record(prefill_seconds))
        for index, step in enumerate(steps):
            batch.hand_out(index, step, self._record_step(batch, step))
        if batch.top:
            spare = max(0, self._branch_rows())
            for job in batch.jobs.values():
                spare -= job.branch(spare)
        replies = [(target, self.end_job(target)) for target, job in batch.jobs.items() if job.is_done]
        return [*replies, *((target, Notice(ready=numbers)) for target, numbers in batch.ready.items())]

    def fits_next_batch(self, batch: Batch, steps_run: int) -> bool:
        """Whether a mixed batch has a step left that the next local batch can take."""
        if not steps_run:
            return len(batch.feeds.rows) + batch.prefill_tokens <= self._budget.spare_now
        return steps_run < batch.steps and len(batch.lanes) <= self._budget.spare_now

    def start_job(self, target: Target, ask: Ask, starts: dict[Sequence, int]) -> None:
        """Branches come only from idle capacity: rows that no target needs, and that delay no user."""
        fanout = 1
        if ask.fanout > 1 and starts and not (self._is_shared or self._cache.limits.is_recurrent):
            rows = min(self._branch_rows(), MAX_BRANCHES, self._cache.pool.spare_rows() + len(starts))
            fanout = max(1, min(ask.fanout, rows // len(starts)))
        target.job = Job(self._cache, target.held, ask, starts, fanout)

    def end_job(self, target: Target) -> Reply:
        job, target.job = target.job, None
        assert job is not None
        return job.finish(shared=self._is_shared)

    @property
    def _is_shared(self) -> bool:
        return not (self.valve.is_idle or self._budget.spares_users)

    def _demand(self) -> int:
        return sum(target.job.demand for target in self._targets if target.job)

    def _branch_rows(self) -> int:
        return (self._budget.free_tokens if self._budget.spares_users else self._step_rows) - self._demand()

    def _schedule_decode(self, drafting: list[Target], most_steps: int, ends_turn: bool = False) -> Batch:
        batch = Batch(ends_turn=ends_turn)
        batch.add_drafts(drafting, self._step_rows, most_steps)
        if len(batch.lanes) <= self._budget.spare_now:
            batch.steps = 1  # Once it has caught up, the rest can be mixed.
        return batch

    def _schedule_prefill(self, prefilling: list[Target]) -> Batch:
        batch, self._steps_to_chunk = Batch(), tuning.STEPS_BETWEEN_CHUNKS
        batch.add_prompts(self._cache, prefilling, self._sizes.ours)
        batch.busy_seconds = self._sizes.overrun(batch.prefill_work)
        return batch

    def _schedule_mixed(self, drafting: list[Target], prefilling: list[Target]) -> Batch | None:
        """Leaves the next step to the next local batch, with prompt tokens too if few are waiting."""
        budget = self._budget
        if not budget.spare_now:
            return None
        budget.observe_demand(demand := self._demand())
        if budget.is_crowded:
            return None
        most_steps, tokens = MAX_WIDTH, 0
        if prefilling:
            waiting = sum(target.prefilling.tokens for target in prefilling)
            if tokens := budget.prompt_tokens(demand, waiting, self._sizes.ours):
                self._steps_to_chunk = tuning.STEPS_BETWEEN_CHUNKS
            most_steps = 1 if tokens else self._steps_to_chunk
            if not (tokens or (drafting and most_steps > 0)):
                return None
        batch = Batch()
        batch.add_drafts(drafting, budget.spare_now, most_steps)
        batch.add_prompts(self._cache, prefilling if tokens else [], tokens)
        if batch.feeds.rows or batch.chunks:
            batch.is_mixed, self.mixed = True, batch
        return batch

    def _schedule_catch_up(self, jobs: list[Job]) -> Batch:
        batch = Batch(is_catch_up=True)
        batch.add_catch_up(self._cache, [s for job in jobs for s in job.behind], self._sizes.ours)
        for job in jobs:
            job.replan()
        return batch

    def _record_prefill(self, batch: Batch, seconds: float) -> None:
        if batch.is_catch_up:
            self._steps_to_chunk -= 1
        else:
            self._may_prefill = not self._budget.spare_now  # Decoding requests wait out one chunk at a time.
            self._sizes.record_ours(batch.prefill_tokens, batch.prefill_work, seconds)

    def _record_step(self, batch: Batch, step: Step) -> float:
        if not (batch.is_mixed or batch.is_catch_up):
            self._budget.record_lone_step(step.seconds)
        self._sizes.record_step(seconds := self._record(step.seconds))
        self._steps_to_chunk -= 1
        self.drafted_tokens += len(step.best)
        return seconds

    def _record(self, seconds: float) -> float:
        seconds = max(seconds, _LEAST_SECONDS)
        self.steps += 1
        self.busy_seconds += seconds
        return seconds

    def _rotate(self, targets: list[Target]) -> list[Target]:
        turn = self.steps % max(len(targets), 1)
        return targets[turn:] + targets[:turn]
