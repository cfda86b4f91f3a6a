"""What the commands of the CPU experiments share: their flags, servers and results."""

import argparse
import contextlib
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

import spectre
from benchmarks.experiments import Case
from benchmarks.variants import VariantFleet
from spectre.bench import options
from spectre.bench.results import Results
from spectre.bench.sweep import run_sweep, unsaved
from spectre.bench.systems import Setup
from spectre.cli import OneLineParser

RESULTS_FOLDER = Path(__file__).parent / "results"
MOST_USERS = 16
# llama.cpp has no flush, and would otherwise find the chat template's opening cached.
LLAMA_FLAGS = ("--no-cache-prompt", "--parallel", "1")


def parser_of(description: str | None) -> argparse.ArgumentParser:
    parser = OneLineParser(prog="benchmarks", description=description, allow_abbrev=False)
    add = parser.add_argument
    for dataset in ("gsm8k", "sharegpt", "spec-bench"):
        add(f"--{dataset}", type=Path, metavar="PATH", help="(default: fetched from the hub if needed)")
    add("--trials", type=options.positive_int, help="of every case, in place of its own")
    add("--scale-tokens", type=options.non_negative, default=1.0, help="multiplies the output lengths")
    add("--seed", type=int, default=0)
    add("--results-dir", type=Path, default=RESULTS_FOLDER)
    add("--resume", action="store_true", help="keep what this same code has already measured")
    add("--dry-run", action="store_true", help="list the cells and stop")
    options.add_launch_arguments(parser)
    parser.set_defaults(checkout=None)
    return parser


def setup_of(args: argparse.Namespace, drafts_for_itself: bool = False) -> Setup:
    setup = options.setup_from(args, MOST_USERS)
    target = setup.draft if drafts_for_itself else setup.target
    return replace(setup, target=target, gpus=(), llama_flags=(*LLAMA_FLAGS, *setup.llama_flags))


def open_results(name: str, setup: Setup, args: argparse.Namespace) -> Results:
    """Results of other code are never resumed, so that the figures of one file are of one version."""
    sources = sorted(Path(spectre.__file__).parent.rglob("*.py"))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    path = args.results_dir / f"{name}.json"
    resumes = args.resume and path.exists() and Results.load(path).document["setup"].get("code") == code
    return Results.open(path, name, options.describe(setup) | {"code": code}, [], resumes)


@contextlib.contextmanager
def launched(args: argparse.Namespace) -> Iterator[VariantFleet]:
    log_folder = args.log_dir or Path(tempfile.mkdtemp(prefix="spectre-bench-"))
    with (
        tempfile.TemporaryDirectory(prefix="spectre-benchmarks-") as scratch,
        contextlib.closing(VariantFleet(setup_of(args), log_folder, Path(scratch), args.checkout)) as fleet,
    ):
        yield fleet


def measure(cases: Sequence[Case], fleet: VariantFleet, results: Results, args: argparse.Namespace) -> int:
    """Returns how many cells failed. The others still run."""
    console, failures = Console(stderr=True, highlight=False, soft_wrap=True), 0
    for case in cases:
        runs = unsaved(case.runs(args.trials), results)
        if args.dry_run:
            print("".join(f"  {cell}\n" for run in runs for cell in run), end="")
        elif runs:
            failures += run_sweep(runs, fleet, case.meter, results, console)
    return failures
