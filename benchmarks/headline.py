"""One user on GSM8K: every mode against plain decoding on the target's device."""

import sys

from benchmarks.experiment import Cases, Experiment, Inputs, compared, find, fixed_settings, toughest
from benchmarks.runner import main
from spectre.bench.paired_runs import Cell

FIXED_MODES = ("serial", "parallel", "ordinary")


def plan(inputs: Inputs) -> list[Cell]:
    prompts, tokens = (32, 512) if inputs.profile.on_gpu else (8, 96)
    wider = "ordinary:8" if inputs.profile.on_gpu else "ordinary:6"
    systems = ["plain", "auto", "hybrid", *FIXED_MODES, wider, *inputs.peers()]
    if "llama-draft" in systems:
        systems.append("llama-draft-all")
    if not inputs.profile.target_args:
        systems += ["plain-all", "llama-all"] if inputs.args.full and "llama" in systems else ["plain-all"]
    return inputs.cells(systems, inputs.workload("gsm8k", prompts, tokens))


def findings(cases: Cases) -> list[str]:
    lines = []
    for rows in cases:
        plain, hybrid, auto = (find(rows, name) for name in ("plain", "hybrid", "auto"))
        best_mode = toughest(hybrid, (row for row in rows if row["system"] in FIXED_MODES))
        best_setting = toughest(auto, fixed_settings(rows))
        lines += compared("hybrid against plain", hybrid, plain)
        lines += compared("hybrid against the best fixed mode at its width", hybrid, best_mode)
        lines += compared("auto against plain", auto, plain)
        lines += compared("auto against hybrid", auto, hybrid)
        lines += compared("auto against the best fixed mode and width", auto, best_setting)
        lines += compared("plain against llama.cpp", plain, find(rows, "llama"))
        lines += compared("auto against llama.cpp drafting", auto, find(rows, "llama-draft"))
        lines += compared(
            "auto against llama.cpp drafting on all devices", auto, find(rows, "llama-draft-all")
        )
    return lines


EXPERIMENT = Experiment("headline", "How much faster does one user get an answer?", plan, findings=findings)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
