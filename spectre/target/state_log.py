"""Logs each change in a drafter's state once, and says what to do about it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from spectre.settings import RELEASE, Settings
from spectre.target.placements import SHORTEST_CONTEXT

logger = logging.getLogger(__name__)

GRACE_SECONDS = 3.0  # for a new socket to connect

ADVICE = {
    "up": "drafts are available",
    "down": "nothing answers there; start a server with --spectre-role draft",
    "wrong port": "something else answers there, such as the drafter's HTTP port; use the drafter's link "
    f"port, its --spectre-zmq-port ({Settings.zmq_port} by default)",
    "not a replica": "a drafter listed it as its replica, but it does not list that drafter; if it should "
    "draft, name it in --spectre-drafters",
    "unresolved": "its host name has no address yet; check --spectre-drafters",
    "connecting": "connected, waiting for the handshake",
    "leaving": "it is drained or shutting down, so requests move to another drafter, or go without",
    "unresponsive": "it missed several replies in a row, so it rests until it answers a probe",
    "tokenizer mismatch": "its tokenizer differs too much from the target's: they share under 10% of their "
    "tokens; choose a drafter for the same languages, best of the same family",
    "version mismatch": f"it runs another release than the target, which has SPECTRE {RELEASE}; install the "
    "same release on both",
    "context too short": f"it holds under {SHORTEST_CONTEXT} tokens; raise its context or its KV share",
    "not authorised": "its keys do not match, or without keys it runs as another user or with another "
    "temporary folder, as in another container; give both sides --spectre-keys from one spectre keygen, "
    "or both --spectre-insecure",
}


@dataclass
class _Entry:
    state: str | None = None
    quiet_until: float = 0.0
    kept_until: float = math.inf


class StateLog:
    """It goes by address, because a drafter gets a new socket when its link moves to IPC."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._entries: dict[str, _Entry] = {}

    def open(self, address: str) -> None:
        now = self._clock()
        self._entries = {name: entry for name, entry in self._entries.items() if entry.kept_until > now}
        logged = self._entries.get(address, _Entry()).state
        self._entries[address] = _Entry(logged, quiet_until=now + GRACE_SECONDS)

    def close(self, address: str) -> None:
        self._entries[address].kept_until = self._clock() + GRACE_SECONDS

    def note(self, address: str, state: str) -> None:
        entry = self._entries[address]
        if state == "connecting" or (state == "down" and self._clock() < entry.quiet_until):
            return
        entry.quiet_until = 0.0
        if state != entry.state:
            entry.state = state
            level = logging.INFO if state in ("up", "leaving") else logging.WARNING
            logger.log(level, "SPECTRE drafter %s: %s (%s)", address, state, ADVICE[state])
