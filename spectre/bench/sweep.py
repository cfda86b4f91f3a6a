"""In a paired run the systems take turns at short trials, so that a machine's drift falls on all alike."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console

from spectre.bench.endpoint import BenchError
from spectre.bench.fleet import Fleet, Need
from spectre.bench.meter import Meter, Method, Trial
from spectre.bench.paired_runs import Cell, Job, PairedRun, plan_paired_runs
from spectre.bench.progress import SweepProgress
from spectre.launch.servers import LaunchError, Server


def _cells_left(paired_runs: Sequence[PairedRun]) -> list[Cell]:
    return [cell for paired in paired_runs for lineup in paired.lineups() for cell in lineup]


class _Sweep:
    def __init__(self, fleet: Fleet, method: Method, progress: SweepProgress) -> None:
        self._fleet, self._meter, self._progress = fleet, Meter(method), progress
        self._failed: set[Need] = set()  # in the repeat under way
        self.failures = 0

    def run_stage(self, paired_runs: Sequence[PairedRun]) -> None:
        needs = list(dict.fromkeys(cell.need for cell in _cells_left(paired_runs)))
        try:
            for paired in paired_runs:
                self._run_paired(paired, needs)
        except LaunchError as error:
            skipped = sum(
                not paired.results.has(cell.identity) for paired in paired_runs for cell in paired.cells
            )
            self.failures += skipped
            self._progress.say(f"skipping {skipped} runs: {error}")

    def _run_paired(self, paired: PairedRun, needs: Sequence[Need]) -> None:
        warm: set[Need] = set()
        for lineup in paired.lineups():
            # Also after a failure, so that a server that died costs one repeat and a restart.
            if self._failed or not warm:
                self._fleet.prepare(needs, self._show_starting)
                self._failed, warm = set(), set()
            for cell in (cell for cell in lineup if cell.need not in warm):
                with self._attempt(cell), self._fleet.deploy(*cell.need) as deployment:
                    self._meter.warm_up(cell, deployment)
                    warm.add(cell.need)
            self._save(paired, lineup, self._take_turns(lineup, paired.in_trials))

    def _take_turns(self, lineup: list[Cell], in_trials: bool) -> dict[Need, list[Trial]]:
        trials: dict[Need, list[Trial]] = {cell.need: [] for cell in lineup}
        batches = lineup[0].batches() if in_trials else [lineup[0].workload.requests]
        for number, batch in enumerate(batches, lineup[0].repeat * len(batches)):
            for cell in self._unfailed(lineup[::-1] if number % 2 else lineup):
                with self._attempt(cell), self._fleet.deploy(*cell.need) as deployment:
                    trial = self._meter.run_trial(cell, deployment, batch, number, self._progress.count_reply)
                    trials[cell.need].append(trial)
        return trials

    def _save(self, paired: PairedRun, lineup: list[Cell], trials: dict[Need, list[Trial]]) -> None:
        records = []
        for cell in self._unfailed(lineup):
            with self._attempt(cell):
                records.append(self._meter.record(cell, trials[cell.need]))
                self._progress.say(f"{cell}: {_headline_of(records[-1])}")
        if records:
            paired.results.add_paired_run(records)

    def _unfailed(self, cells: list[Cell]) -> list[Cell]:
        return [cell for cell in cells if cell.need not in self._failed]

    @contextlib.contextmanager
    def _attempt(self, cell: Cell) -> Iterator[None]:
        self._progress.show(str(cell))
        try:
            yield
        except BenchError as error:
            self.failures += 1
            self._failed.add(cell.need)
            self._progress.say(f"{cell}: {error}")

    def _show_starting(self, waiting: Sequence[Server]) -> None:
        self._progress.show("starting " + ", ".join(server.spec.name for server in waiting))


def run_sweep(jobs: Sequence[Job], fleet: Fleet, method: Method, console: Console) -> int:
    """Measure the cells that their results lack, and return how many failed. The fleet is left up."""
    paired_runs = plan_paired_runs(jobs, fleet)
    joined = {id(cell) for paired in paired_runs for cell in _cells_left([paired]) if paired.baselines}
    # A baseline's own paired run is left with nothing to do once the baseline has run in another.
    planned = [
        c for paired in paired_runs for c in _cells_left([paired]) if paired.baselines or id(c) not in joined
    ]
    with SweepProgress(console, sum(len(cell.workload.requests) for cell in planned)) as progress:
        sweep = _Sweep(fleet, method, progress)
        for _, stage in itertools.groupby(paired_runs, key=lambda paired: paired.stage):
            sweep.run_stage(list(stage))
    return sweep.failures


def _headline_of(record: dict[str, Any]) -> str:
    figures = record["metrics"]
    line = f"{figures['decode_tokens_per_second'] or 0:.2f} decode tok/s in {figures['seconds']:.0f} s"
    if length := figures.get("accepted_length"):
        line += f", accepted length {length:.2f}"
    if errors := [request["error"] for request in record["requests"] if "error" in request]:
        line += f"; {len(errors)} failed, the first with {errors[0]}"
    return line
