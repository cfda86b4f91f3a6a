"""Runs the device: a chain of draft steps for every target together, or a chunk of prefill."""

from __future__ import annotations

from collections.abc import Callable

from spectre.draft.engine import Engine, Feeds, Step
from spectre.draft.job import Job
from spectre.draft.priority import fair_shares
from spectre.draft.sequences import Target

_SMALLEST_CHUNK = 32
_LARGEST_CHUNK = 4096
# A chunk cannot be interrupted, so it is sized to hold others up for about this many draft steps.
_CHUNK_STEPS = 4
_STEPS_BETWEEN_CHUNKS = 8
# A timer may say 0, which the protocol does not allow.
_LEAST_SECONDS = 1e-6


class Stepper:
    def __init__(self, engine: Engine, step_rows: int, largest_chunk: int) -> None:
        self._engine = engine
        self._step_rows = step_rows
        self._largest_chunk = min(largest_chunk, _LARGEST_CHUNK)
        self._chunk = min(2 * _SMALLEST_CHUNK, self._largest_chunk)
        self._step_seconds = 0.0
        self._steps_since_chunk = 0
        self.steps = 0
        self.drafted_tokens = 0
        self.prefilled_tokens = 0
        self.busy_seconds = 0.0

    @property
    def steps_until_prefill(self) -> int:
        """Running sequences go first, but not for ever."""
        return max(0, _STEPS_BETWEEN_CHUNKS - self._steps_since_chunk)

    def decode(self, targets: list[Target], most_steps: int, has_news: Callable[[], bool]) -> None:
        """Runs one chain. It has a single step if the jobs have to share out the rows."""
        jobs = {target: target.job for target in self._rotate(targets) if target.job is not None}
        demands = self._shed_branches(list(jobs.values()))
        shares = fair_shares(demands, self._step_rows)
        served = [(*pair, share) for pair, share in zip(jobs.items(), shares, strict=True) if share]
        if not served:
            return
        length = min(most_steps, *(job.longest_chain for _, job, _ in served)) if shares == demands else 1
        feeds, lanes = _join_feeds([(job, share) for _, job, share in served])
        top = max(job.top for _, job, _ in served)
        chain = self._engine.decode(feeds, top, lanes, lambda launched: launched < length and not has_news())
        for index, step in enumerate(chain):
            step, offset = self._record_step(step), 0
            for target, job, share in served:
                rows = job.demand if index else share
                job.take(step, slice(offset, offset + rows))
                target.record_step(rows)
                offset += rows
        if top:
            spare = max(0, self._step_rows - sum(job.demand for job in jobs.values()))
            for job in jobs.values():
                spare -= job.branch(spare)

    def _shed_branches(self, jobs: list[Job]) -> list[int]:
        """Returns each job's demand, with fan-out left only if everything fits in one step."""
        excess = sum(job.demand for job in jobs) - self._step_rows
        for job in jobs:
            if excess > 0:
                excess -= job.demand
                job.drop_branches()
                excess += job.demand
        return [job.demand for job in jobs]

    def _record_step(self, step: Step) -> Step:
        seconds = self._record(step.seconds)
        self._step_seconds += 0.25 * (seconds - self._step_seconds) if self._step_seconds else seconds
        self._steps_since_chunk += 1
        self.drafted_tokens += len(step.best)
        return Step(step.best, step.top_tokens, step.top_chances, seconds)

    def prefill(self, targets: list[Target]) -> list[tuple[Target, list[int]]]:
        """Returns the sequences of each target that became ready."""
        targets = self._rotate(targets)
        shares = fair_shares([target.prefilling.tokens for target in targets], self._chunk)
        chunks, ready = [], []
        for target, share in zip(targets, shares, strict=True):
            taken, finished = target.prefilling.take(share)
            chunks += taken
            if finished:
                ready.append((target, finished))
        self._steps_since_chunk = 0
        if chunks:
            self._resize_chunk(sum(shares), self._record(self._engine.prefill(chunks)))
        return ready

    def _resize_chunk(self, tokens: int, seconds: float) -> None:
        self.prefilled_tokens += tokens
        # A forward has a fixed cost that no smaller chunk avoids: prefills do not replay a whole graph.
        allowed = max(_CHUNK_STEPS * self._step_seconds, 0.025)
        if seconds > 1.5 * allowed and self._step_seconds:
            self._chunk = max(self._chunk * 3 // 4, _SMALLEST_CHUNK)
        elif tokens == self._chunk and (seconds < allowed or (not self._step_seconds and seconds < 0.25)):
            self._chunk = self._chunk * 3 // 2
        self._chunk = min(self._chunk, self._largest_chunk)

    def _record(self, seconds: float) -> float:
        seconds = max(seconds, _LEAST_SECONDS)
        self.steps += 1
        self.busy_seconds += seconds
        return seconds

    def _rotate(self, targets: list[Target]) -> list[Target]:
        turn = self.steps % len(targets)
        return targets[turn:] + targets[:turn]


def _join_feeds(shares: list[tuple[Job, int]]) -> tuple[Feeds, list[int]]:
    joined = Feeds([], [], [])
    lanes: list[int] = []
    for job, share in shares:
        feeds, continued = job.next_feeds(share)
        offset = len(joined.rows)
        lanes += [offset + index for index in continued]
        for whole, part in zip(joined, feeds, strict=True):
            whole.extend(part)
    return joined, lanes
