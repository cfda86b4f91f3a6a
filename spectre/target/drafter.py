"""What a target knows about one drafter: its state, its sequences and its unanswered asks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from spectre.link.protocol import Reply, Welcome
from spectre.target.breaker import REST_SECONDS, Breaker
from spectre.target.causes import PREFILLING, TOO_SLOW, UNMEASURED
from spectre.target.speed import Shape, Speed, context_band

if TYPE_CHECKING:
    from spectre.target.sequence import Sequence

MAX_DEADLINE_SECONDS = 2.0
_REMEMBERED_ASKS = 16


@dataclass
class Pending:
    round: int
    depth: int
    band: int
    sent: float
    expected: float
    deadline: float
    behind_prefill: bool
    for_traffic: bool
    answered: bool = False
    missed: bool = False
    reply: Reply | None = None

    @property
    def due(self) -> float:
        """When it is a miss. No round waits past the deadline, but a chunk of our own prompt is no fault."""
        return self.sent + MAX_DEADLINE_SECONDS if self.behind_prefill else self.deadline


class Drafter:
    def __init__(self, peer: int, address: str) -> None:
        self.peer = peer
        self.address = address
        self.connected = False
        self.welcome: Welcome | None = None
        self.fault: str | None = None
        self.is_shared = False
        self.breaker = Breaker()
        self.speed = Speed()
        self.sequences: dict[int, Sequence] = {}
        self.prefilling: set[int] = set()
        self.closed: list[int] = []
        self.next_hello = 0.0
        self.pending: dict[int, Pending] = {}
        self.latest: Pending | None = None
        self._last_arrival = 0.0
        self._excuse, self._excused_until = TOO_SLOW, 0.0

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

    def why_resting(self, now: float) -> str:
        """An excuse lasts for one rest, and the time to answer its probe."""
        return self._excuse if now < self._excused_until else TOO_SLOW

    def review_contexts(self) -> None:
        prefilling = self.prefilling
        lengths = [len(s.tokens) - s.skip for number, s in self.sequences.items() if number not in prefilling]
        if lengths:
            self.speed.move_to(context_band(sum(lengths) // len(lengths)))

    def start_prefills(self, numbers: list[int]) -> None:
        if held := self.sequences.keys() & numbers:
            self.prefilling |= held
            for pending in self.pending.values():
                pending.behind_prefill = True

    def end_prefills(self, numbers: Iterable[int]) -> None:
        self.prefilling.difference_update(numbers)
        if not self.prefilling:
            self.speed.prefill_delay = 0.0

    def record_ask(self, round_: int, now: float, shape: Shape, is_probe: bool) -> Pending:
        latency, allowed = self.speed.expect(shape)
        # No round waits for a probe.
        if is_probe or not self.speed.steps:
            allowed = MAX_DEADLINE_SECONDS
        elif self.prefilling and any(p.deadline <= now < p.due for p in self.pending.values()):
            allowed = 0.0  # It is in a long chunk, or has died in one.
        self.latest = self.pending[round_] = Pending(
            round_,
            shape.depth,
            self.speed.band,
            sent=now,
            expected=now + latency,
            deadline=now + min(allowed, MAX_DEADLINE_SECONDS),
            behind_prefill=bool(self.prefilling),
            for_traffic=any(sequence.is_traffic for sequence in self.sequences.values()),
        )
        if is_probe:
            self.speed.count_probe()
        if len(self.pending) > _REMEMBERED_ASKS:
            # The oldest stay until their deadlines, or a silent drafter would never be seen to miss one.
            missed = (number for number, pending in self.pending.items() if pending.missed)
            del self.pending[next(missed, list(self.pending)[-2])]
        return self.latest

    def record_miss(self, pending: Pending, now: float) -> bool:
        """Returns whether this miss opened the breaker."""
        pending.missed = True
        if not self.breaker.record_miss(now):
            return False
        self._excuse = PREFILLING if pending.behind_prefill else TOO_SLOW
        if not pending.for_traffic:
            self._excuse = UNMEASURED
        self._excused_until = now + REST_SECONDS + MAX_DEADLINE_SECONDS
        return True

    def record_reply(self, reply: Reply, arrived: float) -> bool:
        """Learns from a reply, late or not. Returns whether it answers the latest ask in time to be used."""
        pending = self.pending.pop(reply.round, None)
        if pending is None:
            return False
        pending.answered, self.is_shared = True, reply.shared
        if not pending.missed:
            self.breaker.record_reply()
        self._learn_speed(pending, reply, arrived)
        if self.prefilling:
            # In case a Notice was lost.
            self.end_prefills(number for number, _, _ in reply.drafts)
        if pending is self.latest and not reply.superseded:
            pending.reply = reply
        return pending.reply is not None

    def forget_asks(self) -> None:
        self.pending.clear()
        self.latest = None

    def _learn_speed(self, pending: Pending, reply: Reply, arrived: float) -> None:
        backlog, self._last_arrival = max(self._last_arrival - pending.sent, 0.0), arrived
        self.speed.observe_steps(reply.timings, pending.depth, pending.band)
        if reply.superseded:
            return
        delay = arrived - pending.sent - sum(seconds for _, _, seconds in reply.timings)
        delay = min(max(delay, 0.0), MAX_DEADLINE_SECONDS)
        if not pending.behind_prefill:
            self.speed.observe_delay(delay, backlog)
        elif self.prefilling and reply.drafts:
            self.speed.observe_prefill_delay(delay)
