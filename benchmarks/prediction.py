"""`spectre plan` against real runs, for a pair that gains and for the small model drafting for itself.

Each pair is planned from its plain server and its idle drafter, and then measured in paired trials on the
same prompts. A plan takes the drafter's prefill to be hidden by the target's, so here both caches stay warm.
"""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from rich.console import Console

from benchmarks import prediction_tables
from benchmarks.experiment import SAMPLE_SIZE, Experiment, Inputs
from benchmarks.profiles import PROFILES
from benchmarks.runner import CPU_METHOD, parse
from spectre.bench import options
from spectre.bench.client import Load
from spectre.bench.compare import FEWEST_TRIALS
from spectre.bench.endpoint import BenchError
from spectre.bench.fleet import Deployment, Fleet, RunningFleet
from spectre.bench.paired_runs import Cell
from spectre.bench.results import Results
from spectre.bench.sweep import run_sweep
from spectre.bench.systems import Conditions, System
from spectre.cli import run_guarded
from spectre.plan import report
from spectre.plan.forecast import connect, forecast

TOKENS = 48
# (concurrency, prompts). The largest goes first, since its warm-up shows the drafter every prompt.
_CASES = ((16, 16), (4, 16), (1, 12))
_SYSTEMS = ("plain", "auto")
_NOTES = ["Every prompt was in both the target's and the drafter's cache before its trials."]


def plan(inputs: Inputs, dataset: str = "gsm8k") -> list[Cell]:
    cells = []
    for concurrency, prompts in _CASES:
        cells += inputs.cells(_SYSTEMS, inputs.workload(dataset, prompts, TOKENS, concurrency), concurrency)
    return cells


EXPERIMENT = Experiment(prediction_tables.NAME, "How close does `spectre plan` come to real runs?", plan)


def _cells_of(pair: str, dataset: str, inputs: Inputs) -> list[Cell]:
    """The pair stands in for the workload's name, which keeps its cells apart from the other's."""
    trials = inputs.args.trials or FEWEST_TRIALS
    return [
        replace(cell, workload=replace(cell.workload, name=pair), repeat=repeat)
        for cell in plan(inputs, dataset)
        for repeat in range(-(-trials // len(cell.batches())))
    ]


def _deploy(fleet: Fleet) -> dict[str, Deployment]:
    """As if someone else ran them, so that no trial flushes the drafter or makes `auto` forget."""
    needs, deployments = [(System(kind), Conditions()) for kind in _SYSTEMS], {}
    fleet.prepare(needs, lambda waiting: None)
    for system, conditions in needs:
        with fleet.deploy(system, conditions) as deployment:
            deployments[system.kind] = replace(deployment, is_launched=False)
    return deployments


def _measure(
    pair: str, dataset: str, fleet: Fleet, inputs: Inputs, results: Results, console: Console
) -> int:
    console.print(f"Starting the servers of {pair}")
    deployments = _deploy(fleet)
    plans, drafter = results.document.setdefault("plans", {}), deployments["auto"].drafter
    if pair not in plans and drafter:
        servers = connect(deployments["plain"].target.url, drafter.url)
        workload, users = inputs.workload(dataset, SAMPLE_SIZE, TOKENS), sorted(case[0] for case in _CASES)
        found = forecast(servers, lambda limit: workload, Load(), users, console)
        report.print_forecast(found, console)
        plans[pair] = report.as_json(found)
        results.save()
    jobs = [(cell, results) for cell in _cells_of(pair, dataset, inputs)]
    return run_sweep(jobs, RunningFleet(deployments), CPU_METHOD, console)


def _run(args: argparse.Namespace) -> int:
    if args.profile != "cpu" or args.cells or args.systems:
        raise BenchError(
            "this experiment runs whole, and only in the cpu profile; drop the flag that says otherwise"
        )
    inputs, console = Inputs(args, PROFILES["cpu"]), Console(markup=False, highlight=False, soft_wrap=True)
    setup = replace(options.setup_from(args, inputs.profile.max_running_requests), gpus=())
    path, described = (
        args.results_dir / f"{EXPERIMENT.name}.json",
        options.describe(setup) | asdict(CPU_METHOD),
    )
    results, failures = Results.open(path, EXPERIMENT.name, described, _NOTES, args.resume), 0
    # On GSM8K the small model repeats the question, so lookup would gain where its drafter cannot.
    for target, dataset in ((setup.target, "gsm8k"), (setup.draft, "sharegpt")):
        pair = f"{Path(setup.draft).name} for {Path(target).name}, {dataset}"
        left = [cell for cell in _cells_of(pair, dataset, inputs) if not results.has(cell.identity)]
        if args.dry_run:
            console.print("\n".join(f"  {cell}" for cell in left))
        elif left or pair not in results.document.get("plans", {}):
            with contextlib.closing(options.fleet_from(args, replace(setup, target=target))) as fleet:
                failures += _measure(pair, dataset, fleet, inputs, results, console)
    if results.cells:
        console.print(f"{prediction_tables.tables(path)}\nSaved {path}")
    return 1 if failures else 0


def main(argv: Sequence[str] | None = None) -> int:
    args = parse([EXPERIMENT], sys.argv[1:] if argv is None else argv)
    return run_guarded("benchmarks", lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
