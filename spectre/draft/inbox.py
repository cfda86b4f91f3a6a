"""What has come in on the link and is not read yet."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque

from spectre.draft import tuning
from spectre.link.events import Event, EventKind, Link


class Inbox:
    """Peers take turns, a message each, so one that floods delays the others little."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.queues: OrderedDict[int, deque[Event]] = OrderedDict()  # none of them empty
        self._sizes: Counter[int] = Counter()
        self._size = self.dropped = 0
        self._departed: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.queues or self._departed)

    def collect(self) -> None:
        for event in self._link.receive():
            if event.kind == EventKind.MESSAGE:
                self._put(event)
            elif event.kind == EventKind.DOWN:
                self.discard(event.peer)
                self._departed.append(event.peer)

    def take_departed(self) -> list[int]:
        """The peers whose connection ended. Their unread messages went with them."""
        departed, self._departed = self._departed, []
        return departed

    def take_message(self) -> Event:
        peer, queue = next(iter(self.queues.items()))
        self.queues.move_to_end(peer)
        event = queue.popleft()
        self._count(peer, -_size_of(event))
        if not queue:
            self.discard(peer)
        return event

    def discard(self, peer: int) -> None:
        self.queues.pop(peer, None)
        self._size -= self._sizes.pop(peer, 0)

    def _put(self, event: Event) -> None:
        size = _size_of(event)
        if self._sizes[event.peer] + size > tuning.PEER_BYTES or self._size + size > tuning.TOTAL_BYTES:
            self.dropped += 1
        else:
            self.queues.setdefault(event.peer, deque()).append(event)
            self._count(event.peer, size)

    def _count(self, peer: int, size: int) -> None:
        self._sizes[peer] += size
        self._size += size


def _size_of(event: Event) -> int:
    return max(len(event.payload), tuning.LEAST_BYTES)
