"""Folds the repeats of a cell into one row, and sets it against its baseline."""

import json
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from spectre.bench.client import Load
from spectre.bench.metrics import DECODE_RATE
from spectre.bench.systems import label_of

Record = dict[str, Any]
FEWEST_TRIALS = 6  # All of five ratios fall on one side of their true median once in 16 times.


@dataclass(frozen=True)
class Ratio:
    """Of whole runs, with its range. Of trials, `mean` is their median and the range is its interval."""

    mean: float
    low: float
    high: float
    trials: int = 0
    apart: bool = False  # The two systems could not take turns.

    @classmethod
    def of_trials(cls, ratios: list[float]) -> "Ratio":
        """The sign test's 95% interval, which assumes no distribution."""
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
            notes = [spread] * (self.low != self.high) + ["measured apart"] * self.apart
        return f"{self.mean:.2f}×" + (f" ({', '.join(notes)})" if notes else "")


def _took_turns(run: Record, other: Record) -> bool:
    return "heat" in run and run["heat"] == other.get("heat")


@dataclass
class Row:
    """One system under one load and one set of conditions."""

    runs: list[Record]
    plain: "Row | None" = None
    first_variant: "Row | None" = None  # the same system and load under the first conditions measured

    def __getitem__(self, key: str) -> Any:
        return self.runs[0][key]

    @property
    def label(self) -> str:
        return label_of(self["system"], self["variant"])

    @property
    def case(self) -> str:
        return f"{self['workload']}, {Load(**self['load'])}"

    @property
    def baseline(self) -> "Row | None":
        return self.plain or self.first_variant

    def values(self, metric: str) -> list[float]:
        return [value for run in self.runs if (value := run["metrics"].get(metric)) is not None]

    def mean(self, metric: str) -> float | None:
        return fmean(values) if (values := self.values(metric)) else None

    def _paired_runs(self, other: "Row") -> list[tuple[Record, Record]]:
        """A baseline runs once for each paired run, so a repeat may have several runs to choose from."""
        by_paired_run = {run["heat"]: run for run in other.runs if "heat" in run}
        by_repeat = {run["repeat"]: run for run in other.runs}
        pairs = (
            (run, by_paired_run.get(run.get("heat")) or by_repeat.get(run["repeat"])) for run in self.runs
        )
        return [(run, partner) for run, partner in pairs if partner]

    def _paired_requests(self, other: "Row") -> list[tuple[Record, Record]]:
        pairs = self._paired_runs(other)
        return [pair for a, b in pairs for pair in zip(a["requests"], b["requests"], strict=True)]

    def _trial_ratios(self, other: "Row | None", metric: str) -> dict[tuple[int, int], float]:
        return {
            (run["repeat"], index): a[metric] / b[metric]
            for run, partner in (self._paired_runs(other) if other else ())
            if _took_turns(run, partner)
            for index, (a, b) in enumerate(zip(run["trials"], partner["trials"], strict=True))
            if a.get(metric) and b.get(metric)
        }

    def ratio_to(self, other: "Row | None", metric: str = DECODE_RATE) -> Ratio | None:
        """Systems that ran apart are compared by what each gained on its baseline in the same trial."""
        if other is None:
            return None
        mine, theirs = self._trial_ratios(self.plain, metric), other._trial_ratios(other.plain, metric)
        ratios = {trial: gain / theirs[trial] for trial, gain in mine.items() if trial in theirs}
        ratios |= self._trial_ratios(other, metric)
        if ratios and other is not self:
            return Ratio.of_trials(list(ratios.values()))
        return self._ratio_of_runs(other, metric)

    def _ratio_of_runs(self, other: "Row", metric: str) -> Ratio | None:
        """The range is over repeats, or over prompts if there is one repeat."""

        def ratios(pairs: list[tuple[Record, Record]]) -> list[float]:
            return [a[metric] / b[metric] for a, b in pairs if a.get(metric) and b.get(metric)]

        runs = self._paired_runs(other)
        by_repeat = ratios([(a["metrics"], b["metrics"]) for a, b in runs])
        if not by_repeat:
            return None
        spread = by_repeat + (ratios(self._paired_requests(other)) if len(by_repeat) == 1 else [])
        apart = any(("heat" in a or "heat" in b) and not _took_turns(a, b) for a, b in runs)
        return Ratio(fmean(by_repeat), min(spread), max(spread), apart=apart)

    def matching_outputs(self, other: "Row | None" = None) -> tuple[int, int] | None:
        """How many greedy replies equal the baseline's, and out of how many."""
        baseline = other or self.baseline
        if baseline is None or baseline is self or self["load"]["temperature"]:
            return None
        pairs = [
            (a, b) for a, b in self._paired_requests(baseline) if not (a.get("sampled") or b.get("sampled"))
        ]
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
            row.first_variant = next(other for other in rows if other["system"] == row["system"])
    return cases
