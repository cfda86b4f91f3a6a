"""Folds the repeats of a cell into one row, and sets it against its baseline."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

import numpy as np

from spectre.bench.client import Load, split
from spectre.bench.metrics import DECODE_RATE, TOTAL_RATE
from spectre.bench.systems import label_of

Record = dict[str, Any]
Work = tuple[int, float]  # tokens, and the seconds that they took
FEWEST_TRIALS = 6  # By chance alone, one system wins all of five trials once in 16 times.


@dataclass(frozen=True)
class Ratio:
    """From `low` to `high` is its 95% interval, or with too few trials only their range."""

    mean: float
    low: float
    high: float
    trials: int = 0
    apart: bool = False  # The two systems could not take turns.
    speeds: tuple[float, float] = (math.nan, math.nan)  # whose ratio `mean` is, unless it is a median

    @classmethod
    def of_totals(cls, pairs: list[tuple[Work, Work]]) -> "Ratio":
        """Of each side's tokens over its seconds. The interval is the jackknife's, over the pairs."""
        from scipy.special import stdtrit  # It is slow to load.

        def ratio(work: Any) -> Any:
            return work[..., 0, 0] / work[..., 0, 1] / (work[..., 1, 0] / work[..., 1, 1])

        work, count = np.array(pairs), len(pairs)
        total, low, high = work.sum(0), ratio(work).min(), ratio(work).max()
        if count >= FEWEST_TRIALS:
            error = np.log(ratio(total - work)).std() * math.sqrt(count - 1)
            low, high = ratio(total) * np.exp(stdtrit(count - 1, [0.025, 0.975]) * error)
        mine, theirs = map(float, total[:, 0] / total[:, 1])
        return cls(mine / theirs, float(low), float(high), count, speeds=(mine, theirs))

    @classmethod
    def of_trials(cls, ratios: list[float]) -> "Ratio":
        """Their median, with the sign test's interval, which assumes no distribution."""
        ordered, count = sorted(ratios), len(ratios)
        # Of the 2**count ways to fall about the true median, `tail` have at most `cut` ratios below it.
        cut, ways, tail = 0, count, 1
        while 40 * (tail + ways) <= 2**count:
            cut, tail = cut + 1, tail + ways
            ways = ways * (count - cut) // (cut + 1)
        return cls(median(ordered), ordered[cut], ordered[-1 - cut], count)

    def __str__(self) -> str:
        spread = f"{self.low:.2f}–{self.high:.2f}"
        if self.trials >= FEWEST_TRIALS:
            notes = [f"95% CI {spread}", f"{self.trials} trials"]
        elif self.trials:
            notes = [f"{self.trials} trial{'s' * (self.trials > 1)}", "too few for a CI"]
        else:
            notes = [spread] * (self.low != self.high)
        notes += ["measured apart"] * self.apart
        return f"{self.mean:.2f}×" + (f" ({', '.join(notes)})" if notes else "")


def _took_turns(run: Record, other: Record) -> bool:
    return "heat" in run and run["heat"] == other.get("heat")


def _work(run: Record, metric: str, by_trial: bool) -> Iterator[Work | None]:
    """Results hold rates, and the tokens of each request. Only the total rate counts a first token."""
    parts = run["trials"] if by_trial else [run["metrics"]]
    batches = split(run["requests"], run["load"]["concurrency"], len(parts))
    for part, requests in zip(parts, batches, strict=True):
        tokens = sum(each["tokens"] - (metric != TOTAL_RATE) for each in requests if "tokens" in each)
        yield (tokens, tokens / rate) if (rate := part.get(metric)) else None


@dataclass
class Row:
    """One system under one load and one set of conditions."""

    runs: list[Record]
    plain: "Row | None" = None
    baseline: "Row | None" = None  # That, or else the same system under the first conditions measured

    def __getitem__(self, key: str) -> Any:
        return self.runs[0][key]

    @property
    def label(self) -> str:
        return label_of(self["system"], self["variant"])

    @property
    def load(self) -> Load:
        return Load(**self["load"])

    @property
    def case(self) -> str:
        return f"{self['workload']}, {self.load}"

    def values(self, metric: str) -> list[float]:
        return [value for run in self.runs if (value := run["metrics"].get(metric)) is not None]

    def mean(self, metric: str) -> float | None:
        return fmean(values) if (values := self.values(metric)) else None

    def _paired_runs(self, other: "Row | None") -> list[tuple[Record, Record]]:
        """A baseline runs once for each paired run, so a repeat may have several runs to choose from."""
        theirs = other.runs if other else []
        by_heat, by_repeat = {r["heat"]: r for r in theirs if "heat" in r}, {r["repeat"]: r for r in theirs}
        pairs = ((run, by_heat.get(run.get("heat")) or by_repeat.get(run["repeat"])) for run in self.runs)
        return [(run, partner) for run, partner in pairs if partner]

    def _paired_requests(self, other: "Row | None") -> list[tuple[Record, Record]]:
        pairs = self._paired_runs(other)
        return [pair for a, b in pairs for pair in zip(a["requests"], b["requests"], strict=True)]

    def _trial_ratios(self, other: "Row | None", metric: str) -> dict[tuple[int, int], float]:
        return {
            (run["repeat"], index): a[metric] / b[metric]
            for run, partner in self._paired_runs(other)
            if _took_turns(run, partner)
            for index, (a, b) in enumerate(zip(run["trials"], partner["trials"], strict=True))
            if a.get(metric) and b.get(metric)
        }

    def ratio_to(self, other: "Row | None", metric: str = DECODE_RATE) -> Ratio | None:
        """In the median trial. Systems that ran apart are compared by what each gained on its baseline."""
        if other is None:
            return None
        mine, theirs = self._trial_ratios(self.plain, metric), other._trial_ratios(other.plain, metric)
        ratios = {trial: gain / theirs[trial] for trial, gain in mine.items() if trial in theirs}
        ratios |= self._trial_ratios(other, metric)
        is_paired = ratios and other is not self
        return Ratio.of_trials(list(ratios.values())) if is_paired else self.gain_over(other, metric)

    def gain_over(self, other: "Row | None", metric: str = DECODE_RATE) -> Ratio | None:
        """In all, over the trials that both finished. Where they took no turns, a run is one trial."""
        runs = self._paired_runs(other)
        turns = [(a, b) for a, b in runs if _took_turns(a, b) and other is not self]
        sides = ([_work(run, metric, bool(turns)) for run in pair] for pair in turns or runs)
        if not (pairs := [(a, b) for side in sides for a, b in zip(*side, strict=True) if a and b]):
            return None
        gain = Ratio.of_totals(pairs)
        if other is self:
            return Ratio(1, 1, 1, speeds=gain.speeds)
        gain = replace(gain, apart=not turns and any("heat" in a or "heat" in b for a, b in runs))
        if turns or gain.trials >= FEWEST_TRIALS:
            return gain
        prompts = self._paired_requests(other) if len(pairs) == 1 else []
        spread = [a[metric] / b[metric] for a, b in prompts if a.get(metric) and b.get(metric)]
        return replace(gain, low=min([gain.low, *spread]), high=max([gain.high, *spread]), trials=0)

    def speed(self, metric: str = DECODE_RATE) -> float | None:
        """The one that its gain over the baseline is worked out from."""
        gain = self.gain_over(self.baseline, metric) or self.gain_over(self, metric)
        return gain.speeds[0] if gain else None

    def matching_outputs(self, other: "Row | None" = None) -> tuple[int, int] | None:
        """How many greedy replies equal the baseline's, and out of how many."""
        if (other := other or self.baseline) is self or self["load"]["temperature"]:
            return None
        pairs = [pair for pair in self._paired_requests(other) if not any(r.get("sampled") for r in pair)]
        same = sum("text_digest" in a and a["text_digest"] == b.get("text_digest") for a, b in pairs)
        return (same, len(pairs)) if pairs else None


def group_by_case(cells: list[Record]) -> list[list[Row]]:
    """One list for each workload and load. Only rows of the same list are comparable."""
    runs: dict[str, dict[tuple[str, str], list[Record]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        case = json.dumps([cell["workload"], cell["requests_digest"], cell["load"]], sort_keys=True)
        runs[case][cell["system"], cell["variant"]].append(cell)
    cases = [[Row(repeats) for repeats in case.values()] for case in runs.values()]
    for rows in cases:
        plains = {row["variant"]: row for row in rows if row["system"] == "plain"}
        for row in rows:
            row.plain = plains.get(row["variant"], plains.get(""))
            first = next(other for other in rows if other["system"] == row["system"])
            row.baseline = row.plain or (None if first is row else first)
    return cases
