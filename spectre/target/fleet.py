"""The target's end of the link: greets drafters, reads what they send, and places sequences on them."""

from __future__ import annotations

from collections.abc import Callable

from spectre.link import protocol
from spectre.link.events import Event, EventKind, Link
from spectre.link.protocol import Hello, Notice, Reply, Welcome
from spectre.target.breaker import Breaker
from spectre.target.causes import DRAFTER_FULL, NO_DRAFTER
from spectre.target.drafter import Drafter
from spectre.target.sequence import SHORTEST_CONTEXT, Sequence
from spectre.target.state_log import StateLog
from spectre.target.totals import Totals

HELLO_SECONDS = 1.0
_RETRY_ROUNDS = 32
_FAULTS = {EventKind.REFUSED: "not authorised", EventKind.FOREIGN: "wrong port"}


class Fleet:
    def __init__(
        self, link: Link, clock: Callable[[], float], tokenizer: str, vocab_size: int, totals: Totals
    ) -> None:
        self._link = link
        self._clock = clock
        self._tokenizer = tokenizer
        self._decoder = protocol.Decoder(vocab_size)
        self._totals = totals
        self._log = StateLog(clock)
        self._last_number = 0
        self.round = 0  # numbers the asks
        self.verifies = 0
        self.changes = 0  # to where sequences stand
        self.drafters: dict[int, Drafter] = {}
        self.usable: list[Drafter] = []

    def add(self, peer: int, address: str) -> None:
        self.drafters[peer] = Drafter(peer, address)
        self._log.open(address)

    def remove(self, peer: int) -> None:
        drafter = self.drafters.pop(peer)
        self._vacate(drafter)
        self._log.close(drafter.address)
        self._review()

    def send(self, drafter: Drafter, message: protocol.Message) -> None:
        self._link.send(drafter.peer, protocol.encode(message))

    def poll(self, timeout: float = 0.0) -> None:
        """Reads what has arrived, greets, and counts the replies that are overdue."""
        for event in self._link.receive(timeout):
            if event.peer in self.drafters:
                self._handle(self.drafters[event.peer], event)
        now = self._clock()
        for drafter in self.drafters.values():
            if drafter.connected and now >= drafter.next_hello:
                drafter.next_hello = now + HELLO_SECONDS
                self.send(drafter, Hello(self._tokenizer, self.round, list(drafter.sequences)))
            for pending in drafter.pending.values():
                if now >= pending.due and not pending.missed:
                    self._totals.timeouts += 1
                    self._totals.breaker_trips += drafter.record_miss(pending, now)
        self._review()

    def outage(self) -> str | None:
        """Why no drafter can be asked, if none can."""
        if self.usable:
            return None
        drafters, now = self.drafters.values(), self._clock()
        resting = {drafter.why_resting(now) for drafter in drafters if drafter.state == "unresponsive"}
        faults = {drafter.fault for drafter in drafters if drafter.fault}
        return min(resting or faults, default=NO_DRAFTER)

    def pass_round(self) -> None:
        self.verifies += 1
        for drafter in self.drafters.values():
            if drafter.breaker.pass_round():
                drafter.next_hello = 0.0

    def place(self, sequence: Sequence, keep: float) -> Drafter:
        """Gives the sequence to the usable drafter that promises the quickest reply."""
        self.withdraw(sequence)
        # A drafter not yet measured borrows the best speed, so that it gets tried.
        best_step = min((d.speed.latency(1, 1) for d in self.usable if d.speed.steps), default=1.0)

        def delay(drafter: Drafter) -> float:
            assert drafter.welcome is not None
            step = drafter.speed.latency(1, 1) if drafter.speed.steps else best_step
            load = drafter.welcome.occupancy + drafter.welcome.native_load
            return step * (len(drafter.sequences) + 1) * (1 + 2 * load)

        drafter = min(self.usable, key=delay)
        assert drafter.welcome is not None
        self._last_number += 1
        self.changes += 1
        sequence.drafter, sequence.number, sequence.sent = drafter, self._last_number, 0
        sequence.cut(keep, drafter.welcome.max_length)
        drafter.sequences[sequence.number] = sequence
        return drafter

    def withdraw(self, sequence: Sequence) -> None:
        drafter = sequence.drafter
        if drafter is not None:
            self.changes += 1
            del drafter.sequences[sequence.number]
            drafter.end_prefills([sequence.number])
            if sequence.sent:
                drafter.closed.append(sequence.number)
            sequence.drafter, sequence.ready = None, False

    @property
    def placed(self) -> int:
        return sum(len(drafter.sequences) for drafter in self.drafters.values())

    def _handle(self, drafter: Drafter, event: Event) -> None:
        if event.kind != EventKind.MESSAGE:
            self._vacate(drafter)
            drafter.closed.clear()
            drafter.connected = event.kind == EventKind.UP
            drafter.fault = _FAULTS.get(event.kind)
            drafter.welcome, drafter.breaker, drafter.next_hello = None, Breaker(), 0.0
            return
        try:
            message = self._decoder.decode(event.payload)
        except protocol.RemoteError as error:
            self._totals.bad_messages += 1
            if isinstance(error, protocol.VersionError) and drafter.welcome is None:
                drafter.fault = "version mismatch"
            return
        if isinstance(message, Reply):
            self._take_reply(drafter, message, event.arrived)
        elif isinstance(message, Notice):
            self._take_notice(drafter, message)
        elif isinstance(message, Welcome):
            self._take_welcome(drafter, message)
        else:
            self._totals.bad_messages += 1

    def _take_welcome(self, drafter: Drafter, welcome: Welcome) -> None:
        drafter.welcome, drafter.fault = welcome, None
        if welcome.tokenizer != self._tokenizer:
            drafter.fault = "tokenizer mismatch"
        elif welcome.max_length < SHORTEST_CONTEXT:
            drafter.fault = "context too short"
        drafter.breaker.record_probe_answer(self._clock())

    def _take_reply(self, drafter: Drafter, reply: Reply, arrived: float) -> None:
        if drafter.record_reply(reply, arrived):
            return
        self._totals.stale_replies += not reply.superseded
        # Too late to use, but it shows who is ready, in case that Notice was lost.
        for number, _, _ in reply.drafts:
            if number in drafter.sequences:
                drafter.sequences[number].ready = True

    def _take_notice(self, drafter: Drafter, notice: Notice) -> None:
        held = drafter.sequences
        self.changes += 1
        drafter.start_prefills(notice.prefilling)
        drafter.end_prefills(notice.ready + [number for number, _ in notice.missing])
        for numbers, ready in ((notice.prefilling, False), (notice.ready, True)):
            for number in numbers:
                if number in held:
                    held[number].ready, held[number].turned_away = ready, None
        for number, length in notice.missing:
            if number in held:
                held[number].sent = min(held[number].sent, length)
                held[number].ready = False
        for number in notice.refused:
            if number in held:
                self._totals.refused_sequences += 1
                held[number].retry_round = self.verifies + _RETRY_ROUNDS
                held[number].turned_away = DRAFTER_FULL
                self.withdraw(held[number])

    def _review(self) -> None:
        self.usable = [drafter for drafter in self.drafters.values() if drafter.state == "up"]
        for drafter in self.drafters.values():
            state = drafter.state
            # A resting drafter keeps its sequences and their KV, unless another can take them now.
            if state != "up" and drafter.sequences and (self.usable or state != "unresponsive"):
                self._vacate(drafter)
            self._log.note(drafter.address, state)

    def _vacate(self, drafter: Drafter) -> None:
        for sequence in list(drafter.sequences.values()):
            self.withdraw(sequence)
        drafter.forget_asks()
