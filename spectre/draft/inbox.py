"""What has come in on the link and is not read yet."""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from spectre.link.events import Event, EventKind, Link

PEER_BYTES = 32 * 2**20
TOTAL_BYTES = 256 * 2**20
# A message counts as at least this much, which bounds their number too.
LEAST_BYTES = 8 * 2**10


@dataclass
class _Queue:
    messages: deque[Event] = field(default_factory=deque)
    size: int = 0


class Inbox:
    """Peers take turns, a message each, so one that floods delays the others little."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._queues: OrderedDict[int, _Queue] = OrderedDict()
        self._size = 0
        self._departed: list[int] = []
        self.dropped = 0

    def __bool__(self) -> bool:
        return bool(self._queues or self._departed)

    def __contains__(self, peer: int) -> bool:
        return peer in self._queues

    def collect(self) -> bool:
        """Returns whether anything has arrived."""
        events = self._link.receive()
        for event in events:
            if event.kind == EventKind.MESSAGE:
                self._put(event)
            elif event.kind == EventKind.DOWN:
                self._size -= self._queues.pop(event.peer, _Queue()).size
                self._departed.append(event.peer)
        return bool(events)

    def take_departed(self) -> list[int]:
        """The peers whose connection ended. Their unread messages went with them."""
        departed, self._departed = self._departed, []
        return departed

    def take_message(self) -> Event | None:
        if not self._queues:
            return None
        peer, queue = self._queues.popitem(last=False)
        event = queue.messages.popleft()
        size = _size_of(event)
        queue.size -= size
        self._size -= size
        if queue.messages:
            self._queues[peer] = queue
        return event

    def discard_messages(self) -> None:
        self._queues.clear()
        self._size = 0

    def _put(self, event: Event) -> None:
        queue, size = self._queues.get(event.peer) or _Queue(), _size_of(event)
        if queue.size + size > PEER_BYTES or self._size + size > TOTAL_BYTES:
            self.dropped += 1
            return
        queue.messages.append(event)
        queue.size += size
        self._size += size
        self._queues[event.peer] = queue


def _size_of(event: Event) -> int:
    return max(len(event.payload), LEAST_BYTES)
