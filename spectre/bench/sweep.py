"""In a paired run the systems take turns at short trials, so that a machine's drift falls on all alike."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console

from spectre.bench.endpoint import BenchError
from spectre.bench.fleet import Fleet
from spectre.bench.meter import Cell, Meter, Trial
from spectre.bench.progress import SweepProgress
from spectre.bench.results import Results
from spectre.bench.systems import System
from spectre.launch.servers import LaunchError

PairedRun = list[Cell]  # of one load and repeat, whose servers are up together. The first is the baseline.


def pair_cells(cells: Sequence[Cell], fleet: Fleet) -> list[PairedRun]:
    """The paired runs of one workload, in an order that starts each server once."""
    has_others = any(cell.system.kind != "plain" for cell in cells)
    baselines: dict[Hashable, PairedRun] = defaultdict(list)
    by_servers: dict[Hashable, dict[Hashable, PairedRun]] = defaultdict(dict)
    for cell in cells:
        system, turn = cell.system, (cell.load, cell.repeat)
        if system.kind == "plain" and fleet.keeps_plain_up and has_others:
            baselines[turn].append(cell)
        else:
            # Another mode's turn on the same target would make `auto` forget what it has learned.
            learner = system.width if system.kind == "auto" else None
            by_servers[fleet.servers_of(system)].setdefault((learner, turn), []).append(cell)
    runs = [baselines[run[0].load, run[0].repeat] + run for of in by_servers.values() for run in of.values()]
    if all(len(run) == 1 for run in runs):
        return [[replace(cell, is_whole=True)] for (cell,) in runs]
    # The repeats of one comparison follow each other, so that they need one warm-up.
    order = list(dict.fromkeys((run[-1].system, run[-1].load) for run in runs))
    return sorted(runs, key=lambda run: order.index((run[-1].system, run[-1].load)))


def unsaved(runs: Sequence[PairedRun], results: Results) -> list[PairedRun]:
    """A saved baseline runs again beside the cells that are left."""
    return [
        [run[0], *(cell for cell in run[1:] if not results.has(cell.identity))]
        for run in runs
        if not all(results.has(cell.identity) for cell in run)
    ]


def run_sweep(
    runs: Sequence[PairedRun], fleet: Fleet, meter: Meter, results: Results, console: Console
) -> int:
    """Measures what `results` lacks, and returns how many cells failed. The fleet is left up."""
    runs = unsaved(runs, results)
    with SweepProgress(console, sum(len(cell.workload.requests) for run in runs for cell in run)) as progress:
        sweep = _Sweep(fleet, meter, progress)
        for records in filter(None, map(sweep.measure, runs)):
            results.add_paired_run(records)
    return sweep.failures


class _Sweep:
    def __init__(self, fleet: Fleet, meter: Meter, progress: SweepProgress) -> None:
        self._fleet, self._meter, self._progress = fleet, meter, progress
        self._warm: list[Cell] = []  # The last run's, as in their first repeat
        self._failed: set[System] = set()  # in the run under way
        self._unstartable: list[list[System]] = []
        self.failures = 0

    def measure(self, run: PairedRun) -> list[dict[str, Any]]:
        if not self._make_ready(run):
            self.failures += len(run)
            return []
        trials: dict[System, list[Trial]] = defaultdict(list)
        batches = run[0].batches()
        for number, batch in enumerate(batches, run[0].repeat * len(batches)):
            for cell in [c for c in (run[::-1] if number % 2 else run) if c.system not in self._failed]:
                with self._attempt(cell), self._fleet.deploy(cell.system) as deployment:
                    trial = self._meter.run_trial(cell, deployment, batch, number, self._progress.count_reply)
                    trials[cell.system].append(trial)
        records = []
        for cell in [cell for cell in run if cell.system not in self._failed]:
            with self._attempt(cell):
                records.append(self._meter.record(cell, trials[cell.system]))
                if errors := [request["error"] for request in records[-1]["requests"] if "error" in request]:
                    self._progress.say(f"{cell}: {len(errors)} failed, the first with {errors[0]}")
        return records

    def _make_ready(self, run: PairedRun) -> bool:
        """Starts and warms up its systems. A server that died costs one repeat, and is started again here."""
        systems, cells = [cell.system for cell in run], [replace(cell, repeat=0) for cell in run]
        if systems in self._unstartable:
            return False
        if cells == self._warm and not self._failed:
            return True
        self._warm, self._failed = [], set()
        try:
            show = self._progress.show
            self._fleet.prepare(systems, lambda up: show("starting " + ", ".join(s.spec.name for s in up)))
        except LaunchError as error:
            self._unstartable.append(systems)
            self._progress.say(f"skipping the runs of {', '.join(each.label for each in systems)}: {error}")
            return False
        for cell in run:
            with self._attempt(cell), self._fleet.deploy(cell.system) as deployment:
                self._meter.warm_up(cell, deployment)
        self._warm = cells
        return True

    @contextlib.contextmanager
    def _attempt(self, cell: Cell) -> Iterator[None]:
        self._progress.show(str(cell))
        try:
            yield
        except BenchError as error:
            self.failures += 1
            self._failed.add(cell.system)
            self._progress.say(f"{cell}: {error}")
