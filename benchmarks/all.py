"""Runs the CPU experiments on shared servers, and prints their tables."""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import tables
from benchmarks.experiment import Inputs
from benchmarks.experiments import EXPERIMENTS, Case, Experiment
from benchmarks.runner import launched, measure, open_results, parser_of, setup_of
from spectre.bench.endpoint import BenchError
from spectre.bench.results import Results
from spectre.bench.systems import Setup
from spectre.cli import attach_flag_values, run_guarded


def _with_small_pools(setup: Setup) -> Setup:
    """Three large servers and two drafters are up at once, so each gets only the KV that the cases need."""
    return replace(
        setup,
        target_flags=("--max-total-tokens", "1792", *setup.target_flags),
        draft_flags=("--max-total-tokens", "4096", *setup.draft_flags),
    )


def _run(args: argparse.Namespace) -> int:
    if args.checkout and not any(args.checkout.glob("spectre/_link*.so")):
        raise BenchError(f"{args.checkout} has no built `spectre`; run `python setup.py build_ext -i` there")
    if args.llama_server and not (args.llama_target and args.llama_draft):
        raise BenchError("--llama-server needs --llama-target and --llama-draft")
    # Planned first, so that a bad flag or data file is reported before any server starts.
    planned: list[tuple[Experiment, list[Case], Setup, Results]] = []
    for experiment in (each for each in EXPERIMENTS if each.name in args.only):
        setup = setup_of(args, experiment.drafts_for_itself)
        setup = setup if experiment.drafts_for_itself else _with_small_pools(setup)
        cases = experiment.cases(Inputs(args))
        planned.append((experiment, cases, setup, open_results(experiment.name, setup, args)))
    began, failures = time.monotonic(), 0
    with launched(args) as fleet:
        for experiment, cases, setup, results in planned:
            fleet.setup = setup
            print(f"\n## {experiment.name}, after {time.monotonic() - began:.0f} s\n", flush=True)
            failures += measure(cases, fleet, results, args)
            if results.cells:
                print(
                    tables.table(experiment, results), tables.against_checkout(results), sep="\n", flush=True
                )
    if not args.dry_run:
        ending = f"{failures} cells failed, which --resume runs again" if failures else "every cell is saved"
        print(f"After {(time.monotonic() - began) / 60:.0f} minutes, {ending}.")
    return 1 if failures else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser, names = parser_of(__doc__), [experiment.name for experiment in EXPERIMENTS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="(default: all)")
    parser.add_argument(
        "--other-draft",
        default="openai-community/gpt2",
        metavar="MODEL",
        help="the drafter in `other_tokenizer` (default: %(default)s)",
    )
    parser.add_argument(
        "--checkout",
        type=lambda text: Path(text).resolve(),
        metavar="PATH",
        help="in `gain`, also take turns with a pair that runs this built checkout's `spectre` (needs 21 GB)",
    )
    args = parser.parse_args(attach_flag_values(sys.argv[1:] if argv is None else argv))
    return run_guarded(parser.prog, lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
