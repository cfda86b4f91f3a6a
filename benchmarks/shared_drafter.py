"""What the target and the drafter's own users cost each other as native load rises.

On a CPU, load is a share of the requests a second that the drafter serves one after another with
no drafting to do. The GPU profiles use the paper's request rates.
"""

import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.experiment import Cases, Experiment, Inputs, compared, find
from benchmarks.runner import main
from spectre.bench.compare import DECODE_RATE, Row
from spectre.bench.plots import panels
from spectre.bench.sweep import Cell
from spectre.bench.systems import Conditions

VALVE_STEPS = (2, 40)


def plan(inputs: Inputs) -> list[Cell]:
    on_gpu = inputs.profile.on_gpu
    prompts, tokens, concurrency = (128, 512, 64) if on_gpu else (3, 96, 1)
    workload = inputs.workload("gsm8k", prompts, tokens, concurrency)
    cells = inputs.cells(["hybrid", "auto"], workload, concurrency)
    for index, load in enumerate((2, 4, 8) if on_gpu else (0.25, 0.5)):
        qps, share = (load, 0.0) if on_gpu else (0.0, load)
        settings = [("hybrid", True, 0), ("hybrid", False, 0)]
        if on_gpu or inputs.args.full or index == 0:
            settings += [("auto", True, 0), *(("hybrid", True, steps) for steps in VALVE_STEPS)]
        for system, priority, steps in settings:
            conditions = Conditions(
                native_qps=qps, native_share=share, draft_priority=priority, priority_steps=steps
            )
            cells += inputs.cells([system], workload, concurrency, conditions=conditions)
    return cells


def _load_of(row: Row) -> float:
    return row["conditions"]["native_qps"] or 100 * row["conditions"]["native_share"]


def findings(cases: Cases) -> list[str]:
    lines = []
    for rows in cases:
        for row in filter(_load_of, rows):
            unloaded = find(rows, row["system"], native_qps=0, native_share=0)
            lines += compared(f"{row.label}, against no native load", row, unloaded)
            if row["system"] == "auto":
                hybrid = find(rows, "hybrid", **row["conditions"])
                if ratio := row.ratio_to(hybrid, "native_tpot_p99"):
                    lines.append(f"{row.label}: native p99 time per token is {ratio} that under hybrid")
    return lines


def plot(cases: Cases, path: Path) -> None:
    picture, axes = panels(2 * len(cases), height=4.2)
    for rows, speed, latency in zip(cases, axes[::2], axes[1::2], strict=True):
        series: dict[str, list[Row]] = defaultdict(list)
        for row in sorted(rows, key=_load_of):
            conditions = row["conditions"]
            valve = f", K={conditions['priority_steps']}" if conditions["priority_steps"] else ""
            series[row["system"] + valve + ("" if conditions["draft_priority"] else ", no priority")].append(
                row
            )
        for label, members in series.items():
            loads = [_load_of(row) for row in members]
            speed.plot(loads, [row.mean(DECODE_RATE) or 0 for row in members], "o-", label=label)
            latency.plot(
                loads, [1000 * (row.mean("native_tpot_p99") or float("nan")) for row in members], "o-"
            )
        by_rate = any(row["conditions"]["native_qps"] for row in rows)
        unit = "native requests/s" if by_rate else "native load, % of the drafter's capacity"
        speed.set(title="The target", xlabel=unit, ylabel="decode tokens/s")
        latency.set(title="The drafter's own users", xlabel=unit, ylabel="p99 ms per token")
        for panel in (speed, latency):
            panel.set_ylim(0, 1.1 * panel.get_ylim()[1])
        latency.set_xlim(speed.get_xlim())
        speed.legend()
    picture.savefig(path)


EXPERIMENT = Experiment("shared_drafter", "Can the drafter keep serving its own users?", plan, plot, findings)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
