"""What the two policy cores know of a transport."""

from enum import IntEnum
from typing import NamedTuple, Protocol


class EventKind(IntEnum):
    MESSAGE = 0
    UP = 1
    # Also ends a REFUSED or FOREIGN whose listener has gone.
    DOWN = 2
    # Dealer only: the keys do not fit. Reported once until the peer's next event, while it keeps trying.
    REFUSED = 3
    # Dealer only: something listens there, but it is no drafter's link. Reported once likewise.
    FOREIGN = 4


class Event(NamedTuple):
    kind: EventKind
    peer: int
    payload: bytes
    arrived: float  # On time.monotonic()'s clock, stamped by the I/O thread.


class Link(Protocol):
    def send(self, peer: int, payload: bytes) -> bool: ...

    def receive(self, timeout: float = 0.0) -> list[Event]: ...
