"""The default mode against plain decoding, as the load grows. These are the README's figures."""

import sys

from benchmarks.experiment import Experiment, Inputs
from benchmarks.runner import main
from spectre.bench.heats import Cell

# (data set, concurrency, prompts, tokens)
_CPU_CASES = (("gsm8k", 1, 8, 96), ("sharegpt", 1, 6, 64), ("gsm8k", 4, 4, 80), ("gsm8k", 16, 16, 24))
_GPU_CASES = tuple((name, n, max(n, 8), 512) for name in ("gsm8k", "sharegpt") for n in (1, 16, 64, 128))


def plan(inputs: Inputs) -> list[Cell]:
    cells = []
    for dataset, concurrency, prompts, tokens in _GPU_CASES if inputs.profile.on_gpu else _CPU_CASES:
        workload = inputs.workload(dataset, prompts, tokens, concurrency)
        cells += inputs.cells(["plain", "auto"], workload, concurrency)
    return cells


EXPERIMENT = Experiment("gain", "How much faster is the default than plain decoding?", plan)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
