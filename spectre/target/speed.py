"""How long one drafter's replies take, with each cause of delay learned apart from the others."""

from collections import deque

from spectre.policy.cost import CostModel, Shape
from spectre.policy.tuning import SURPRISE
from spectre.target import tuning


class Speed:
    def __init__(self) -> None:
        self.steps = CostModel.prior(kv_tokens=40_000)
        self.context = 0  # the mean length of the sequences that it drafts now
        self._longest = 1  # that was measured
        self._slowness = 1.0  # of the latest steps, which the model may have taken for a stall
        self._replies = 0
        # Latency beyond the draft steps: the link, and queueing behind the drafter's other work.
        self.delay = self._jitter = 0.0
        self._latest_delays: deque[float] = deque(maxlen=tuning.LATEST_DELAYS)
        self.prefill_delay = 0.0  # behind chunks of our own prompts, for as long as there are any

    @property
    def is_measured(self) -> bool:
        return self.steps.most_tokens > 0

    @property
    def step(self) -> float:
        """The seconds of its smallest step."""
        return self.steps.seconds(Shape(1, 0, self.context))

    def allowance(self, latency: float, rows: int) -> float:
        """The most that a reply may take, if it should take `latency`."""
        # The cost of more than was ever measured is an optimistic guess, and no fault of the drafter.
        growth = rows / max(self.steps.most_tokens, 1)
        doubt = max(growth, self.context / self._longest, self._slowness, 1)
        allowed = tuning.DEADLINE_LATENCIES * latency * doubt + tuning.DEADLINE_JITTERS * self._jitter
        return allowed + tuning.SLACK_SECONDS

    def observe_steps(self, timings: list[tuple[int, int, float]], context: int) -> None:
        """A fit costs host time. So it takes one size of step, and is rare while the model is right."""
        if not timings:
            return
        self._replies += 1
        rows, steps, seconds = max(timings)
        if rows <= self.steps.most_tokens:
            rows, steps, seconds = timings[self._replies // tuning.FITTED_REPLIES % len(timings)]
        shape, self._longest = Shape(rows, 0, rows * context), max(self._longest, context)
        seconds = max(seconds / steps, 1e-6)  # A drafter may claim any time above 0.
        self._slowness = seconds / (self.steps.seconds(shape) or seconds)
        is_right = (
            abs(self._slowness - 1) < SURPRISE * self.steps.noise**0.5 and rows <= self.steps.most_tokens
        )
        if not is_right or self._replies % tuning.FITTED_REPLIES == 0:
            self.steps = self.steps.after(shape, seconds)

    def observe_delay(self, seconds: float, backlog: float) -> None:
        """A reply took `seconds` beyond its steps, `backlog` of them behind our own earlier ask."""
        error = seconds - self.delay
        # One stall, or a backlog, widens the deadline but is no sign of a slow link.
        most = min(max(error - backlog, 0.0), 2 * self.delay + self.step + self._jitter)
        self._latest_delays.append(seconds)
        self.delay = min(self.delay + tuning.DELAY_GAIN * min(error, most), max(self._latest_delays))
        self._jitter += 2 * tuning.DELAY_GAIN * (abs(error) - self._jitter)

    def observe_prefill_delay(self, seconds: float) -> None:
        self.prefill_delay += tuning.DELAY_GAIN * (max(seconds - self.delay, 0.0) - self.prefill_delay)
