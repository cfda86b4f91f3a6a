"""The drafter's end of the link: greets targets, takes their asks, and works them off in bursts."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spectre.draft.engine import Engine
from spectre.draft.inbox import Inbox
from spectre.draft.intake import apply_ask
from spectre.draft.job import Job
from spectre.draft.priority import Valve
from spectre.draft.sequences import Limits, Store, Target
from spectre.draft.stepper import Stepper
from spectre.link import protocol
from spectre.link.events import Event, Link
from spectre.link.protocol import MAX_BRANCHES, Ask, Hello, Notice, Welcome
from spectre.settings import MAX_WIDTH, Settings

logger = logging.getLogger(__name__)

# A live target sends a Hello every second, unless one forward keeps it busy for longer.
SILENCE_SECONDS = 120.0
# A turn starts on no further message once it has spent this long on reading them.
READ_SECONDS = 0.005


@dataclass
class Faults:
    bad_messages: int = 0
    dropped_messages: int = 0
    stale_asks: int = 0
    superseded_asks: int = 0
    refused_sequences: int = 0
    expired_sequences: int = 0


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
        self._inbox = Inbox(link)
        self._clock = clock
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._decoder = protocol.Decoder(vocab_size)
        self.store = Store(engine, limits)
        self.stepper = Stepper(engine, limits.step_rows, limits.chunk)
        self.valve = Valve(settings)
        self.faults = Faults()
        self.leaving = False

    @property
    def has_work(self) -> bool:
        targets = self.store.targets.values()
        return bool(self._inbox) or any(target.job is not None or target.prefilling for target in targets)

    def run(self, native_present: bool) -> None:
        """One turn: until nothing is queued, or until the valve opens."""
        for _ in self.turn(native_present):
            pass

    def turn(self, native_present: bool) -> Iterator[None]:
        """The same, with a pause after each chain or chunk."""
        self.valve.observe(self._clock(), native_present)
        first, steps_left, seconds_left = self.stepper.steps, self.valve.burst, READ_SECONDS
        while steps_left > 0:
            seconds_left -= self.read(seconds_left)
            before = self.stepper.steps
            if not self.step(steps_left):
                break
            steps_left -= max(1, self.stepper.steps - before)
            yield
        self.valve.record_burst(self.stepper.steps - first, self.has_work)

    def read(self, seconds: float = READ_SECONDS) -> float:
        """Acts on messages until `seconds` have passed, and returns how many did."""
        self._collect()
        now = started = self._clock()
        while now - started < seconds and (event := self._inbox.take_message()):
            self._handle(event)
            now = self._clock()
        for target in self.store.targets.values():
            if target.last_heard < now - SILENCE_SECONDS and target.peer not in self._inbox:
                self.faults.expired_sequences += len(target.sequences)
                self.store.close_all(target)
            self._reply_if_done(target)
        return now - started

    def discard_messages(self) -> None:
        self._collect()
        self._inbox.discard_messages()

    def step(self, most_steps: int = MAX_WIDTH) -> bool:
        """Runs one chain or one chunk, if there is work for one."""
        targets = self.store.targets.values()
        drafting = [target for target in targets if target.job is not None]
        prefilling = [target for target in targets if target.prefilling]
        if prefilling:
            most_steps = min(most_steps, self.stepper.steps_until_prefill)
        if drafting and most_steps:
            self.stepper.decode(drafting, most_steps, self._inbox.collect)
            for target in drafting:
                self._reply_if_done(target)
        elif prefilling:
            for target, numbers in self.stepper.prefill(prefilling):
                self._send(target, Notice(ready=numbers))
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

    def _collect(self) -> None:
        """A target that has gone is forgotten at once, however many messages wait."""
        self._inbox.collect()
        self.faults.dropped_messages = self._inbox.dropped
        for peer in self._inbox.take_departed():
            if target := self.store.targets.get(peer):
                self._end_job(target)
                self.store.close_all(target)
                del self.store.targets[peer]
                if target.greeted:
                    logger.info("SPECTRE target %d disconnected", peer)

    def _handle(self, event: Event) -> None:
        targets = self.store.targets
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
            self.store.close(target, target.sequences.keys() - hello.sequences)
        self._welcome(target)

    def _take_ask(self, target: Target, ask: Ask) -> None:
        if ask.round <= target.round or self.leaving:
            self.faults.stale_asks += 1
            return
        target.round = ask.round
        if ask.depth:
            self._end_job(target)
        self.store.close(target, ask.closed)
        starts, notice = apply_ask(self.store, target, ask)
        self.faults.refused_sequences += len(notice.refused)
        if notice.prefilling or notice.missing or notice.refused:
            self._send(target, notice)
        if ask.depth:
            fanout = self._affordable_fanout(ask.fanout, len(starts))
            target.job = Job(self.store, target, ask, starts, fanout)

    def _affordable_fanout(self, fanout: int, sequences: int) -> int:
        """Branches come only from idle capacity: no native request, and rows that no target needs."""
        if fanout == 1 or not sequences or not self.valve.is_idle:
            return 1
        others = sum(target.job.demand for target in self.store.targets.values() if target.job is not None)
        rows = min(self.store.limits.step_rows - others, MAX_BRANCHES, self._engine.spare_rows() + sequences)
        return max(1, min(fanout, rows // sequences))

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
