"""The accepted length with the penalties that Qwen's checkpoints set or advise, against that with none."""

import sys
from dataclasses import replace

from benchmarks.experiment import Cases, Experiment, Inputs
from benchmarks.runner import main
from spectre.bench.paired_runs import Cell

SETTINGS: tuple[dict[str, float], ...] = ({}, {"repetition_penalty": 1.05}, {"presence_penalty": 1.5})


def plan(inputs: Inputs) -> list[Cell]:
    """A fixed mode, so that the figure does not depend on timings."""
    cells = []
    prompts, tokens, concurrency = (64, 512, 16) if inputs.profile.on_gpu else (8, 96, 4)
    for dataset in ("gsm8k", "sharegpt"):
        plain = inputs.workload(dataset, prompts, tokens, concurrency)
        for setting in SETTINGS:
            requests = [replace(r, body=r.payload() | {"temperature": 0} | setting) for r in plain.requests]
            name = ", ".join([dataset, *(f"{kind} {value}" for kind, value in setting.items())])
            cells += inputs.cells(["serial"], replace(plain, name=name, requests=requests), concurrency)
    return cells


def findings(cases: Cases) -> list[str]:
    lengths = {row["workload"]: row.mean("accepted_length") for rows in cases for row in rows}
    return [
        f"{name}: {length / without:.3f}× the accepted length without"
        for name, length in lengths.items()
        if "," in name and length and (without := lengths.get(name.partition(",")[0]))
    ]


EXPERIMENT = Experiment("penalties", "Do penalties cost drafts?", plan, findings=findings)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
