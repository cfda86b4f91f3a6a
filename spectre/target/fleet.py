"""The target's end of the link: greets drafters, sends them asks, and reads what they send."""

from collections.abc import Callable

from msgspec.structs import replace

from spectre.link import protocol
from spectre.link.events import Event, EventKind, Link
from spectre.link.protocol import (
    DRAFT_HEADROOM,
    PAGE_TOKENS,
    Ask,
    Hello,
    Notice,
    Page,
    Reply,
    Welcome,
    encode,
)
from spectre.link.translation import FILLER
from spectre.link.vocabulary import Vocabulary
from spectre.settings import RELEASE
from spectre.target.causes import NO_DRAFTER
from spectre.target.drafter import NO_WELCOME, Breaker, Drafter
from spectre.target.placements import SHORTEST_CONTEXT, Placements
from spectre.target.speed import Speed
from spectre.target.state_log import StateLog
from spectre.target.stats import Totals
from spectre.target.tuning import CATCH_UP_ROWS, HELLO_SECONDS

_PAGES_A_HELLO = 64  # which take the scheduler about a millisecond
_FAULTS = {EventKind.REFUSED: "not authorised", EventKind.FOREIGN: "wrong port"}


class Fleet:
    def __init__(
        self, link: Link, clock: Callable[[], float], vocabulary: Vocabulary, vocab_size: int
    ) -> None:
        self._link, self.clock, self.totals = link, clock, Totals()
        self._tokenizer, self._vocab_size = vocabulary.whole, vocab_size
        self._tokens = vocabulary.tokens[: min(vocab_size, protocol.MAX_VOCABULARY)]
        self._decoder = protocol.Decoder(vocab_size)
        self._log = StateLog(clock)
        self._asks = self._flushes = 0
        self.placements, self._surveyed = Placements(), (0, 0)
        self.drafters: dict[int, Drafter] = {}
        self.usable: list[Drafter] = []

    @property
    def placed(self) -> int:
        return sum(len(drafter.sequences) for drafter in self.drafters.values())

    def add(self, peer: int, address: str) -> None:
        self.drafters[peer] = Drafter(peer, address)
        self._log.open(address)

    def remove(self, peer: int) -> None:
        drafter = self.drafters.pop(peer)
        self.placements.vacate(drafter)
        self._log.close(drafter.address)
        self._review()

    def ask(self, drafter: Drafter, ask: Ask) -> int:
        """Completes and sends it, and returns its number."""
        entries, branches = ask.entries, ask.branches
        if (size := drafter.welcome.vocab_size) < self._vocab_size:
            entries = [(n, at, _known(new, size), _known(tested, size)) for n, at, new, tested in entries]
            branches = [(n, _known(tokens, size), parents) for n, tokens, parents in branches]
        self._asks += 1
        opened = drafter.find(entry[0] for entry in entries if not entry[1])
        scopes = [(placement.number, scope) for placement in opened if (scope := placement.request.scope)]
        sampling = [(placement.number, own) for placement in opened if (own := placement.sampling)]
        lengths = [(placement.number, placement.length + DRAFT_HEADROOM) for placement in opened]
        ask = replace(ask, round=self._asks, entries=entries, branches=branches, closed=drafter.take_closed())
        if opened:
            ask = replace(ask, scopes=scopes, sampling=sampling, lengths=lengths)
        if any(len(entry[2]) > CATCH_UP_ROWS for entry in entries):
            drafter.expect_silence(self.clock())
        self._link.send(drafter.peer, encode(ask))
        return self._asks

    def poll(self, timeout: float = 0.0) -> None:
        """Reads what has arrived, greets, and counts the replies that are overdue."""
        for event in self._link.receive(timeout):
            if event.peer in self.drafters:
                self._handle(self.drafters[event.peer], event)
        now = self.clock()
        for drafter in self.drafters.values():
            if drafter.connected and now >= drafter.next_hello:
                drafter.next_hello = now + HELLO_SECONDS
                self._greet(drafter)
            for pending in drafter.pending.values():
                if now >= pending.due and not pending.missed:
                    self.totals.timeouts += 1
                    self.totals.breaker_trips += drafter.record_miss(pending, now)
        self._review()

    def pass_round(self) -> None:
        self.placements.pass_round()
        for drafter in self.drafters.values():
            if drafter.breaker.pass_round():
                drafter.next_hello = 0.0
        self.poll()
        if self.placements.epoch != self._surveyed:
            self._surveyed = self.placements.epoch
            for drafter in self.usable:
                drafter.review_contexts()

    def tend(self) -> None:
        """Keeps the link going between rounds."""
        self.poll()
        for drafter in self.drafters.values():
            if drafter.closed:
                self.ask(drafter, Ask(0, []))

    def recall(self) -> None:
        """Takes every sequence back, and has the drafters free all KV of our prompts."""
        self._flushes += 1  # Every Hello carries it, so a lost one only delays that.
        for drafter in self.drafters.values():
            self.placements.vacate(drafter)
            drafter.seen.clear()
            drafter.next_hello = 0.0
        self.tend()

    def forget_speeds(self) -> None:
        for drafter in self.drafters.values():
            drafter.speed = Speed()
            drafter.review_contexts()

    def outage(self) -> str | None:
        """Why no drafter can be asked, if none can."""
        if self.usable:
            return None
        drafters, now = self.drafters.values(), self.clock()
        resting = {drafter.why_resting(now) for drafter in drafters if drafter.state == "unresponsive"}
        faults = {drafter.fault for drafter in drafters if drafter.fault}
        return min(resting or faults, default=NO_DRAFTER)

    def _greet(self, drafter: Drafter) -> None:
        drafter.owes_welcome = True
        hello = Hello(
            self._tokenizer, self._asks, [*drafter.sequences], len(self._tokens), self._flushes, RELEASE
        )
        self._link.send(drafter.peer, encode(hello))

    def _handle(self, drafter: Drafter, event: Event) -> None:
        if event.kind != EventKind.MESSAGE:
            self.placements.vacate(drafter)
            drafter.take_closed(len(drafter.closed))
            drafter.seen.clear()
            drafter.connected, drafter.fault = event.kind == EventKind.UP, _FAULTS.get(event.kind)
            drafter.welcome, drafter.breaker, drafter.next_hello = NO_WELCOME, Breaker(), 0.0
            drafter.peer_release, drafter.wanted = None, -1
            return
        try:
            message = self._decoder.decode(event.payload)
        except protocol.RemoteError as error:
            self.totals.bad_messages += 1
            if isinstance(error, protocol.VersionError) and drafter.welcome is NO_WELCOME:
                drafter.fault, drafter.peer_release = "version mismatch", error.release
            return
        if isinstance(message, Reply):
            if not drafter.record_reply(message, event.arrived):
                self.totals.stale_replies += not message.superseded
                # Too late to use, but it shows who is ready, in case that Notice was lost.
                self.placements.mark(drafter.find(number for number, _, _ in message.drafts), ready=True)
        elif isinstance(message, Notice):
            if message.busy:
                drafter.expect_silence(event.arrived, message.busy)
            self.totals.refused_sequences += self.placements.take_notice(drafter, message)
        elif isinstance(message, Welcome):
            self._take_welcome(drafter, message)
        else:
            self.totals.bad_messages += 1

    def _take_welcome(self, drafter: Drafter, welcome: Welcome) -> None:
        drafter.peer_release, was_owed, drafter.owes_welcome = welcome.release, drafter.owes_welcome, False
        if welcome.wants is None:
            drafter.welcome, drafter.fault = welcome, self._fault_of(drafter, welcome)
            drafter.breaker.record_probe_answer(self.clock())
            return
        drafter.welcome, drafter.fault = NO_WELCOME, None
        if was_owed:  # or a flood of Welcomes would hold up the scheduler
            self._send_pages(drafter, welcome.wants)

    def _send_pages(self, drafter: Drafter, wanted: int) -> None:
        firsts = range(wanted, len(self._tokens), PAGE_TOKENS)[:_PAGES_A_HELLO]
        for first in firsts:
            self._link.send(drafter.peer, encode(Page(first, [*self._tokens[first : first + PAGE_TOKENS]])))
        if firsts and wanted > drafter.wanted:  # While it makes progress, the next ones follow at once.
            drafter.wanted, drafter.next_hello = wanted, 0.0

    def _fault_of(self, drafter: Drafter, welcome: Welcome) -> str | None:
        if drafter.replica_of is not None and drafter.replica_of not in welcome.replicas:
            return "not a replica"
        if welcome.tokenizer != self._tokenizer:
            return "tokenizer mismatch"
        return "context too short" if welcome.max_length < SHORTEST_CONTEXT else None

    def _review(self) -> None:
        self.usable = [drafter for drafter in self.drafters.values() if drafter.state == "up"]
        for drafter in self.drafters.values():
            state = drafter.state
            # A resting drafter keeps its requests and their KV, unless another can take them now.
            if state != "up" and drafter.sequences and (self.usable or state != "unresponsive"):
                self.placements.vacate(drafter)
            self._log.note(drafter.address, state)


def _known(tokens: list[int], vocab_size: int) -> list[int]:
    """Replaces the ids that are beyond the drafter's embedding."""
    if tokens and max(tokens) >= vocab_size:
        return [token if token < vocab_size else FILLER for token in tokens]
    return tokens
