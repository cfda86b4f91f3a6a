"""`auto` against plain decoding with a drafter that is ten times slower, absent or always wrong."""

import sys

from benchmarks.experiment import Experiment, Inputs
from benchmarks.runner import main
from spectre.bench.compare import FEWEST_TRIALS
from spectre.bench.paired_runs import Cell
from spectre.bench.systems import Conditions

FAULTS = (Conditions(slowdown=10), Conditions(drafter="absent"), Conditions(drafter="wrong"))


def plan(inputs: Inputs) -> list[Cell]:
    cells = []
    for prompts, tokens, concurrency in (
        [(8, 512, 1), (128, 512, 64)] if inputs.profile.on_gpu else [(1, 16, 1)]
    ):
        workload = inputs.workload("gsm8k", prompts, tokens, concurrency)
        cells += inputs.cells(["plain"], workload, concurrency)
        for fault in FAULTS:
            cells += inputs.cells(["auto"], workload, concurrency, conditions=fault)
    return cells


EXPERIMENT = Experiment("bad_drafters", "What does a useless drafter cost?", plan, cpu_trials=FEWEST_TRIALS)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
