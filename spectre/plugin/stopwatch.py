"""Times forwards where they run. A launch returns at once, so a host clock would time the forward before."""

from __future__ import annotations

import time
from typing import Any, Protocol


class Stamp(Protocol):
    """A point in the current stream's work."""

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        """Whether the device has reached it."""

    def elapsed_time(self, end: Any) -> float:
        """In milliseconds, once the device has reached both."""


class _Now:
    """A device with no timed events has no queue either, so its work is done when the call returns."""

    def __init__(self) -> None:
        self._milliseconds = time.monotonic() * 1e3

    def synchronize(self) -> None:
        """There is nothing to wait for."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: _Now) -> float:
        return end._milliseconds - self._milliseconds


def has_queue(device_module: Any) -> bool:
    return hasattr(device_module.Event, "elapsed_time")


def stamp(device_module: Any) -> Stamp:
    if not has_queue(device_module):
        return _Now()
    event = device_module.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Stamp, end: Stamp) -> float:
    return start.elapsed_time(end) / 1e3
