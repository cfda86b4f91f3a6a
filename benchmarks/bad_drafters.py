"""`auto` against plain decoding with a drafter that is ten times slower, absent or always wrong."""

import sys
from dataclasses import replace

from benchmarks.experiment import Experiment, Inputs
from benchmarks.runner import main
from spectre.bench.sweep import Cell
from spectre.bench.systems import Conditions

FAULTS = (Conditions(slowdown=10), Conditions(drafter="absent"), Conditions(drafter="wrong"))


def plan(inputs: Inputs) -> list[Cell]:
    cells = []
    for prompts, tokens, concurrency in (
        [(8, 512, 1), (128, 512, 64)] if inputs.profile.on_gpu else [(1, 48, 1)]
    ):
        workload = inputs.workload("gsm8k", prompts, tokens, concurrency)
        for fault in FAULTS:
            plain, auto = inputs.cells(["plain", "auto"], workload, concurrency, conditions=fault)
            # Each fault needs other servers, and a baseline from minutes earlier would measure drift.
            cells += [replace(plain, conditions=auto.conditions), auto]
    return cells


EXPERIMENT = Experiment("bad_drafters", "What does a useless drafter cost?", plan)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
