"""What a target knows about one drafter: its state, its speed and its unanswered asks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from spectre.protocol import Reply, Welcome
from spectre.target.breaker import Breaker
from spectre.target.costs import CostTable

if TYPE_CHECKING:
    from spectre.target.sequence import Sequence

MAX_DEADLINE_SECONDS = 2.0
_SLACK_SECONDS = 0.003
_REMEMBERED_ASKS = 16


class Shape(NamedTuple):
    """The work in an ask: `depth` steps, the first of `first_rows` and the others of `rows`."""

    rows: int
    depth: int
    first_rows: int


@dataclass
class Pending:
    round: int
    depth: int
    sent: float
    expected: float
    deadline: float
    answered: bool = False
    missed: bool = False
    reply: Reply | None = None


class Drafter:
    def __init__(self, peer: int, address: str) -> None:
        self.peer = peer
        self.address = address
        self.connected = False
        self.welcome: Welcome | None = None
        self.fault: str | None = None
        self.is_shared = False
        self.breaker = Breaker()
        self.sequences: dict[int, Sequence] = {}
        self.closed: list[int] = []
        self.next_hello = 0.0
        self.pending: dict[int, Pending] = {}
        self.latest: Pending | None = None
        self._last_arrival = 0.0
        self.forget_speed()

    def forget_speed(self) -> None:
        self.steps = CostTable()
        self._step_rows = 0  # the most that it runs at once, known once it has split a step
        # Latency beyond the draft steps: the link, and queueing behind the drafter's other work.
        self.overhead = 0.0
        self._jitter = 0.0

    def count_ready(self) -> int:
        return sum(sequence.ready for sequence in self.sequences.values())

    @property
    def state(self) -> str:
        if self.fault is not None:
            return self.fault
        if self.welcome is None:
            return "connecting" if self.connected else "down"
        if self.welcome.leaving:
            return "leaving"
        return "unresponsive" if self.breaker.is_open else "up"

    def latency(self, rows: int, depth: int, first_rows: int = 0) -> float:
        """The expected seconds from an ask to its reply."""
        return self.overhead + self._step_seconds(first_rows or rows) + (depth - 1) * self._step_seconds(rows)

    def _step_seconds(self, rows: int) -> float:
        if not 0 < self._step_rows < rows:
            return self.steps.seconds(rows)
        full, rest = divmod(rows, self._step_rows)
        return full * self.steps.seconds(self._step_rows) + (self.steps.seconds(rest) if rest else 0.0)

    def record_ask(self, round_: int, now: float, shape: Shape, is_probe: bool) -> Pending:
        latency = self.latency(*shape)
        # The cost of more rows than were ever measured is a hopeful guess, and no fault of the drafter.
        doubt = 1.0 if self._step_rows else max(shape.rows / max(self.steps.most_rows, 1), 1.0)
        allowed = 2 * latency * doubt + 4 * self._jitter + _SLACK_SECONDS
        # No round waits for a probe.
        if is_probe or not self.steps:
            allowed = MAX_DEADLINE_SECONDS
        self.latest = Pending(
            round_, shape.depth, now, now + latency, now + min(allowed, MAX_DEADLINE_SECONDS)
        )
        self.pending[round_] = self.latest
        if len(self.pending) > _REMEMBERED_ASKS:
            # The oldest stay until their deadlines, or a silent drafter would never be seen to miss one.
            missed = (number for number, pending in self.pending.items() if pending.missed)
            del self.pending[next(missed, list(self.pending)[-2])]
        return self.latest

    def record_reply(self, reply: Reply, arrived: float) -> bool:
        """Learns from a reply, late or not. Returns whether it answers the latest ask in time to be used."""
        pending = self.pending.pop(reply.round, None)
        if pending is None:
            return False
        pending.answered, self.is_shared = True, reply.shared
        if not pending.missed:
            self.breaker.record_reply()
        elapsed = arrived - pending.sent
        backlog, self._last_arrival = max(self._last_arrival - pending.sent, 0.0), arrived
        for rows, steps, seconds in reply.timings:
            self.steps.observe(rows, 1, seconds / steps)
            elapsed -= seconds
        if sum(steps for _, steps, _ in reply.timings) > pending.depth:
            self._step_rows = max(rows for rows, _, _ in reply.timings)
        if reply.superseded:
            return False
        error = min(max(elapsed, 0.0), MAX_DEADLINE_SECONDS) - self.overhead
        # One stall, or a wait behind our own earlier ask, widens the deadline but is no sign of a slow link.
        most = min(max(error - backlog, 0.0), 2 * self.overhead + self.steps.seconds(1) + self._jitter)
        self.overhead += 0.125 * min(error, most)
        self._jitter += 0.25 * (abs(error) - self._jitter)
        if pending is self.latest:
            pending.reply = reply
        return pending is self.latest

    def forget_asks(self) -> None:
        self.pending.clear()
        self.latest = None
