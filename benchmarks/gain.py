"""The default mode against plain decoding, as the load grows. These are the README's figures."""

import sys

from benchmarks.experiment import Cases, Experiment, Inputs, compared, find
from benchmarks.runner import main
from spectre.bench.compare import FEWEST_TRIALS
from spectre.bench.paired_runs import Cell

# (data set, concurrency, prompts, tokens)
_CPU_CASES = (
    ("gsm8k", 1, 6, 96),
    ("sharegpt", 1, 6, 48),
    ("gsm8k", 4, 4, 48),
    ("sharegpt", 4, 4, 48),
    ("gsm8k", 16, 16, 12),
)
_GPU_CASES = tuple((name, n, max(n, 8), 512) for name in ("gsm8k", "sharegpt") for n in (1, 16, 64, 128))
_PEER = "llama-draft-all"


def plan(inputs: Inputs) -> list[Cell]:
    cells = []
    for dataset, concurrency, prompts, tokens in _GPU_CASES if inputs.profile.on_gpu else _CPU_CASES:
        workload = inputs.workload(dataset, prompts, tokens, concurrency)
        has_peer = (dataset, concurrency) == ("gsm8k", 1) and "llama-draft" in inputs.peers()
        cells += inputs.cells(["plain", "auto", *[_PEER] * has_peer], workload, concurrency)
    return cells


def findings(cases: Cases) -> list[str]:
    name = "auto against llama.cpp drafting on all devices"
    return [line for rows in cases for line in compared(name, find(rows, "auto"), find(rows, _PEER))]


EXPERIMENT = Experiment(
    "gain",
    "How much faster is the default than plain decoding?",
    plan,
    findings=findings,
    cpu_trials=FEWEST_TRIALS,
)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
