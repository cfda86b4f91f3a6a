"""What a target knows about one drafter: its state, its sequences and its unanswered asks."""

from collections.abc import Iterable
from dataclasses import dataclass

from spectre.link.protocol import Reply, Welcome
from spectre.policy.values import DrafterState, Growth
from spectre.settings import MAX_BATCH_SIZE
from spectre.target.affinity import Seen
from spectre.target.causes import PREFILLING, TOO_SLOW, UNMEASURED
from spectre.target.speed import Speed
from spectre.target.tuning import (
    DEADLINE_LATENCIES,
    MAX_DEADLINE_SECONDS,
    MISSES_TO_OPEN,
    REST_ROUNDS,
    REST_SECONDS,
)
from spectre.target.window import Window

_REMEMBERED_ASKS = 16
NO_WELCOME = Welcome("", 0, 0)


@dataclass(eq=False, slots=True)
class Placement(Window):
    """A request's place on a drafter."""

    turned_away: str | None = None  # why there was no room for it, until a drafter takes it
    needs_room: bool = False  # It was refused, so no token is sent until a drafter has reserved room for all.
    retry_round: int = 0
    max_length: int = 0  # what its drafter can hold of it, which is less if that splits its tokens
    drafter: "Drafter | None" = None
    number: int = 0  # fresh each time that it is placed
    ready: bool = False
    sent: int = 0

    @property
    def missed(self) -> int:
        """Tokens that the drafter was not sent, beyond the one that any round adds."""
        return max(len(self.request.tokens) - self.skip - self.sent - 1, 0)


@dataclass
class Pending:
    growth: Growth
    context: int
    sent: float
    work: float  # the seconds that its steps should take
    expected: float
    deadline: float
    due: float  # when it is a miss
    for_traffic: bool
    behind_prefill: bool = False
    missed: bool = False
    reply: Reply | None = None

    def postpone(self, until: float) -> None:
        """No round waits past the deadline, but work on a prompt is no fault."""
        self.behind_prefill, self.due = True, max(self.due, self.sent + MAX_DEADLINE_SECONDS, until)


class Breaker:
    """Keeps a target from waiting on a drafter that has stopped answering."""

    def __init__(self) -> None:
        self.is_open, self._misses = False, 0
        self._rounds_left, self._rest_ends = 0, 0.0

    def record_reply(self) -> None:
        if not self.is_open:
            self._misses = 0

    def record_miss(self, now: float) -> bool:
        """Returns whether this miss opened the breaker."""
        self._misses += 1
        if self.is_open or self._misses < MISSES_TO_OPEN:
            return False
        self.is_open = True
        self._rounds_left, self._rest_ends = REST_ROUNDS, now + REST_SECONDS
        return True

    def pass_round(self) -> bool:
        """Returns whether the rest ended with this round, so that a probe is due."""
        self._rounds_left -= 1
        return self.is_open and self._rounds_left == 0

    def record_probe_answer(self, now: float) -> None:
        if self.is_open and (self._rounds_left <= 0 or now >= self._rest_ends):
            self.is_open = False
            # On probation: one more miss opens it again.
            self._misses = MISSES_TO_OPEN - 1


class Drafter:
    def __init__(self, peer: int, address: str) -> None:
        self.peer, self.address = peer, address
        self.connected, self.welcome, self.next_hello = False, NO_WELCOME, 0.0
        self.fault: str | None = None
        self.peer_release: str | None = None
        self.wanted = -1  # the latest of our tokens from which it wanted their bytes
        self.owes_welcome = False
        self.replica_of: int | None = None  # the port of the drafter that listed it, if nobody named it
        self.breaker, self.speed, self.is_shared = Breaker(), Speed(), False
        self.sequences: dict[int, Placement] = {}
        self.seen = Seen()
        self.prefilling: set[int] = set()
        self.closed: list[int] = []  # and not yet told of it
        self.pending: dict[int, Pending] = {}
        self.awaited: Pending | None = None  # the latest ask, until it is answered
        self._last_arrival = 0.0
        self._last_round = 0
        self._busy_until, self._busy_round = 0.0, 0  # or until it answers a later ask than that
        self._rest_reason, self._reason_ends = TOO_SLOW, 0.0

    def release(self, placement: Placement) -> None:
        del self.sequences[placement.number]
        self.end_prefills([placement.number])
        self.closed.append(placement.number)

    def take_closed(self, count: int = MAX_BATCH_SIZE) -> list[int]:
        taken, self.closed = self.closed[:count], self.closed[count:]
        return taken

    def find(self, numbers: Iterable[int]) -> list[Placement]:
        return [self.sequences[number] for number in numbers if number in self.sequences]

    def count_ready(self) -> int:
        return len([placement for placement in self.sequences.values() if placement.ready])

    @property
    def state(self) -> str:
        if self.fault is not None:
            return self.fault
        if self.welcome is NO_WELCOME:
            return "connecting" if self.connected else "down"
        if self.welcome.leaving:
            return "leaving"
        return "unresponsive" if self.breaker.is_open else "up"

    def why_resting(self, now: float) -> str:
        """A reason lasts for one rest, and the time to answer its probe."""
        return self._rest_reason if now < self._reason_ends else TOO_SLOW

    def snapshot(self) -> DrafterState:
        speed, load = self.speed, (self.welcome.max_length, len(self.sequences), self.is_shared)
        return DrafterState(speed.steps, self.welcome.step_rows, speed.delay, speed.prefill_delay, *load)

    def review_contexts(self) -> None:
        if lengths := [p.length for number, p in self.sequences.items() if number not in self.prefilling]:
            self.speed.context = sum(lengths) // len(lengths)

    def start_prefills(self, numbers: list[int]) -> None:
        if held := self.sequences.keys() & numbers:
            self.prefilling |= held
            for pending in self.pending.values():
                pending.postpone(0.0)

    def expect_silence(self, now: float, seconds: float = 0.0) -> None:
        """It has a prompt to read, or has announced a chunk of so many seconds.

        Only its own word puts off the earlier asks, or a stream of prompts would hide that it has died.
        """
        until = now + DEADLINE_LATENCIES * seconds if seconds else 0.0
        for pending in self.pending.values():
            pending.postpone(until)
        self._busy_until = max(self._busy_until, until, now + MAX_DEADLINE_SECONDS)
        self._busy_round = self._last_round

    def end_prefills(self, numbers: Iterable[int]) -> None:
        self.prefilling.difference_update(numbers)
        if not self.prefilling:
            self.speed.prefill_delay = 0.0

    def record_ask(
        self, round_: int, now: float, growth: Growth, rows: tuple[int, int], is_probe: bool
    ) -> Pending:
        """`rows` are those of its first step, and of the later ones."""
        speed, state = self.speed, self.snapshot()
        first, later = (state.step(count, speed.context) for count in rows)
        work = max(first + ((growth.least or growth.depth) - 1) * later, growth.seconds)
        latency = speed.delay + speed.prefill_delay + work
        allowed = speed.allowance(latency, min(rows[1], self.welcome.step_rows))
        is_busy = bool(self.prefilling) or now < self._busy_until
        if is_busy and any(p.deadline <= now < p.due for p in self.pending.values()):
            allowed = 0.0  # It is in a long chunk, or has died in one.
        elif is_probe or not speed.is_measured:  # No round waits for a probe.
            allowed = MAX_DEADLINE_SECONDS
        deadline = now + min(allowed, MAX_DEADLINE_SECONDS)
        traffic = any(placement.request.is_traffic for placement in self.sequences.values())
        ask = Pending(growth, speed.context, now, work, now + latency, deadline, deadline, traffic)
        if is_busy:
            ask.postpone(self._busy_until)
        self.awaited = self.pending[round_] = ask
        self._last_round = round_
        if len(self.pending) > _REMEMBERED_ASKS:
            # The oldest stay until their deadlines, or a silent drafter would never be seen to miss one.
            missed = (number for number, pending in self.pending.items() if pending.missed)
            del self.pending[next(missed, list(self.pending)[-2])]
        return ask

    def record_miss(self, pending: Pending, now: float) -> bool:
        """Returns whether this miss opened the breaker."""
        pending.missed = True
        if not self.breaker.record_miss(now):
            return False
        reason = PREFILLING if pending.behind_prefill else TOO_SLOW
        self._rest_reason = reason if pending.for_traffic else UNMEASURED
        self._reason_ends = now + REST_SECONDS + MAX_DEADLINE_SECONDS
        return True

    def record_reply(self, reply: Reply, arrived: float) -> bool:
        """Learns from a reply, late or not. Returns whether it answers the latest ask in time to be used."""
        pending = self.pending.pop(reply.round, None)
        if pending is None:
            return False
        self.is_shared = reply.shared
        if reply.round > self._busy_round:
            self._busy_until = 0.0
        if not pending.missed:
            self.breaker.record_reply()
        self._learn_speed(pending, reply, arrived)
        if self.prefilling:  # in case a Notice was lost
            self.end_prefills(number for number, _, _ in reply.drafts)
        if pending is self.awaited:
            self.awaited, pending.reply = None, None if reply.superseded else reply
        return pending.reply is not None

    def forget_asks(self) -> None:
        self.pending.clear()
        self.awaited = None

    def _learn_speed(self, pending: Pending, reply: Reply, arrived: float) -> None:
        backlog, self._last_arrival = max(self._last_arrival - pending.sent, 0.0), arrived
        # Longer contexts that became ready meanwhile may have been in these steps.
        self.speed.observe_steps(reply.timings, max(pending.context, self.speed.context))
        if reply.superseded:
            return
        delay = arrived - pending.sent - sum(seconds for _, _, seconds in reply.timings)
        delay = min(max(delay, 0.0), MAX_DEADLINE_SECONDS)
        if not pending.behind_prefill:
            self.speed.observe_delay(delay, backlog)
        elif self.prefilling and reply.drafts:
            self.speed.observe_prefill_delay(delay)
