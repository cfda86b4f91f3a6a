"""What the target and the drafter's own users cost each other, sharing forwards or taking turns.

On a CPU, load is a share of the requests a second that the drafter serves one after another with
no drafting to do. The GPU profiles use the paper's request rates. They, and --full, add heavier
loads and the paper's own set-up: `hybrid`, taking turns, with and without priority.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from benchmarks.experiment import Cases, Experiment, Inputs, compared
from benchmarks.runner import main
from spectre.bench.compare import DECODE_RATE, Row
from spectre.bench.paired_runs import Cell
from spectre.bench.plots import panels
from spectre.bench.report import NATIVE
from spectre.bench.systems import Conditions

VALVE_STEPS = (2, 40)


def plan(inputs: Inputs) -> list[Cell]:
    on_gpu = inputs.profile.on_gpu
    is_full = on_gpu or inputs.args.full
    # Each prompt is a paired trial, and eight give an interval.
    prompts, tokens, concurrency = (128, 512, 64) if on_gpu else (8, 64, 1)
    workload = inputs.workload("gsm8k", prompts, tokens, concurrency)
    loads = [Conditions(native_qps=qps) for qps in (2, 4, 8)]
    if not on_gpu:
        loads = [Conditions(native_share=share) for share in ((0.25, 0.5) if is_full else (0.25,))]
    cells = inputs.cells(["hybrid", "auto"] if is_full else ["auto"], workload, concurrency)
    for merged in loads:
        in_turns = replace(merged, take_turns=True)
        settings = [("auto", merged), ("auto", in_turns)]
        if is_full:
            settings += [("hybrid", c) for c in (merged, in_turns, replace(in_turns, draft_priority=False))]
            settings += [("hybrid", replace(in_turns, priority_steps=steps)) for steps in VALVE_STEPS]
        for system, conditions in settings:
            cells += inputs.cells([system], workload, concurrency, conditions=conditions)
    return cells


def _load_of(row: Row) -> float:
    return row["conditions"]["native_qps"] or 100 * row["conditions"]["native_share"]


def _twin(rows: list[Row], row: Row, **changes: object) -> Row | None:
    """The same system under the row's conditions with these changes."""
    wanted = Conditions(**row["conditions"] | changes)
    twins = (other for other in rows if Conditions(**other["conditions"]) == wanted)
    return next((twin for twin in twins if twin["system"] == row["system"]), None)


def findings(cases: Cases) -> list[str]:
    lines = []
    for rows in cases:
        for row in filter(_load_of, rows):
            unloaded = next((r for r in rows if r["system"] == row["system"] and not _load_of(r)), None)
            lines += compared(f"{row.label}, against no native load", row, unloaded)
            shared, alone = row.mean("native_tpot_p99"), row.mean("native_alone_tpot_p99")
            if shared and alone:
                lines.append(f"{row.label}: native p99 time per token is {shared / alone:.2f}× no target's")
            if (in_turns := _twin(rows, row, take_turns=True)) and in_turns is not row:
                lines += compared(f"{row.label}, against taking turns", row, in_turns)
                if ratio := row.ratio_to(in_turns, "native_tpot_p99"):
                    lines.append(f"{row.label}: native p99 time per token is {ratio} that of taking turns")
    return lines


def plot(cases: Cases, path: Path) -> None:
    picture, axes = panels(2 * len(cases), height=4.2)
    for rows, speed, latency in zip(cases, axes[::2], axes[1::2], strict=True):
        series: dict[str, list[Row]] = defaultdict(list)
        for row in sorted(rows, key=_load_of):
            setting = replace(Conditions(**row["conditions"]), native_qps=0, native_share=0)
            series[", ".join(filter(None, (row["system"], str(setting))))].append(row)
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


EXPERIMENT = Experiment(
    "shared_drafter",
    "Can the drafter keep serving its own users?",
    plan,
    plot,
    findings,
    summary=NATIVE[1:-1],
)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
