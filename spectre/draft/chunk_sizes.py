"""How many prompt tokens one forward may take. It cannot be interrupted, so everyone else waits it out."""

from __future__ import annotations

from spectre.draft import tuning


class ChunkSizes:
    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._step_seconds = self._work_seconds = 0.0
        self.ours = min(tuning.FIRST_CHUNK, largest)
        self.native = largest  # It starts high, since the server's own prompts lose nothing without cause.

    def record_step(self, seconds: float) -> None:
        mean = self._step_seconds
        self._step_seconds += tuning.STEP_WEIGHT * (seconds - mean) if mean else seconds

    @property
    def _allowed(self) -> float:
        step = self._step_seconds
        return max(tuning.CHUNK_STEPS * step, tuning.CHUNK_SECONDS) if step else tuning.LONE_CHUNK_SECONDS

    def overrun(self, work: int) -> float:
        """The seconds that such a chunk should take, if that is more than targets expect, or else 0."""
        seconds = work * self._work_seconds
        return seconds if seconds > tuning.CHUNK_GROWTH * min(self._allowed, tuning.LONE_CHUNK_SECONDS) else 0

    def record_ours(self, tokens: int, work: int, seconds: float) -> None:
        if 2 * tokens >= self.ours or seconds > self._allowed:  # or it was mostly fixed cost
            self._work_seconds = seconds / work
        allowed = self._allowed
        if (fitting := tuning.CHUNK_GROWTH * allowed / seconds) < 1:
            self.ours = max(int(self.ours * min(fitting, tuning.CHUNK_SHRINKAGE)), tuning.SMALLEST_CHUNK)
        elif tokens == self.ours and seconds < allowed:
            self.ours = int(self.ours * tuning.CHUNK_GROWTH)
        self.ours = min(self.ours, self._largest, tuning.LARGEST_CHUNK)

    def record_native(self, tokens: int, seconds: float) -> None:
        """A short prefill is mostly fixed cost, and says little about a long one."""
        allowed = max(tuning.CHUNK_STEPS * self._step_seconds, tuning.NATIVE_CHUNK_SECONDS)
        if seconds > allowed or 2 * tokens >= self.native:
            self.native = min(max(int(tokens * allowed / seconds), tuning.SMALLEST_CHUNK), self._largest)
