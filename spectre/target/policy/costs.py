"""How long forwards and replies take, learned online."""

import math
from collections import Counter, defaultdict, deque

from spectre.target.policy import tuning


def bucket(batch: int) -> int:
    """Small batches exactly, larger ones in steps of an eighth to a quarter."""
    step = 1 << max(0, batch.bit_length() - 3) if batch > 16 else 1
    return -(-batch // step) * step


Shape = tuple[int, float]  # a bucket of batches, and their mean width


class CostTable:
    """Seconds for one forward of `batch` sequences and `width` tokens each.

    Growing contexts and noisy neighbours slow every shape alike. A change seen while the shape stays the
    same therefore moves one shared scale, or shapes not run lately would look ever cheaper.
    """

    def __init__(self) -> None:
        self._cells: dict[Shape, float] = {}  # relative to the scale
        self._samples: Counter[Shape] = Counter()
        self._estimates: dict[Shape, float] = {}
        self._used: set[Shape] = set()
        self._scale, self._last_key = 1.0, (0, 0.0)
        self._ratios: deque[float] = deque(maxlen=tuning.SETTLED_SAMPLES)  # of times to their estimates
        self._newcomers: set[Shape] = set()  # wide ones, first run since a settled shape last was

    def __bool__(self) -> bool:
        return bool(self._cells)

    def observe(self, batch: int, width: float, seconds: float) -> None:
        key = bucket(batch), width
        repeated, self._last_key = key == self._last_key, key
        relative = max(seconds, 1e-6) / self._scale
        self._used.add(key)
        known = self._cells.setdefault(key, relative)
        runs = self._samples[key] = self._samples[key] + 1
        if runs == 1 and width > 1:  # A gain needs its plain steps, and `correct` mends those.
            self._newcomers.add(key)
        elif runs > tuning.SETTLED_SAMPLES and self._newcomers:
            if relative > tuning.CLEARLY_SLOWER * known:
                # A slow spell may be in their costs already, and the scale is about to add it again.
                self._keep(self._cells.keys() - self._newcomers | {key})
            self._newcomers.clear()
        if runs <= tuning.SETTLED_SAMPLES:
            # The first runs of a shape pay for warm-up, so they can only overstate.
            self._cells[key] = min(known, relative)
            self._estimates.clear()
        elif not self._changes_level(relative / known):
            ratio = min(max(relative / known, 1 / tuning.ODD_RATIO), tuning.ODD_RATIO)
            # The luck of a shape's first runs must not be charged to all the others.
            is_young = runs <= tuning.YOUNG_SAMPLES
            if not is_young:
                self._scale *= ratio ** (tuning.COST_GAIN if repeated else tuning.SCALE_GAIN)
            if is_young or not repeated:
                self._cells[key] *= ratio**tuning.COST_GAIN
                self._estimates.clear()

    def correct(self, batch: int, width: float, seconds: float) -> None:
        """For a shape that is seldom run, and so has been charged with every slow-down of the others."""
        key = bucket(batch), width
        if key in self._cells and 0 < seconds < tuning.PLAIN_DOUBT * self._cells[key] * self._scale:
            self._cells[key] = seconds / self._scale
            self._estimates.clear()

    def blame_context(self) -> None:
        """Contexts have grown. Takes the scale's rise for KV, which every width of a batch reads alike."""
        share = max(1 - 1 / self._scale, 0.0)
        reading = share * self._cells.get(self._last_key, 0.0) / max(self._last_key[0], 1)
        self._cells = {k: ((1 - share) * c + reading * k[0]) * self._scale for k, c in self._cells.items()}
        self._scale = 1.0
        self._estimates.clear()

    def most_rows(self) -> int:
        return round(max((batch * width for batch, width in self._cells), default=0))

    def forget_unused(self) -> None:
        """Drops the shapes that were not run since the last call, unless none was."""
        self._keep(self._used)
        self._used = set()

    def doubt_unused(self, batch: int) -> None:
        """Unsettles this batch's wide shapes that were not run since the last call."""
        for key in self._cells.keys() - self._used:
            if key[0] == bucket(batch) and key[1] > 1:
                self._samples[key] = min(self._samples[key], tuning.SETTLED_SAMPLES - 1)
        self._used = set()

    def _changes_level(self, ratio: float) -> bool:
        """Moves the scale at once when a slow spell begins or ends."""
        self._ratios.append(ratio)
        least, most = min(self._ratios), max(self._ratios)
        is_clear = least > tuning.ODD_RATIO or most <= tuning.CLEARLY_FASTER
        if len(self._ratios) < tuning.SETTLED_SAMPLES or not is_clear:
            return False
        self._scale *= least if least > 1 else most
        self._ratios.clear()
        # A shape first run during the change was priced against the wrong scale.
        self._keep({key for key, samples in self._samples.items() if samples >= tuning.SETTLED_SAMPLES})
        return True

    def _keep(self, keys: set[Shape]) -> None:
        self._cells = {key: cell for key, cell in self._cells.items() if key in keys} or self._cells
        self._samples = Counter({key: self._samples[key] for key in self._cells})
        self._estimates.clear()

    def is_measured(self, batch: int, width: float) -> bool:
        return (bucket(batch), width) in self._cells

    def is_settled(self, batch: int, width: float) -> bool:
        return self.samples(batch, width) == tuning.SETTLED_SAMPLES

    def samples(self, batch: int, width: float) -> int:
        """Counted until the shape is settled."""
        return min(self._samples[bucket(batch), width], tuning.SETTLED_SAMPLES)

    def seconds(self, batch: int, width: float = 1) -> float:
        """The measured time, a guess from shapes of similar size, or 0 before any measurement."""
        key = bucket(batch), width
        if key not in self._estimates:
            self._estimates[key] = self._estimate(*key) if self._cells else 0.0
        return self._estimates[key] * self._scale

    def hope(self, batch: int, width: float) -> float:
        """The seconds that narrower shapes would suggest, if this one had never been run."""
        size = bucket(batch)
        points = {size * w: cell for (b, w), cell in self._cells.items() if b == size and w < width}
        return _guess(points or {size: self.seconds(batch) / self._scale}, size * width) * self._scale

    def _estimate(self, batch: int, width: float) -> float:
        relative = self._cells.get((batch, width)) or _guess(_points(self._cells, batch), batch * width)
        # A wider shape that seems cheaper is noise, and would make even useless drafts look worth a wait.
        return min([relative, *(cell for (b, w), cell in self._cells.items() if b == batch and w > width)])


def _points(cells: dict[Shape, float], batch: int) -> dict[float, float]:
    """Costs by rows, to guess others from."""
    # Attention makes a row of a new sequence dearer than a row of a wider chain, so the same batch is
    # the better guide once two of its widths are known.
    points = {b * w: cell for (b, w), cell in cells.items() if b == batch}
    return points if len(points) > 1 else {b * w: cell for (b, w), cell in cells.items()} | points


def _guess(points: dict[float, float], rows: float) -> float:
    if rows in points:
        return points[rows]
    below = max((size for size in points if size < rows), default=None)
    above = min((size for size in points if size > rows), default=None)
    if below is not None and above is not None:
        return points[below] + (points[above] - points[below]) * (rows - below) / (above - below)
    edge = below or above or rows
    return points[edge] * (rows / edge) ** _growth(points, edge)


def _growth(points: dict[float, float], edge: float) -> float:
    """The exponent of cost in rows near the edge of what was measured."""
    distant = [size for size in points if abs(math.log2(size / edge)) >= 1]
    if not distant:
        return tuning.GROWTH_PRIOR
    other = min(distant, key=lambda size: abs(math.log2(size / edge)))
    return min(max(math.log(points[other] / points[edge]) / math.log(other / edge), tuning.GROWTH_LEAST), 1.0)


def context_band(length: int) -> int:
    """0 below 512 tokens, and one more for each fourfold."""
    return max(length.bit_length() - 8, 0) // 2


class Speed:
    """One drafter's, with each cause of delay learned apart from the others."""

    def __init__(self) -> None:
        self.band = 0  # of the contexts that it drafts now
        self.steps = CostTable()  # that band's, or the nearest one's until it is measured
        self._tables: dict[int, CostTable] = defaultdict(CostTable)
        self._step_rows = 0  # the most that it runs at once, known once it has split a step
        self._probes = 0
        # Latency beyond the draft steps: the link, and queueing behind the drafter's other work.
        self._overhead = self._jitter = 0.0
        self._latest_delays: deque[float] = deque(maxlen=tuning.LATEST_DELAYS)
        self.prefill_delay = 0.0  # behind chunks of our own prompts, for as long as there are any

    def move_to(self, band: int) -> None:
        self.band = band
        measured = [other for other, table in self._tables.items() if table]
        self.steps = self._tables[min(measured, key=lambda other: abs(other - band), default=band)]

    def latency(self, rows: int, depth: int, first_rows: int = 0) -> float:
        """The expected seconds from an ask to its reply, when no prefill is in the way."""
        return self._overhead + self._step(first_rows or rows) + (depth - 1) * self._step(rows)

    def expect(self, rows: int, depth: int, first_rows: int) -> tuple[float, float]:
        """The seconds that a reply should take, and the most that it may."""
        latency = self.latency(rows, depth, first_rows) + self.prefill_delay
        # The cost of more rows than were ever measured is a hopeful guess, and no fault of the drafter.
        doubt = 1.0 if self._step_rows else max(rows / max(self.steps.most_rows(), 1), 1.0)
        allowed = tuning.DEADLINE_LATENCIES * latency * doubt + tuning.DEADLINE_JITTERS * self._jitter
        return latency, allowed + tuning.SLACK_SECONDS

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
        self._overhead = min(self._overhead + tuning.DELAY_GAIN * min(error, most), max(self._latest_delays))
        self._jitter += 2 * tuning.DELAY_GAIN * (abs(error) - self._jitter)

    def observe_prefill_delay(self, seconds: float) -> None:
        self.prefill_delay += tuning.DELAY_GAIN * (max(seconds - self._overhead, 0.0) - self.prefill_delay)

    def count_probe(self) -> None:
        self._probes += 1
        if self._probes % tuning.PROBES_TO_FORGET == 0:
            self.steps.forget_unused()

    def _step(self, rows: int) -> float:
        if not 0 < self._step_rows < rows:
            return self.steps.seconds(rows)
        full, rest = divmod(rows, self._step_rows)
        return full * self.steps.seconds(self._step_rows) + (self.steps.seconds(rest) if rest else 0.0)
