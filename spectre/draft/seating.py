"""Which draft work rides in the server's own decode batches, where it costs both sides little."""

from __future__ import annotations

from collections import deque

from spectre.draft import tuning
from spectre.draft.engine import Carrier


class Seating:
    """Drafts may take every seat. Branches and prompts, which can wait, get the rows that are nearly free."""

    def __init__(self, step_rows: int) -> None:
        self._step_rows = step_rows
        self._free_rows = float(tuning.LEAST_FREE_ROWS)
        self._seats = self.seats_now = 0
        self._has_priority = self._is_crowded = self._is_slow = self._is_mid_prompt = False
        self._batch_seconds: deque[float] = deque(maxlen=tuning.TIMED_BATCHES)
        self._lone_seconds = self._native_seconds = 0.0  # of a forward with only our rows, and with none
        self._rides_left = 0

    def observe(self, carrier: Carrier | None, has_priority: bool) -> None:
        """At the start of a turn. `carrier` is None if nothing may ride."""
        decodes, recent = bool(carrier and carrier.decodes), self._batch_seconds
        if not decodes:
            recent.clear()
        stretch = tuning.RESUMED_RIDE if self._is_slow else tuning.SLOWEST_RIDE
        is_timed = self._lone_seconds > 0 and len(recent) == recent.maxlen
        self._is_slow = has_priority and is_timed and min(recent) > stretch * self._lone_seconds
        self._seats = carrier.seats if carrier and not self._is_slow else 0
        self.seats_now = self._seats if decodes else 0
        self._is_crowded &= self.seats_now > 0
        self._has_priority, self._is_mid_prompt = has_priority, bool(carrier and carrier.is_mid_prompt)

    @property
    def is_merging(self) -> bool:
        """Whether the server's own requests are spared waiting out our steps."""
        return self._seats > 0 and not (self._is_crowded or self._is_mid_prompt)

    @property
    def free_rows(self) -> int:
        return min(int(self._free_rows), self._seats)

    @property
    def is_timing_due(self) -> bool:
        """Whether each side should run one forward alone, since rides are judged against those."""
        return self.seats_now > 0 and self._rides_left <= 0

    def admits(self, demand: int) -> bool:
        """Drafts with priority ride only if that takes them no more steps."""
        if not self.seats_now:
            return False
        is_slower = -(-demand // self.seats_now) > -(-demand // self._step_rows)
        self._is_crowded = is_slower and self._has_priority
        return not self._is_crowded

    def prompt_rows(self, demand: int, waiting: int, chunk: int) -> int:
        """How many `waiting` prompt tokens ride beside `demand` drafts: 0 if chunks are far quicker."""
        rows = max(self.free_rows - demand, tuning.LEAST_FREE_ROWS)
        rows = min(rows, tuning.MOST_PROMPT_ROWS, self.seats_now - demand)
        return rows if rows > 0 and min(waiting, 2 * chunk) <= rows * tuning.PROMPT_STEPS else 0

    def record_lone_step(self, seconds: float) -> None:
        mean, self._rides_left = self._lone_seconds, tuning.RIDES_BETWEEN_TIMINGS
        self._lone_seconds += tuning.STEP_WEIGHT * (seconds - mean) if mean else seconds

    def record_batch(self, rows: int, seconds: float) -> None:
        """A decode batch with `rows` of ours. One with few says little about many."""
        self._batch_seconds.append(seconds)
        self._rides_left -= rows > 0
        if not rows or seconds < self._native_seconds:
            self._native_seconds = seconds
        if self._native_seconds and 2 * rows >= self._free_rows:
            allowed = tuning.FREE_STRETCH * self._native_seconds
            fitting = rows * allowed / max(seconds - self._native_seconds, allowed / 2)
            self._free_rows += tuning.STEP_WEIGHT * (max(fitting, tuning.LEAST_FREE_ROWS) - self._free_rows)
