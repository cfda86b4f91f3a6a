"""Folds the repeats of a cell into one row, and sets it against its baseline."""

import json
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

DECODE_RATE = "decode_tokens_per_second"
Record = dict[str, Any]


@dataclass(frozen=True)
class Ratio:
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        spread = f" ({self.low:.2f}–{self.high:.2f})" if self.low != self.high else ""
        return f"{self.mean:.2f}×{spread}"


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
        return ", ".join(filter(None, (self["system"], self["variant"])))

    @property
    def case(self) -> str:
        load = self["load"]
        parts = [self["workload"], f"concurrency {load['concurrency']}"]
        parts += [f"{load['rate']:g} req/s"] if load["rate"] else []
        parts += [f"temperature {load['temperature']:g}"] if load["temperature"] else []
        return ", ".join(parts)

    def values(self, metric: str) -> list[float]:
        return [value for run in self.runs if (value := run["metrics"].get(metric)) is not None]

    def mean(self, metric: str) -> float | None:
        return fmean(values) if (values := self.values(metric)) else None

    def _paired_runs(self, other: "Row") -> list[tuple[Record, Record]]:
        return [(a, b) for a in self.runs for b in other.runs if a["repeat"] == b["repeat"]]

    def _paired_requests(self, other: "Row") -> list[tuple[Record, Record]]:
        pairs = self._paired_runs(other)
        return [pair for a, b in pairs for pair in zip(a["requests"], b["requests"], strict=True)]

    def ratio_to(self, other: "Row | None", metric: str = DECODE_RATE) -> Ratio | None:
        """The range is over repeats, or over prompts if there is one repeat."""

        def ratios(pairs: list[tuple[Record, Record]]) -> list[float]:
            return [a[metric] / b[metric] for a, b in pairs if a.get(metric) and b.get(metric)]

        if other is None:
            return None
        by_repeat = ratios([(a["metrics"], b["metrics"]) for a, b in self._paired_runs(other)])
        if not by_repeat:
            return None
        spread = by_repeat + (ratios(self._paired_requests(other)) if len(by_repeat) == 1 else [])
        return Ratio(fmean(by_repeat), min(spread), max(spread))

    def matching_outputs(self) -> tuple[int, int] | None:
        """How many greedy replies equal the baseline's, and out of how many."""
        baseline = self.plain or self.first_variant
        if baseline is None or baseline is self or self["load"]["temperature"]:
            return None
        pairs = self._paired_requests(baseline)
        same = sum("text_digest" in a and a["text_digest"] == b.get("text_digest") for a, b in pairs)
        return same, len(pairs)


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
