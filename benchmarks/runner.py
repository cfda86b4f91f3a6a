"""The command line that every experiment shares: plan, measure, report."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path

from rich.console import Console

from benchmarks.experiment import Experiment, Inputs
from benchmarks.profiles import PROFILES
from benchmarks.wrong_model import write_wrong_model
from spectre.bench import options
from spectre.bench.compare import group_by_case
from spectre.bench.endpoint import BenchError
from spectre.bench.heats import Cell, Job
from spectre.bench.meter import Method
from spectre.bench.report import print_report
from spectre.bench.results import Results
from spectre.bench.sweep import run_sweep
from spectre.cli import OneLineParser, attach_flag_values, run_guarded

RESULTS_FOLDER = Path(__file__).parent / "results"
DATASETS = ("gsm8k", "sharegpt", "spec-bench", "longbench")
# A CPU prefills too slowly to do it afresh for every cell.
CPU_METHOD = Method(prefix_cache="prime", warmup_tokens=32, native_tokens=16)
GPU_METHOD = Method(prefix_cache="flush", warmup_tokens=256, native_tokens=128)


def _parse(experiments: Sequence[Experiment], argv: Sequence[str]) -> argparse.Namespace:
    names = [experiment.name for experiment in experiments]
    description = " ".join(f"{experiment.name}: {experiment.question}" for experiment in experiments)
    parser = OneLineParser(prog="benchmarks", description=description, allow_abbrev=False)
    add = parser.add_argument
    parser.set_defaults(only=names)
    if len(names) > 1:
        add("--only", nargs="+", choices=names, default=names, help="the experiments to run")
    add("--profile", choices=PROFILES, default="cpu")
    for dataset in DATASETS:
        add(f"--{dataset}", type=Path, metavar="PATH", help="(default: fetched from the hub if needed)")
    add("--systems", nargs="+", metavar="SYSTEM", help="run only these systems' cells")
    add(
        "--cells",
        nargs="+",
        metavar="GLOB",
        help="run only these, named as by --dry-run, and their baselines",
    )
    add("--repeats", type=options.positive_int, default=1)
    add("--trials", type=options.positive_int, default=1, help="repeat each case until it has this many")
    add("--scale-prompts", type=options.non_negative, default=1.0, help="multiplies the number of prompts")
    add("--scale-tokens", type=options.non_negative, default=1.0, help="multiplies the output lengths")
    add("--warmup-tokens", type=options.positive_int, help="how long auto may learn before its first trial")
    add("--full", action="store_true", help="add the cells that the cpu profile leaves out to save time")
    add("--seed", type=int, default=0)
    add("--results-dir", type=Path, default=RESULTS_FOLDER)
    add("--resume", action="store_true", help="keep the saved cells and run only the others")
    add("--dry-run", action="store_true", help="list the cells and stop")
    options.add_launch_arguments(parser)
    args = parser.parse_args(attach_flag_values(argv))
    profile = PROFILES[args.profile]
    args.target, args.draft = args.target or profile.target, args.draft or profile.draft
    args.target_args = f"{profile.target_args} {args.target_args}"
    args.eagle3_model = args.eagle3_model or profile.eagle3_model
    return args


def results_path(folder: Path, name: str, profile: str) -> Path:
    return folder / (f"{name}.json" if profile == "cpu" else f"{name}-{profile}.json")


def _chosen(cells: list[Cell], args: argparse.Namespace) -> list[Cell]:
    cells = [cell for cell in cells if not args.systems or str(cell.system) in args.systems]
    named = [cell for cell in cells if any(fnmatchcase(str(cell), glob) for glob in args.cells or ["*"])]
    cases = [(cell.workload, cell.load) for cell in named]
    return [c for c in cells if c in named or (c.system.kind == "plain" and (c.workload, c.load) in cases)]


def _plan(experiment: Experiment, inputs: Inputs) -> list[Cell]:
    args = inputs.args
    cells = _chosen(experiment.plan(inputs), args)
    # Every other repeat runs backwards, so that drift favours none of the systems that cannot take turns.
    return [
        replace(cell, repeat=repeat)
        for repeat in range(max(args.repeats, args.trials))
        for cell in (cells[::-1] if repeat % 2 else cells)
        if repeat < args.repeats or repeat * len(cell.batches()) < args.trials
    ]


def _report(experiment: Experiment, results: Results, console: Console) -> None:
    cases = group_by_case(results.cells)
    console.rule(experiment.name)
    print_report(results, console, experiment.sections)
    for finding in experiment.findings(cases):
        console.print(finding)
    experiment.plot(cases, results.path.with_suffix(".png"))
    console.print(f"Saved {results.path} and {results.path.with_suffix('.png')}")


def _run(experiments: Sequence[Experiment], args: argparse.Namespace, scratch: Path) -> int:
    console = Console(
        markup=False, highlight=False, soft_wrap=True, width=None if sys.stdout.isatty() else 160
    )
    profile = PROFILES[args.profile]
    wrong_draft = scratch / "wrong-drafter"
    setup = replace(options.setup_from(args, profile.max_running_requests), wrong_draft=str(wrong_draft))
    if profile.on_gpu and not setup.gpus and not args.dry_run:
        raise BenchError(f"the {args.profile} profile needs GPUs, and none is visible")
    if not profile.on_gpu:
        setup = replace(setup, gpus=())
    method = GPU_METHOD if profile.on_gpu else CPU_METHOD
    method = replace(method, warmup_tokens=args.warmup_tokens or method.warmup_tokens)
    described = {"profile": args.profile, **options.describe(setup), **asdict(method)}

    outputs: list[tuple[Experiment, Results]] = []
    jobs: list[Job] = []
    for experiment in (experiment for experiment in experiments if experiment.name in args.only):
        path = results_path(args.results_dir, experiment.name, args.profile)
        results = Results.open(path, experiment.name, described, method.notes(), args.resume)
        planned = _plan(experiment, Inputs(args, profile))
        cells = [cell for cell in planned if not results.has(cell.identity)]
        outputs.append((experiment, results))
        jobs += [(cell, results) for cell in planned]
        console.print(f"{experiment.name}: {len(cells)} cells to run")
        for cell in cells if args.dry_run else ():
            console.print(f"  {cell}")
    for glob in args.cells or ():
        if not any(fnmatchcase(str(cell), glob) for cell, _ in jobs):
            raise BenchError(f"no cell matches {glob!r}; --dry-run without --cells lists them")
    if args.dry_run:
        return 0
    if any(cell.conditions.drafter == "wrong" and not results.has(cell.identity) for cell, results in jobs):
        write_wrong_model(setup.draft, wrong_draft)
    try:
        return 1 if run_sweep(jobs, options.fleet_from(args, setup), method, console) else 0
    finally:
        for experiment, results in outputs:
            if results.cells:
                _report(experiment, results, console)


def main(experiments: Sequence[Experiment], argv: Sequence[str] | None = None) -> int:
    args = _parse(experiments, sys.argv[1:] if argv is None else argv)
    with tempfile.TemporaryDirectory(prefix="spectre-benchmarks-") as scratch:
        return run_guarded("benchmarks", lambda: _run(experiments, args, Path(scratch)))
