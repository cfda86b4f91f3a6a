"""How long one drafter takes to answer, with each cause of delay learned apart from the others."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import NamedTuple

from spectre.target.costs import CostTable

_SLACK_SECONDS = 0.003
_GAIN = 0.125  # of a new sample in an average
_PROBES_TO_FORGET = 128


class Shape(NamedTuple):
    """The work in an ask: `depth` steps, the first of `first_rows` and the others of `rows`."""

    rows: int
    depth: int
    first_rows: int


def context_band(length: int) -> int:
    """0 below 512 tokens, and one more for each fourfold."""
    return max(length.bit_length() - 8, 0) // 2


class Speed:
    def __init__(self) -> None:
        self.band = 0  # of the contexts that it drafts now
        self.steps = CostTable()  # that band's, or the nearest one's until it is measured
        self._tables: dict[int, CostTable] = defaultdict(CostTable)
        self._step_rows = 0  # the most that it runs at once, known once it has split a step
        self._probes = 0
        # Latency beyond the draft steps: the link, and queueing behind the drafter's other work.
        self._overhead = 0.0
        self._latest_delays: deque[float] = deque(maxlen=4)
        self._jitter = 0.0
        self.prefill_delay = 0.0  # behind chunks of our own prompts, for as long as there are any

    def move_to(self, band: int) -> None:
        self.band = band
        measured = [other for other, table in self._tables.items() if table]
        self.steps = self._tables[min(measured, key=lambda other: abs(other - band), default=band)]

    def latency(self, rows: int, depth: int, first_rows: int = 0) -> float:
        """The expected seconds from an ask to its reply, when no prefill is in the way."""
        return self._overhead + self._step(first_rows or rows) + (depth - 1) * self._step(rows)

    def expect(self, shape: Shape) -> tuple[float, float]:
        """The seconds that a reply should take, and the most that it may."""
        latency = self.latency(*shape) + self.prefill_delay
        # The cost of more rows than were ever measured is a hopeful guess, and no fault of the drafter.
        doubt = 1.0 if self._step_rows else max(shape.rows / max(self.steps.most_rows, 1), 1.0)
        return latency, 2 * latency * doubt + 4 * self._jitter + _SLACK_SECONDS

    def observe_steps(self, timings: list[tuple[int, int, float]], depth: int, asked_band: int) -> None:
        # If the band changed meanwhile, the longer contexts may have been in these steps.
        table = self._tables[max(asked_band, self.band)]
        for rows, steps, seconds in timings:
            table.observe(rows, 1, seconds / steps)
        if table is not self.steps:
            self.move_to(self.band)
        if sum(steps for _, steps, _ in timings) > depth:
            self._step_rows = max(rows for rows, _, _ in timings)

    def observe_delay(self, seconds: float, backlog: float) -> None:
        """A reply took `seconds` beyond its steps, `backlog` of them behind our own earlier ask."""
        error = seconds - self._overhead
        # One stall, or a backlog, widens the deadline but is no sign of a slow link.
        most = min(max(error - backlog, 0.0), 2 * self._overhead + self.steps.seconds(1) + self._jitter)
        self._latest_delays.append(seconds)
        # Probes are too few for an average to recover soon from a slow spell.
        self._overhead = min(self._overhead + _GAIN * min(error, most), max(self._latest_delays))
        self._jitter += 2 * _GAIN * (abs(error) - self._jitter)

    def observe_prefill_delay(self, seconds: float) -> None:
        self.prefill_delay += _GAIN * (max(seconds - self._overhead, 0.0) - self.prefill_delay)

    def count_probe(self) -> None:
        """Probes are small, so what a large step once cost could otherwise rule it out for good."""
        self._probes += 1
        if self._probes % _PROBES_TO_FORGET == 0:
            self.steps.forget_unused()

    def _step(self, rows: int) -> float:
        if not 0 < self._step_rows < rows:
            return self.steps.seconds(rows)
        full, rest = divmod(rows, self._step_rows)
        return full * self.steps.seconds(self._step_rows) + (self.steps.seconds(rest) if rest else 0.0)
