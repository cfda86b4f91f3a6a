"""The command line that every experiment shares: plan, measure, report."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from rich.console import Console

from benchmarks.experiment import Experiment, Inputs, Series
from benchmarks.profiles import PROFILES
from benchmarks.wrong_model import write_wrong_model
from spectre.bench import options
from spectre.bench.compare import group_by_case
from spectre.bench.endpoint import BenchError
from spectre.bench.fleet import Fleet
from spectre.bench.meter import Method
from spectre.bench.paired_runs import Cell
from spectre.bench.report import print_report
from spectre.bench.results import Results
from spectre.bench.sweep import run_sweep
from spectre.cli import OneLineParser, attach_flag_values, run_guarded
from spectre.launch.servers import LaunchError

RESULTS_FOLDER = Path(__file__).parent / "results"
DATASETS = ("gsm8k", "sharegpt", "spec-bench", "longbench", "longbench-v2", "mrcr")
# A CPU prefills too slowly to do it afresh for every cell.
CPU_METHOD = Method(prefix_cache="prime", warmup_tokens=32, native_tokens=16)
GPU_METHOD = Method(prefix_cache="flush", warmup_tokens=256, native_tokens=128)


def parse(
    experiments: Sequence[Experiment], argv: Sequence[str], usual: Sequence[str] = ()
) -> argparse.Namespace:
    """`usual` names what runs without --only, if not every experiment."""
    names = list(dict.fromkeys([*usual, *(experiment.name for experiment in experiments)]))
    description = " ".join(f"{experiment.name}: {experiment.question}" for experiment in experiments)
    parser = OneLineParser(prog="benchmarks", description=description, allow_abbrev=False)
    add = parser.add_argument
    parser.set_defaults(only=usual or names)
    if len(names) > 1:
        add("--only", nargs="+", choices=names, help=f"(default: {' '.join(usual or names)})")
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
    add("--trials", type=options.positive_int, help="repeat each case until it has this many")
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


def _is_named(case: object, args: argparse.Namespace) -> bool:
    return any(fnmatchcase(str(case), glob) for glob in args.cells or ["*"])


def _chosen(cells: list[Cell], args: argparse.Namespace) -> list[Cell]:
    cells = [cell for cell in cells if not args.systems or str(cell.system) in args.systems]
    named = [cell for cell in cells if _is_named(cell, args)]
    cases = [(cell.workload, cell.load) for cell in named]
    return [c for c in cells if c in named or (c.system.kind == "plain" and (c.workload, c.load) in cases)]


def _plan(experiment: Experiment, inputs: Inputs) -> list[Cell]:
    args = inputs.args
    cells = _chosen(experiment.plan(inputs), args)
    trials = args.trials or (1 if inputs.profile.on_gpu else experiment.cpu_trials)
    # Every other repeat runs backwards, so that drift favours none of the systems that cannot take turns.
    return [
        replace(cell, repeat=repeat)
        for repeat in range(max(args.repeats, trials))
        for cell in (cells[::-1] if repeat % 2 else cells)
        if repeat < args.repeats or repeat * len(cell.batches()) < trials
    ]


def _method(experiment: Experiment, inputs: Inputs) -> Method:
    method = replace(CPU_METHOD, prefix_cache="keep") if experiment.keeps_caches else CPU_METHOD
    method = GPU_METHOD if inputs.profile.on_gpu else method
    return replace(method, warmup_tokens=inputs.args.warmup_tokens or method.warmup_tokens)


def _report(experiment: Experiment, results: Results, console: Console) -> None:
    cases = group_by_case(results.cells)
    console.rule(experiment.name)
    print_report(results, console, experiment.sections)
    for finding in experiment.findings(cases):
        console.print(finding)
    experiment.plot(cases, results.path.with_suffix(".png"))
    console.print(f"Saved {results.path} and {results.path.with_suffix('.png')}")


@dataclass(frozen=True)
class _Part:
    """One experiment of a run."""

    experiment: Experiment
    method: Method
    results: Results
    cells: list[Cell]
    series: list[Series]

    def cells_left(self) -> list[Cell]:
        return [cell for cell in self.cells if not self.results.has(cell.identity)]

    def series_left(self) -> list[Series]:
        return [series for series in self.series if not self.results.has({"workload": series.name})]


class Run:
    """Plans first, so that a bad flag or data file is reported before any server starts."""

    def __init__(
        self, experiments: Sequence[Experiment], args: argparse.Namespace, resumes: Callable[[Path], bool]
    ) -> None:
        self._args, self._inputs = args, Inputs(args, profile := PROFILES[args.profile])
        self._console = Console(
            markup=False, highlight=False, soft_wrap=True, width=None if sys.stdout.isatty() else 160
        )
        setup = options.setup_from(args, profile.max_running_requests)
        if profile.on_gpu and not setup.gpus and not args.dry_run:
            raise BenchError(f"the {args.profile} profile needs GPUs, and none is visible")
        self._setup = setup if profile.on_gpu else replace(setup, gpus=())
        self._parts = [self._plan_part(e, resumes) for e in experiments if e.name in args.only]
        names = [str(case) for part in self._parts for case in (*part.cells, *part.series)]
        for glob in args.cells or ():
            if not any(fnmatchcase(name, glob) for name in names):
                raise BenchError(f"no cell matches {glob!r}; --dry-run without --cells lists them")

    def _plan_part(self, experiment: Experiment, resumes: Callable[[Path], bool]) -> _Part:
        args, method = self._args, _method(experiment, self._inputs)
        described = {"profile": args.profile, **options.describe(self._setup), **asdict(method)}
        path = results_path(args.results_dir, experiment.name, args.profile)
        notes = list(experiment.notes or method.notes())
        results = Results.open(path, experiment.name, described, notes, resumes(path))
        has_auto = "auto" in (args.systems or ["auto"])
        series = [
            series for series in experiment.series(self._inputs) if has_auto and _is_named(series, args)
        ]
        part = _Part(experiment, method, results, _plan(experiment, self._inputs), series)
        left = [*part.series_left(), *part.cells_left()]
        self._console.print(f"{experiment.name}: {len(left)} cells to run")
        for case in left if args.dry_run else ():
            self._console.print(f"  {case}")
        return part

    def measure(self) -> int:
        """Returns how many cells failed. The others still run."""
        try:
            with tempfile.TemporaryDirectory(prefix="spectre-benchmarks-") as scratch:
                wrong_draft = Path(scratch, "wrong-drafter")
                if any(c.conditions.drafter == "wrong" for part in self._parts for c in part.cells_left()):
                    write_wrong_model(self._setup.draft, wrong_draft)
                fleet = options.fleet_from(self._args, replace(self._setup, wrong_draft=str(wrong_draft)))
                with contextlib.closing(fleet):
                    return self._measure_series(fleet) + self._measure_cells(fleet)
        finally:
            for part in self._parts:
                if part.results.cells:
                    _report(part.experiment, part.results, self._console)

    def _measure_series(self, fleet: Fleet) -> int:
        failures = 0
        for part in self._parts:
            for series in part.series_left():
                self._console.print(f"Measuring {series}")
                try:
                    part.results.add_paired_run(series.measure(fleet))
                except (BenchError, LaunchError) as error:
                    failures += 1
                    self._console.print(f"{series}: {error}")
        return failures

    def _measure_cells(self, fleet: Fleet) -> int:
        # Kept caches go first: the other method's last cells may replace the drafter, which takes a restart.
        methods = sorted({part.method for part in self._parts}, key=lambda m: m.prefix_cache != "keep")
        failures = 0
        for method in methods:
            jobs = [
                (cell, part.results) for part in self._parts if part.method == method for cell in part.cells
            ]
            failures += run_sweep(jobs, fleet, method, self._console)
        return failures


def main(experiments: Sequence[Experiment], argv: Sequence[str] | None = None) -> int:
    args = parse(experiments, sys.argv[1:] if argv is None else argv)

    def action() -> int:
        run = Run(experiments, args, lambda path: args.resume)
        return 1 if not args.dry_run and run.measure() else 0

    return run_guarded("benchmarks", action)
