"""What a target knows about one drafter: its state, its speed and its unanswered asks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from spectre.protocol import Reply, Welcome
from spectre.target.breaker import Breaker
from spectre.target.costs import CostTable

if TYPE_CHECKING:
    from spectre.target.sequence import Sequence

MAX_DEADLINE_SECONDS = 2.0
_SLACK_SECONDS = 0.003
_REMEMBERED_ASKS = 16


@dataclass
class Pending:
    round: int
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
        first = self.steps.seconds(first_rows or rows)
        return self.overhead + first + (depth - 1) * self.steps.seconds(rows)

    def record_ask(self, round_: int, now: float, latency: float, is_probe: bool) -> Pending:
        allowed = 2 * latency + 4 * self._jitter + _SLACK_SECONDS
        # A probe makes the drafter catch up on every round since the last, and no round waits for it.
        if is_probe or not self.steps:
            allowed = MAX_DEADLINE_SECONDS
        self.latest = Pending(round_, now, now + latency, now + min(allowed, MAX_DEADLINE_SECONDS))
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
