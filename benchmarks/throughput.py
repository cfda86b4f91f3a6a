"""Throughput and accepted length across concurrency, kinds of prompt and temperature."""

import itertools
import sys

from benchmarks.experiment import Cases, Experiment, Inputs, compared, find, fixed_settings, toughest
from benchmarks.runner import main
from spectre.bench.data import Workload
from spectre.bench.paired_runs import Cell
from spectre.bench.systems import AUTO_WIDTH
from spectre.settings import MODES

DATASETS = ("gsm8k", "sharegpt", "long")
SAMPLING_TEMPERATURE = 0.6
CPU_DOCUMENT_CHARS = 4000
# Concurrency: (prompts, tokens).
CPU_SIZES = {1: (2, 48), 4: (4, 80), 16: (16, 24)}
GPU_SIZES = {1: (8, 512), 16: (32, 512), 64: (128, 512), 128: (256, 512)}
CPU_CHAT_SIZE = (5, 64)
# Less the headline's case, and with few sampled ones; --full runs every combination.
CPU_CASES = [
    *(case for case in itertools.product(DATASETS, CPU_SIZES, [0.0]) if case != ("gsm8k", 1, 0.0)),
    *((dataset, 1, SAMPLING_TEMPERATURE) for dataset in ("gsm8k", "sharegpt")),
    ("gsm8k", 4, SAMPLING_TEMPERATURE),
]
# Concurrency: a second fixed width for `auto` to beat, since the best one falls as the batch grows.
CPU_RIVAL_WIDTHS = {1: 6, 4: 3, 16: 2}


def _workload(inputs: Inputs, dataset: str, concurrency: int, temperature: float) -> Workload:
    prompts, tokens = (GPU_SIZES if inputs.profile.on_gpu else CPU_SIZES)[concurrency]
    if (dataset, concurrency, temperature) == ("sharegpt", 1, 0.0) and not inputs.profile.on_gpu:
        prompts, tokens = CPU_CHAT_SIZE
    if dataset != "long" or inputs.profile.on_gpu:
        return inputs.workload("longbench" if dataset == "long" else dataset, prompts, tokens, concurrency)
    # Several questions about one document, since each further document costs a prefill and its KV.
    documents = inputs.documents(1, CPU_DOCUMENT_CHARS) * max(concurrency, inputs.prompt_count(1))
    numbers = itertools.count()

    def question(passages: list[str]) -> str:
        turn, passage = divmod(next(numbers), len(passages))
        return f"Summarize passage {passage + 1} in {turn + 4} sentences."

    return inputs.about_documents("long document", documents, question, tokens)


def plan(inputs: Inputs) -> list[Cell]:
    everything = inputs.profile.on_gpu or inputs.args.full
    concurrencies = GPU_SIZES if inputs.profile.on_gpu else CPU_SIZES
    grid = itertools.product(DATASETS, concurrencies, (0.0, SAMPLING_TEMPERATURE))
    cells = []
    for dataset, concurrency, temperature in grid if everything else CPU_CASES:
        rival = AUTO_WIDTH if inputs.profile.on_gpu else CPU_RIVAL_WIDTHS[concurrency]
        systems = ["plain", "auto", f"ordinary:{rival}", *(mode for mode in MODES[::-1] if mode != "auto")]
        if everything or (dataset, concurrency, temperature) == ("gsm8k", 4, 0.0):
            # A tensor-parallel target cannot use just one more GPU.
            systems += inputs.peers() + ([] if inputs.profile.target_args else ["plain-all"])
        workload = _workload(inputs, dataset, concurrency, temperature)
        cells += inputs.cells(systems, workload, concurrency, temperature)
    return cells


def findings(cases: Cases) -> list[str]:
    lines = []
    for rows in cases:
        auto = find(rows, "auto")
        if best := toughest(auto, fixed_settings(rows)):
            lines += compared(f"{best.case}: auto against the best fixed setting ({best.label})", auto, best)
    return lines


EXPERIMENT = Experiment(
    "throughput", "Where does each mode win, and where does it lose?", plan, findings=findings
)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
