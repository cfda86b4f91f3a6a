"""Keeps a bug in drafting from stopping a server."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable
from types import TracebackType

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 10.0  # A bug that strikes every round must not flood the log.


class Containment:
    """Swallows what its block raises, and calls `recover`, which may be just as broken."""

    def __init__(self, recover: Callable[[], None], consequence: str) -> None:
        self._recover = recover
        self._consequence = consequence
        self._next_log = 0.0
        self.errors = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self.errors += 1
        if (now := time.monotonic()) >= self._next_log:
            self._next_log = now + _QUIET_SECONDS
            logger.error("SPECTRE hit an internal error; %s", self._consequence, exc_info=error)
        with contextlib.suppress(Exception):
            self._recover()
        return True
