"""Shares the device between draft work and the server's own requests."""

from __future__ import annotations

import math

from spectre.draft import tuning
from spectre.settings import DEFAULT_PRIORITY_STEPS, Settings


class Valve:
    """With priority, K draft steps may run in a row before a local batch. Without it, they alternate."""

    def __init__(self, settings: Settings) -> None:
        self.openings = 0
        self.native_load = 0.0  # the recent share of time with a local request in the server
        self._observed: float | None = None
        self.is_idle = True
        self._held = 0  # forwards of ours that a local prefill has waited out so far
        self.retune(settings)

    def retune(self, settings: Settings) -> None:
        steps = settings.max_draft_priority_steps or DEFAULT_PRIORITY_STEPS
        self._burst = steps if settings.draft_priority else 1
        self._idle_burst = steps
        self.has_priority, self.takes_turns = bool(settings.draft_priority), bool(settings.take_turns)
        self.longest_burst = 0  # that a local request had to wait out

    def observe(self, now: float, local_present: bool) -> None:
        if self._observed is not None:
            kept = math.exp((self._observed - now) / tuning.LOAD_MEMORY_SECONDS)
            self.native_load = min(1.0, kept * self.native_load + (1 - kept) * (not self.is_idle))
        self._observed, self.is_idle = now, not local_present

    @property
    def burst(self) -> int:
        """Even an idle server gets its loop back this often, since that is where new requests come in."""
        return self._idle_burst if self.is_idle else self._burst - self._held

    @property
    def holds_prefill(self) -> bool:
        """Whether the next local batch should be a mixed decode, though a prefill waits."""
        return self._held > 0

    def hold_prefill(self, lone_steps: int, is_in_the_way: bool) -> None:
        """At the end of a turn. A mixed step stalls no decoding request, but counts against a prefill."""
        held = self._held + lone_steps + 1
        self._held = held if is_in_the_way and held <= self._burst else 0
        self.openings += is_in_the_way and not self._held
        self.longest_burst = max(self.longest_burst, self._held)

    def record_burst(self, steps: int, has_work: bool) -> None:
        if not self.is_idle:
            self.openings += has_work
            self.longest_burst = max(self.longest_burst, steps)
