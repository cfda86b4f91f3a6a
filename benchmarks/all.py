"""Runs the main set of experiments on shared servers. --only chooses others, and --resume continues."""

import argparse
import sys
import time
from collections.abc import Sequence

from benchmarks import (
    bad_drafters,
    compression,
    copying,
    gain,
    headline,
    long_prompts,
    penalties,
    reuse,
    shared_drafter,
    threshold,
    throughput,
)
from benchmarks.checkpoint import Checkpoint
from benchmarks.runner import Run, parse
from spectre.cli import run_guarded

MAIN_SET = ("reuse", "long_prompts", "gain", "copying", "shared_drafter", "bad_drafters")
EXPERIMENTS = [
    *(module.EXPERIMENT for module in (reuse, long_prompts, gain, copying, shared_drafter, bad_drafters)),
    *(module.EXPERIMENT for module in (headline, throughput, threshold, compression, penalties)),
]


def _run(args: argparse.Namespace) -> int:
    began, checkpoint = time.monotonic(), Checkpoint.open(args.results_dir, args.resume)
    run = Run(EXPERIMENTS, args, checkpoint.covers)
    if args.dry_run:
        return 0
    checkpoint.save(is_finished=False)
    failures = run.measure()
    checkpoint.save(is_finished=not failures)
    ending = f"{failures} cells failed, which --resume runs again" if failures else "every cell is saved"
    print(f"After {(time.monotonic() - began) / 60:.0f} minutes, {ending}.")
    return 1 if failures else 0


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(EXPERIMENTS, sys.argv[1:] if argv is None else argv, MAIN_SET)
    return run_guarded("benchmarks", lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
