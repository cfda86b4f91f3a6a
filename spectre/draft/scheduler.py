"""Whose rows run next: a chain of draft steps for every target together, or a chunk of prefill."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from spectre.draft import tuning
from spectre.draft.admission import Target
from spectre.draft.cache import DraftCache, Sequence
from spectre.draft.engine import Engine, Feeds
from spectre.draft.inbox import Inbox
from spectre.draft.job import Job
from spectre.draft.prefixes import Block
from spectre.draft.valve import Valve
from spectre.link.protocol import MAX_BRANCHES, Ask, Message, Notice
from spectre.settings import MAX_WIDTH, Settings

# A timer may say 0, which the protocol does not allow.
_LEAST_SECONDS = 1e-6


class DraftScheduler:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        cache: DraftCache,
        targets: Collection[Target],
        inbox: Inbox,
        send: Callable[[Target, Message], None],
    ) -> None:
        self._engine = engine
        self._cache = cache
        self._targets = targets
        self._inbox = inbox
        self._send = send
        self._step_rows = cache.limits.step_rows
        self._chunk = min(tuning.FIRST_CHUNK, cache.limits.chunk)
        self._steps_to_chunk = tuning.STEPS_BETWEEN_CHUNKS
        self._step_seconds = self.busy_seconds = 0.0
        self.steps = self.drafted_tokens = self.prefilled_tokens = 0
        self.valve = Valve(settings)

    @property
    def has_work(self) -> bool:
        return bool(self._inbox) or any(target.job or target.prefilling.waiting for target in self._targets)

    def turn(self, now: float, native_present: bool, read: Callable[[float], float]) -> Iterator[None]:
        """Until nothing is queued, or the valve opens. `read` takes a time budget, and says what it spent."""
        self.valve.observe(now, native_present)
        first, steps_left, seconds_left = self.steps, self.valve.burst, tuning.READ_SECONDS
        while steps_left > 0:
            seconds_left -= read(seconds_left)
            before = self.steps
            if not self.step(steps_left):
                break
            steps_left -= max(1, self.steps - before)
            yield
        self.valve.record_burst(self.steps - first, self.has_work)

    def step(self, most_steps: int = MAX_WIDTH) -> bool:
        """Runs one chain or one chunk, if there is work for one."""
        drafting = [target for target in self._targets if target.job]
        prefilling = [target for target in self._targets if target.prefilling.waiting]
        if prefilling:
            most_steps = min(most_steps, self._steps_to_chunk)
        if drafting and most_steps > 0:
            self._decode({target: target.job for target in self._rotate(drafting) if target.job}, most_steps)
            for target in drafting:
                self.end_job(target, if_done=True)
        elif prefilling:
            self._prefill(self._rotate(prefilling))
        return bool(drafting or prefilling)

    def start_job(self, target: Target, ask: Ask, starts: dict[Sequence, int]) -> None:
        """Branches come only from idle capacity: no native request, and rows that no target needs."""
        fanout = 1
        if ask.fanout > 1 and starts and self.valve.is_idle:
            rows = min(self._spare_step_rows(), MAX_BRANCHES, self._engine.pool.spare_rows() + len(starts))
            fanout = max(1, min(ask.fanout, rows // len(starts)))
        target.job = Job(self._cache, target.held, ask, starts, fanout)

    def end_job(self, target: Target, if_done: bool = False) -> None:
        if target.job and (not if_done or target.job.is_done):
            job, target.job = target.job, None
            self._send(target, job.finish(shared=not self.valve.is_idle))

    def _spare_step_rows(self) -> int:
        return self._step_rows - sum(target.job.demand for target in self._targets if target.job)

    def _decode(self, jobs: dict[Target, Job], most_steps: int) -> None:
        """Runs one chain. If the jobs have to share out the rows, it has a single step and no branches."""
        excess = -self._spare_step_rows()
        for job in jobs.values():
            if excess > 0:
                excess -= job.demand
                job.drop_branches()
                excess += job.demand
        shares = fair_shares([job.demand for job in jobs.values()], self._step_rows)
        served = [(*pair, share) for pair, share in zip(jobs.items(), shares, strict=True) if share]
        if not served:
            return
        length = 1 if excess > 0 else min(most_steps, *(job.longest_chain for _, job, _ in served))
        feeds, top = Feeds([], [], []), max(job.top for _, job, _ in served)
        lanes = [lane for _, job, share in served for lane in job.add_feeds(feeds, share)]
        chain = self._engine.decode(feeds, top, lanes, lambda ran: ran < length and not self._inbox.collect())
        for index, step in enumerate(chain):
            seconds, offset = self._record_step(len(step.best), step.seconds), 0
            for target, job, share in served:
                rows = job.demand if index else share
                job.take(step, slice(offset, offset + rows), seconds)
                target.steps += 1
                target.rows += rows
                offset += rows
        if top:
            spare = max(0, self._spare_step_rows())
            for job in jobs.values():
                spare -= job.branch(spare)

    def _prefill(self, targets: list[Target]) -> None:
        shares = fair_shares([target.prefilling.tokens for target in targets], self._chunk)
        chunks, ready = [], {}
        for target, share in zip(targets, shares, strict=True):
            counts, held = self._take_prefills(target, share), target.held.sequences
            chunks += [self._cache.feed(held[n], held[n].fed + count) for n, count in counts.items() if count]
            ready[target] = [number for number in counts if number not in target.prefilling.waiting]
        self._steps_to_chunk = tuning.STEPS_BETWEEN_CHUNKS
        if chunks:
            tokens = sum(len(chunk[2]) for chunk in chunks)
            self._resize_chunk(tokens, self._record(self._engine.prefill(chunks)))
        for target, numbers in ready.items():
            if numbers:
                self._send(target, Notice(ready=numbers))

    def _take_prefills(self, target: Target, tokens: int) -> dict[int, int]:
        """One sequence fills a shared block. Not every backend lets others read it in that forward."""
        claimed: set[Block] = set()

        def claim(number: int) -> int | None:
            sequence = target.held.sequences[number]
            if block := self._cache.catch_up(sequence):
                if block in claimed:
                    return None
                claimed.add(block)
            return sequence.committed - sequence.fed

        return target.prefilling.take(tokens, claim)

    def _resize_chunk(self, tokens: int, seconds: float) -> None:
        self.prefilled_tokens += tokens
        step = self._step_seconds
        allowed = max(tuning.CHUNK_STEPS * step, tuning.CHUNK_SECONDS) if step else tuning.LONE_CHUNK_SECONDS
        if step and seconds > tuning.CHUNK_GROWTH * allowed:
            self._chunk = max(int(self._chunk * tuning.CHUNK_SHRINKAGE), tuning.SMALLEST_CHUNK)
        elif tokens == self._chunk and seconds < allowed:
            self._chunk = int(self._chunk * tuning.CHUNK_GROWTH)
        self._chunk = min(self._chunk, self._cache.limits.chunk, tuning.LARGEST_CHUNK)

    def _record_step(self, rows: int, seconds: float) -> float:
        seconds, mean = self._record(seconds), self._step_seconds
        self._step_seconds += tuning.STEP_WEIGHT * (seconds - mean) if mean else seconds
        self._steps_to_chunk -= 1
        self.drafted_tokens += rows
        return seconds

    def _record(self, seconds: float) -> float:
        seconds = max(seconds, _LEAST_SECONDS)
        self.steps += 1
        self.busy_seconds += seconds
        return seconds

    def _rotate(self, targets: list[Target]) -> list[Target]:
        turn = self.steps % len(targets)
        return targets[turn:] + targets[:turn]


def fair_shares(demands: list[int], capacity: int) -> list[int]:
    """Max-min shares: nobody gets more than it asks for, and the rest is split evenly."""
    shares = [0] * len(demands)
    order = sorted(range(len(demands)), key=demands.__getitem__)
    for served, index in enumerate(order):
        shares[index] = min(demands[index], -(-capacity // (len(order) - served)))
        capacity -= shares[index]
    return shares
