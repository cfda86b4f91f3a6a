"""Whose rows run next: a chain of draft steps or a chunk of prefill, alone or in the server's own batches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from spectre.draft import tuning
from spectre.draft.admission import Target
from spectre.draft.cache import DraftCache, Sequence
from spectre.draft.chain import Chain
from spectre.draft.chunk import Chunk
from spectre.draft.chunk_sizes import ChunkSizes
from spectre.draft.engine import Carrier, Engine, Step
from spectre.draft.inbox import Inbox
from spectre.draft.job import Job
from spectre.draft.recurrent import CatchUp
from spectre.draft.seating import Seating
from spectre.draft.valve import Valve
from spectre.link.protocol import MAX_BRANCHES, MAX_BUSY_SECONDS, Ask, Message, Notice
from spectre.settings import MAX_WIDTH, Settings

# A timer may say 0, which the protocol does not allow.
_LEAST_SECONDS = 1e-6


class DraftScheduler:
    """A ride is a chain whose steps the server's own batches carry, so it outlasts its turn.

    Nothing may change a job or a sequence before `end_ride` or `abandon_ride`.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        carrier: Carrier | None,
        cache: DraftCache,
        targets: Collection[Target],
        inbox: Inbox,
        send: Callable[[Target, Message], None],
    ) -> None:
        self._engine = engine
        self._carrier = carrier
        self._cache = cache
        self._targets = targets
        self._inbox = inbox
        self._send = send
        self._step_rows = cache.limits.step_rows
        self._seating = Seating(self._step_rows)
        self._ride: tuple[Chain, Chunk] | None = None
        self._sizes = ChunkSizes(cache.limits.chunk)
        self._steps_to_chunk = tuning.STEPS_BETWEEN_CHUNKS
        self._may_prefill = True
        self._caught_up = False  # in the last forward
        self.busy_seconds = 0.0
        self.steps = self.merged_steps = self.drafted_tokens = self.prefilled_tokens = 0
        self.valve = Valve(settings)

    @property
    def is_riding(self) -> bool:
        return self._ride is not None

    @property
    def has_work(self) -> bool:
        is_queued = any(target.job or target.prefilling.waiting for target in self._targets)
        return is_queued or self.is_riding or bool(self._inbox)

    def turn(self, now: float, native_present: bool, read: Callable[[float], float]) -> Iterator[None]:
        """Until nothing is queued, a step waits for the next native batch to carry it, or the valve opens.

        `read` takes a time budget, and says what it spent.
        """
        valve, carrier = self.valve, self._carrier
        valve.observe(now, native_present)
        if carrier:
            self._observe(carrier)
        first, seconds_left, self._may_prefill = self._lone_steps, tuning.READ_SECONDS, True
        if not self._ride_goes_on():
            self.end_ride()
        steps_left = valve.burst - (self._lone_steps - first)
        while steps_left > 0 and not self._ride:
            seconds_left -= read(seconds_left)
            before = self.steps
            if not self.step(steps_left):
                break
            steps_left -= max(1, self.steps - before)
            yield
        valve.record_burst(self._lone_steps - first, self.has_work and not self._ride)
        valve.hold_prefill(self._lone_steps - first, bool(self._ride and carrier and carrier.prefills))

    def step(self, most_steps: int = MAX_WIDTH) -> bool:
        """Runs or boards one chain or one chunk. Returns whether the turn may go on."""
        drafting = self._rotate([target for target in self._targets if target.job])
        prefilling = self._rotate([target for target in self._targets if target.prefilling.waiting])
        if self._cache.limits.is_recurrent:
            behind = [target.job for target in drafting if target.job and target.job.behind]
            drafting = [target for target in drafting if target.job not in behind]
            # In turn with chains and prompts, so that a target that is always behind starves nobody.
            is_owed = (drafting and self._caught_up) or (prefilling and self._steps_to_chunk <= 0)
            self._caught_up = bool(behind and not is_owed)
            if self._caught_up:
                self._catch_up(behind)
                return True
        if drafting and self._seating.is_timing_due:
            self._decode(Chain(drafting, self._step_rows, 1))
            return False
        if (drafting or prefilling) and self._board(drafting, prefilling):
            return True
        if prefilling:
            most_steps = min(most_steps, self._steps_to_chunk)
        if drafting and most_steps > 0:
            self._decode(Chain(drafting, self._step_rows, most_steps))
        elif prefilling and self._may_prefill:
            self._prefill(Chunk(self._cache, prefilling, self._sizes.ours))
        else:
            return False
        return True

    def end_ride(self) -> None:
        if not (self._ride and self._carrier):
            return
        (chain, chunk), self._ride, carrier = self._ride, None, self._carrier
        carried, steps = carrier.carried, carrier.alight()
        self.merged_steps += carried
        self.prefilled_tokens += chunk.tokens
        self._take_steps(chain, steps)
        self._announce(chunk)

    def abandon_ride(self) -> None:
        """Its sequences must be dropped next, since they may lack KV that they count as fed."""
        self._ride = None
        if self._carrier:
            self._carrier.abandon()

    def start_job(self, target: Target, ask: Ask, starts: dict[Sequence, int]) -> None:
        """Branches come only from idle capacity: rows that no target needs, and that delay no user."""
        fanout = 1
        if ask.fanout > 1 and starts and not (self._is_shared or self._cache.limits.is_recurrent):
            rows = min(self._branch_rows(), MAX_BRANCHES, self._engine.pool.spare_rows() + len(starts))
            fanout = max(1, min(ask.fanout, rows // len(starts)))
        target.job = Job(self._cache, target.held, ask, starts, fanout)

    def end_job(self, target: Target, if_done: bool = False) -> None:
        if target.job and (not if_done or target.job.is_done):
            job, target.job = target.job, None
            self._send(target, job.finish(shared=self._is_shared))

    @property
    def _is_shared(self) -> bool:
        return not (self.valve.is_idle or self._seating.is_merging)

    @property
    def _lone_steps(self) -> int:
        return self.steps - self.merged_steps

    def _observe(self, carrier: Carrier) -> None:
        for prompt_tokens, rows, seconds in carrier.take_timings():
            if prompt_tokens:
                self._sizes.record_native(prompt_tokens, max(seconds, _LEAST_SECONDS))
            else:
                self._seating.record_batch(rows, seconds)
        merges = not (self.valve.is_idle or self.valve.takes_turns)
        self._seating.observe(carrier if merges else None, self.valve.has_priority)
        carrier.limit_prefill(self._sizes.native if merges and self._cache.sequences else 0)

    def _demand(self) -> int:
        return sum(target.job.demand for target in self._targets if target.job)

    def _branch_rows(self) -> int:
        return (self._seating.free_rows if self._seating.is_merging else self._step_rows) - self._demand()

    def _board(self, drafting: list[Target], prefilling: list[Target]) -> bool:
        """Leaves the next step to the next native batch, with prompt tokens too if few are waiting."""
        seating = self._seating
        if not (self._carrier and seating.seats_now and seating.admits(demand := self._demand())):
            return False
        most_steps, tokens = MAX_WIDTH, 0
        if prefilling:
            waiting = sum(target.prefilling.tokens for target in prefilling)
            if tokens := seating.prompt_rows(demand, waiting, self._sizes.ours):
                self._steps_to_chunk = tuning.STEPS_BETWEEN_CHUNKS
            most_steps = 1 if tokens else self._steps_to_chunk
            if not (tokens or (drafting and most_steps > 0)):
                return False
        chain = Chain(drafting, seating.seats_now, most_steps)
        chunk = Chunk(self._cache, prefilling if tokens else [], tokens)
        if chain.feeds.rows or chunk.parts:
            self._carrier.board(chain.feeds, chain.top, chain.lanes, chunk.parts)
            self._ride = chain, chunk
        else:
            self._take_steps(chain, [])
            self._announce(chunk)
        return True

    def _ride_goes_on(self) -> bool:
        if not (self._ride and self._carrier):
            return False
        (chain, chunk), seats = self._ride, self._seating.seats_now
        if not (carried := self._carrier.carried):
            return len(chain.feeds.rows) + chunk.tokens <= seats
        is_wanted = carried < chain.length and len(chain.lanes) <= seats
        return is_wanted and not (self._inbox.collect() or self._inbox)

    def _decode(self, chain: Chain) -> None:
        # Once it has caught up, the rest can ride.
        length = 1 if len(chain.lanes) <= self._seating.seats_now else chain.length

        def goes_on(launched: int) -> bool:
            return launched < length and not self._inbox.collect()

        feeds = chain.feeds
        steps = self._engine.decode(feeds, chain.top, chain.lanes, goes_on) if feeds.rows else []
        for step in steps:
            self._seating.record_lone_step(step.seconds)
        self._take_steps(chain, steps)

    def _catch_up(self, jobs: list[Job]) -> None:
        work = CatchUp(self._cache, [sequence for job in jobs for sequence in job.behind], self._sizes.ours)
        for job in jobs:
            job.replan()
        if work.parts:
            self._record(self._engine.prefill(work.parts))
            self._steps_to_chunk -= 1
            self.prefilled_tokens += sum(len(tokens) for _, _, tokens in work.parts)
        else:
            (step,) = self._engine.decode(work.feeds, 0, [], lambda _: False)
            self._record_step(len(step.best), step.seconds)

    def _take_steps(self, chain: Chain, steps: list[Step]) -> None:
        for index, step in enumerate(steps):
            chain.hand_out(index, step, self._record_step(len(step.best), step.seconds))
        if chain.top:
            spare = max(0, self._branch_rows())
            for job in chain.jobs.values():
                spare -= job.branch(spare)
        for target in chain.jobs:
            self.end_job(target, if_done=True)

    def _prefill(self, chunk: Chunk) -> None:
        self._steps_to_chunk = tuning.STEPS_BETWEEN_CHUNKS
        if chunk.parts:
            # Requests that are decoding wait out one chunk at a time.
            self._may_prefill = not self._seating.seats_now
            if seconds := self._sizes.overrun(chunk.work):
                for target in self._targets:
                    if target.greeted:
                        self._send(target, Notice(busy=min(seconds, MAX_BUSY_SECONDS)))
            self._sizes.record_ours(chunk.tokens, chunk.work, self._record(self._engine.prefill(chunk.parts)))
            self.prefilled_tokens += chunk.tokens
        self._announce(chunk)

    def _announce(self, chunk: Chunk) -> None:
        for target, numbers in chunk.ready.items():
            self._send(target, Notice(ready=numbers))

    def _record_step(self, rows: int, seconds: float) -> float:
        self._sizes.record_step(seconds := self._record(seconds))
        self._steps_to_chunk -= 1
        self.drafted_tokens += rows
        return seconds

    def _record(self, seconds: float) -> float:
        seconds = max(seconds, _LEAST_SECONDS)
        self.steps += 1
        self.busy_seconds += seconds
        return seconds

    def _rotate(self, targets: list[Target]) -> list[Target]:
        turn = self.steps % max(len(targets), 1)
        return targets[turn:] + targets[:turn]
