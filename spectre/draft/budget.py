"""How many tokens draft work may take: in the server's own decode batches, and in a forward of its own."""

from __future__ import annotations

from collections import deque

from spectre.draft import tuning
from spectre.draft.engine import Mixer


class MixedBudget:
    """Drafts may take every spare token. Branches and prompts, which can wait, get the nearly free ones."""

    def __init__(self, step_rows: int) -> None:
        self._step_rows = step_rows
        self._free = float(tuning.LEAST_FREE_TOKENS)
        self._spare = self.spare_now = 0  # in any local decode batch, and in the next local batch
        self._has_priority = self.is_crowded = self._is_slow = self._is_mid_prompt = False
        self._batch_seconds: deque[float] = deque(maxlen=tuning.TIMED_BATCHES)
        self._lone_seconds = self._local_seconds = 0.0  # of a forward with only our tokens, and with none
        self._batches_to_timing = 0

    def observe(self, mixer: Mixer | None, has_priority: bool) -> None:
        """At the start of a turn. `mixer` is None if no batch may be mixed."""
        decodes, recent = bool(mixer and mixer.decodes), self._batch_seconds
        if not decodes:
            recent.clear()
        stretch = tuning.RESUMED_MIX if self._is_slow else tuning.SLOWEST_MIX
        is_timed = self._lone_seconds > 0 and len(recent) == recent.maxlen
        self._is_slow = has_priority and is_timed and min(recent) > stretch * self._lone_seconds
        self._spare = mixer.spare_tokens if mixer and not self._is_slow else 0
        self.spare_now = self._spare if decodes else 0
        self.is_crowded &= self.spare_now > 0
        self._has_priority, self._is_mid_prompt = has_priority, bool(mixer and mixer.is_mid_prompt)

    def observe_demand(self, demand: int) -> None:
        """Drafts with priority are mixed only if that takes them no more steps."""
        is_slower = -(-demand // self.spare_now) > -(-demand // self._step_rows)
        self.is_crowded = is_slower and self._has_priority

    @property
    def spares_users(self) -> bool:
        """Whether local requests need not wait out our steps."""
        return self._spare > 0 and not (self.is_crowded or self._is_mid_prompt)

    @property
    def free_tokens(self) -> int:
        return min(int(self._free), self._spare)

    @property
    def is_timing_due(self) -> bool:
        """Whether each side should run one forward alone, since mixed batches are judged against those."""
        return self.spare_now > 0 and self._batches_to_timing <= 0

    def prompt_tokens(self, demand: int, waiting: int, chunk: int) -> int:
        """How many `waiting` prompt tokens go beside `demand` drafts: 0 if chunks are far quicker."""
        tokens = max(self.free_tokens - demand, tuning.LEAST_FREE_TOKENS)
        tokens = min(tokens, tuning.MOST_PROMPT_TOKENS, self.spare_now - demand)
        return tokens if tokens > 0 and min(waiting, 2 * chunk) <= tokens * tuning.PROMPT_STEPS else 0

    def record_lone_step(self, seconds: float) -> None:
        mean, self._batches_to_timing = self._lone_seconds, tuning.MIXES_BETWEEN_TIMINGS
        self._lone_seconds += tuning.STEP_WEIGHT * (seconds - mean) if mean else seconds

    def record_batch(self, tokens: int, seconds: float) -> None:
        """A local decode batch with `tokens` of ours. One with few says little about many."""
        self._batch_seconds.append(seconds)
        self._batches_to_timing -= tokens > 0
        if not tokens or seconds < self._local_seconds:
            self._local_seconds = seconds
        if self._local_seconds and 2 * tokens >= self._free:
            allowed = tuning.FREE_STRETCH * self._local_seconds
            fitting = tokens * allowed / max(seconds - self._local_seconds, allowed / 2)
            self._free += tuning.STEP_WEIGHT * (max(fitting, tuning.LEAST_FREE_TOKENS) - self._free)


class ChunkSizes:
    """How many prompt tokens one forward may take. It cannot be interrupted, so all others wait it out."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self.step_seconds = self._work_seconds = 0.0
        self.ours = min(tuning.FIRST_CHUNK, largest)
        self.local = largest  # It starts high, since the server's own prompts lose nothing without cause.

    def record_step(self, seconds: float) -> None:
        mean = self.step_seconds
        self.step_seconds += tuning.STEP_WEIGHT * (seconds - mean) if mean else seconds

    @property
    def _allowed(self) -> float:
        step = self.step_seconds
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

    def record_local(self, tokens: int, seconds: float) -> None:
        """A short prefill is mostly fixed cost, and says little about a long one."""
        allowed = max(tuning.CHUNK_STEPS * self.step_seconds, tuning.LOCAL_CHUNK_SECONDS)
        if seconds > allowed or 2 * tokens >= self.local:
            self.local = min(max(int(tokens * allowed / seconds), tuning.SMALLEST_CHUNK), self._largest)
