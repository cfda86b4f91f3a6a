"""The drafter's end of the link: greets targets, takes their asks, and works them off in bursts."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from spectre import protocol
from spectre.draft.engine import Engine
from spectre.draft.intake import apply_ask
from spectre.draft.job import Job
from spectre.draft.priority import Valve
from spectre.draft.sequences import Limits, Store, Target
from spectre.draft.stepper import Stepper
from spectre.protocol import MAX_BRANCHES, Ask, Hello, Link, Notice, Welcome
from spectre.settings import Settings
from spectre.transport import Event, EventKind

logger = logging.getLogger(__name__)

# A live target sends a Hello every second, unless one forward keeps it busy for longer.
SILENCE_SECONDS = 120.0


@dataclass
class Faults:
    bad_messages: int = 0
    stale_asks: int = 0
    superseded_asks: int = 0
    refused_sequences: int = 0
    expired_sequences: int = 0
    internal_errors: int = 0


class Service:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        limits: Limits,
        link: Link,
        clock: Callable[[], float],
        tokenizer: str,
        vocab_size: int,
    ) -> None:
        self._engine = engine
        self._link = link
        self._clock = clock
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._decoder = protocol.Decoder(vocab_size)
        self.store = Store(engine, limits)
        self.stepper = Stepper(engine, limits.step_rows, limits.chunk, clock)
        self.valve = Valve(settings)
        self.faults = Faults()
        self.leaving = False

    @property
    def has_work(self) -> bool:
        return any(target.job is not None or target.prefilling for target in self.store.targets.values())

    def run(self, native_present: bool) -> None:
        """One burst: until nothing is queued, or until the valve opens."""
        self.valve.observe(self._clock(), native_present)
        before = self.stepper.steps
        for _ in range(self.valve.burst):
            self.read()
            if not self.step():
                break
        self.valve.record_burst(self.stepper.steps - before, self.has_work)

    def read(self) -> None:
        for event in self._link.receive():
            self._handle(event)
        expiry = self._clock() - SILENCE_SECONDS
        for target in self.store.targets.values():
            if target.last_heard < expiry and target.sequences:
                self.faults.expired_sequences += len(target.sequences)
                self.store.close_all(target)
            self._reply_if_done(target)

    def discard_messages(self) -> None:
        for event in self._link.receive():
            if event.kind != EventKind.MESSAGE:
                self._handle(event)

    def step(self) -> bool:
        """Runs one forward, if there is work for one."""
        targets = self.store.targets.values()
        drafting = [target for target in targets if target.job is not None]
        prefilling = [target for target in targets if target.prefilling]
        if prefilling and (not drafting or self.stepper.prefill_is_due):
            for target, numbers in self.stepper.prefill(prefilling):
                self._send(target, Notice(ready=numbers))
        elif drafting:
            self.stepper.decode(drafting)
            for target in drafting:
                self._reply_if_done(target)
        return bool(drafting or prefilling)

    def drop_everything(self) -> None:
        """Targets learn of it from their next ask, and send their sequences again."""
        for target in self.store.targets.values():
            self._end_job(target)
            self.store.close_all(target)

    def leave(self) -> None:
        self.leaving = True
        logger.info("SPECTRE drafter is leaving: targets were told to move their sequences")
        for target in self.store.targets.values():
            self._welcome(target)
        self.drop_everything()

    def _handle(self, event: Event) -> None:
        targets = self.store.targets
        if event.kind == EventKind.DOWN:
            if event.peer in targets:
                self._end_job(targets[event.peer])
                self.store.close_all(targets[event.peer])
                if targets.pop(event.peer).greeted:
                    logger.info("SPECTRE target %d disconnected", event.peer)
            return
        if event.kind != EventKind.MESSAGE:
            return
        if event.peer not in targets:
            targets[event.peer] = Target(event.peer, event.arrived)
        target = targets[event.peer]
        try:
            message = self._decoder.decode(event.payload)
        except protocol.RemoteError as error:
            self.faults.bad_messages += 1
            if isinstance(error, protocol.VersionError) and not target.greeted and target.complaint is None:
                self._complain(target, f"it speaks {error}; install the same SPECTRE release on both")
                self._welcome(target)
            return
        target.last_heard = event.arrived
        if isinstance(message, Hello):
            self._take_hello(target, message)
        elif isinstance(message, Ask) and target.greeted:
            self._take_ask(target, message)
        else:
            self.faults.bad_messages += 1

    def _take_hello(self, target: Target, hello: Hello) -> None:
        if hello.tokenizer != self._tokenizer:
            self._complain(target, "its tokenizer differs from this model's; pair models of the same family")
        else:
            if not target.greeted:
                logger.info("SPECTRE target %d connected", target.peer)
            target.greeted, target.complaint, target.round = True, None, hello.round
            for number in target.sequences.keys() - hello.sequences:
                self.store.close(target, number)
        self._welcome(target)

    def _take_ask(self, target: Target, ask: Ask) -> None:
        if ask.round <= target.round or self.leaving:
            self.faults.stale_asks += 1
            return
        target.round = ask.round
        job = None
        if ask.depth:
            self._end_job(target)
            job = Job(self._engine, ask.round, ask.depth, self._affordable_fanout(ask))
        for number in ask.closed:
            self.store.close(target, number)
        notice = apply_ask(self.store, target, ask, job)
        self.faults.refused_sequences += len(notice.refused)
        if notice.prefilling or notice.missing or notice.refused:
            self._send(target, notice)
        if job is not None:
            target.job = job

    def _affordable_fanout(self, ask: Ask) -> int:
        """Branches come only from idle capacity: no native request, and rows that no target needs."""
        limits = self.store.limits
        if ask.fanout == 1 or not ask.entries or not limits.can_fork or not self.valve.is_idle:
            return 1
        others = sum(len(t.job.rows) for t in self.store.targets.values() if t.job is not None)
        rows = min(limits.step_rows - others, MAX_BRANCHES, self._engine.spare_rows() + len(ask.entries))
        return max(1, min(ask.fanout, rows // len(ask.entries)))

    def _reply_if_done(self, target: Target) -> None:
        if target.job is not None and target.job.is_done:
            self._end_job(target)

    def _end_job(self, target: Target) -> None:
        if target.job is not None:
            job, target.job = target.job, None
            reply = job.finish(shared=not self.valve.is_idle)
            self.faults.superseded_asks += reply.superseded
            self._send(target, reply)

    def _welcome(self, target: Target) -> None:
        store = self.store
        load = store.occupancy, self.valve.native_load
        self._send(
            target, Welcome(self._tokenizer, self._vocab_size, store.limits.length, *load, self.leaving)
        )

    def _complain(self, target: Target, complaint: str) -> None:
        if complaint != target.complaint:
            target.complaint = complaint
            logger.warning("SPECTRE target %d refused: %s", target.peer, complaint)

    def _send(self, target: Target, message: protocol.Message) -> None:
        self._link.send(target.peer, protocol.encode(message))
