"""Cells, each one system under one load, and the paired runs in which they take turns."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from spectre.bench.client import Load
from spectre.bench.data import Request, Workload
from spectre.bench.fleet import Fleet, Need, Stage
from spectre.bench.results import Results
from spectre.bench.systems import Conditions, System


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Cell:
    system: System
    workload: Workload
    load: Load
    conditions: Conditions = field(default_factory=Conditions)
    repeat: int = 0

    @cached_property
    def identity(self) -> dict[str, Any]:
        prompts = [(r.body or list(r.messages), r.max_tokens) for r in self.workload.requests]
        return {
            "system": str(self.system),
            "variant": str(self.conditions),
            # Left out when off, so that files saved without it still resume.
            "conditions": {k: v for k, v in asdict(self.conditions).items() if v or k != "take_turns"},
            "workload": self.workload.name,
            "requests_digest": _digest(prompts),
            "load": asdict(self.load),
            "repeat": self.repeat,
        }

    @property
    def need(self) -> Need:
        return self.system, self.conditions

    def batches(self) -> list[Sequence[Request]]:
        """The fewest requests that fill the server, with any left over in the last batch."""
        requests, size = self.workload.requests, self.load.concurrency
        if self.load.rate:
            return [requests]  # Cutting scheduled arrivals short would hide the queue that they build.
        starts = range(0, max(1, len(requests) - size + 1), size)
        return [requests[start:end] for start, end in itertools.pairwise([*starts, len(requests)])]

    def __str__(self) -> str:
        sampling = f"temperature {self.load.temperature:g}" if self.load.temperature else ""
        load = [f"concurrency {self.load.concurrency}", sampling]
        return ", ".join(filter(None, map(str, [self.workload.name, *load, self.system, self.conditions])))


Job = tuple[Cell, Results]


@dataclass
class PairedRun:
    """Cells of one workload and load whose servers are up together."""

    results: Results
    stage: Stage
    in_trials: bool
    cells: list[Cell] = field(default_factory=list)
    baselines: dict[int, Cell] = field(default_factory=dict)  # by repeat

    def lineups(self) -> Iterator[list[Cell]]:
        """For each repeat, the unsaved cells in one fixed order. A saved baseline runs again beside them."""
        order = list(dict.fromkeys(cell.need for cell in self.cells))
        unsaved = [cell for cell in self.cells if not self.results.has(cell.identity)]
        unsaved.sort(key=lambda cell: (cell.repeat, order.index(cell.need)))
        for repeat, cells in itertools.groupby(unsaved, key=lambda cell: cell.repeat):
            baseline = [self.baselines[repeat]] if repeat in self.baselines else []
            yield [*baseline, *cells]


def _case_of(cell: Cell, results: Results) -> Hashable:
    return results.path, cell.workload.name, cell.identity["requests_digest"], cell.load


def _company_of(cell: Cell, fleet: Fleet) -> Hashable:
    """Another setting's turn on the same target would make `auto` forget what it has learned."""
    learned_from = cell.system, cell.conditions.context_keep, cell.conditions.slowdown
    return fleet.stage_of(*cell.need), learned_from if cell.system.kind == "auto" else None


def plan_paired_runs(jobs: Sequence[Job], fleet: Fleet) -> list[PairedRun]:
    """In the order to run them. Where no two systems of a case can take turns, each run is whole."""
    baselines: dict[Hashable, dict[int, Cell]] = defaultdict(dict)
    companies: dict[Hashable, dict[Hashable, set[Need]]] = defaultdict(lambda: defaultdict(set))
    for cell, results in jobs:
        if cell.system.kind == "plain" and fleet.keeps_plain_up:
            baselines[_case_of(cell, results)][cell.repeat] = cell
        else:
            companies[_case_of(cell, results)][_company_of(cell, fleet)].add(cell.need)

    paired_runs: dict[Hashable, PairedRun] = {}
    for index, (cell, results) in enumerate(jobs):
        case = _case_of(cell, results)
        in_trials = any(baselines[case] or len(needs) > 1 for needs in companies[case].values())
        beside = {} if cell.system.kind == "plain" else baselines[case]
        paired = PairedRun(results, fleet.stage_of(*cell.need), in_trials, baselines=beside)
        paired_runs.setdefault((case, _company_of(cell, fleet)) if in_trials else index, paired).cells.append(
            cell
        )
    return sorted(paired_runs.values(), key=lambda paired: paired.stage)
