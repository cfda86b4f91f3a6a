"""Two identical plain servers against each other. A sound method finds 1.00."""

import sys

from benchmarks.experiment import Experiment, Inputs
from benchmarks.runner import main
from spectre.bench.paired_runs import Cell


def plan(inputs: Inputs) -> list[Cell]:
    prompts, tokens = (32, 128) if inputs.profile.on_gpu else (2, 12)
    return inputs.cells(["plain", "plain-twin"], inputs.workload("gsm8k", prompts, tokens))


EXPERIMENT = Experiment("noise", "How small a difference can be measured?", plan)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
