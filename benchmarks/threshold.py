"""Where parallel overtakes ordinary, beside where r* says that it should.

Pausing the drafter sets its speed, and the data set sets how well it guesses. Both modes decode
greedily, so they are compared on the same tokens.
"""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.experiment import Cases, Experiment, Inputs, find
from benchmarks.runner import main
from spectre.bench.compare import Row
from spectre.bench.plots import GREY, panels
from spectre.bench.report import DETAIL, SPEED, figure
from spectre.bench.sweep import Cell
from spectre.bench.systems import DEFAULT_WIDTH, Conditions


@dataclass(frozen=True)
class Point:
    slowdown: float
    rollback_ratio: float
    threshold: float
    parallel_gain: float


def plan(inputs: Inputs) -> list[Cell]:
    prompts, tokens, concurrency = (64, 512, 32) if inputs.profile.on_gpu else (2, 40, 1)
    slowdowns = (1, 1.5, 2, 3, 4) if inputs.profile.on_gpu or inputs.args.full else (1, 2, 3)
    cells = []
    for dataset in ("gsm8k", "sharegpt"):
        workload = inputs.workload(dataset, prompts, tokens, concurrency)
        for slowdown in slowdowns:
            conditions = Conditions(slowdown=slowdown)
            cells += inputs.cells(["ordinary", "parallel"], workload, concurrency, conditions=conditions)
    return cells


def predicted_threshold(row: Row) -> float | None:
    """The paper's r*, from the run's own accepted length and step times."""
    length, draft, verify = map(
        row.mean, ("valid_draft_length", "live_draft_step_seconds", "live_verify_seconds")
    )
    if not (length and draft and verify) or length <= 1:
        return None
    repair = (DEFAULT_WIDTH - 1) * draft
    return length * repair / ((verify + repair) * (length - 1))


def points_of(rows: list[Row]) -> list[Point]:
    # r does not depend on speed, but is counted on punctual look-aheads, of which a slow drafter has few.
    unslowed = find(rows, "ordinary", slowdown=1)
    rollback_ratio = unslowed.mean("rollback_ratio") if unslowed else None
    points = []
    for ordinary in (row for row in rows if row["system"] == "ordinary"):
        slowdown = ordinary["conditions"]["slowdown"]
        parallel = find(rows, "parallel", slowdown=slowdown)
        gain = parallel.ratio_to(ordinary) if parallel else None
        threshold = predicted_threshold(ordinary)
        if gain and rollback_ratio is not None and threshold is not None:
            points.append(Point(slowdown, rollback_ratio, threshold, gain.mean))
    return sorted(points, key=lambda point: point.slowdown)


def crossover(points: list[Point]) -> tuple[float, float] | None:
    """r and r* where the two modes are equally fast, by interpolation. The paper predicts r = r*."""
    for a, b in itertools.pairwise(points):
        if (a.parallel_gain < 1) != (b.parallel_gain < 1):
            part = (1 - a.parallel_gain) / (b.parallel_gain - a.parallel_gain)
            rollback_ratio = a.rollback_ratio + part * (b.rollback_ratio - a.rollback_ratio)
            return rollback_ratio, a.threshold + part * (b.threshold - a.threshold)
    return None


def findings(cases: Cases) -> list[str]:
    lines = []
    for rows in cases:
        if not (points := points_of(rows)):
            continue
        right = sum((p.rollback_ratio <= p.threshold) == (p.parallel_gain >= 1) for p in points)
        if crossing := crossover(points):
            outcome = f"the modes tie at r = {crossing[0]:.2f}, where r* = {crossing[1]:.2f}"
        else:
            outcome = f"{'parallel' if points[0].parallel_gain >= 1 else 'ordinary'} won at every speed"
        lines.append(
            f"{rows[0].case}: {outcome}; r* chose the faster mode at {right} of {len(points)} speeds"
        )
    return lines


def plot(cases: Cases, path: Path) -> None:
    picture, (panel,) = panels(1, height=4.2)
    for rows in cases:
        points = points_of(rows)
        margins = [point.threshold - point.rollback_ratio for point in points]
        panel.plot(margins, [point.parallel_gain for point in points], "o-", label=rows[0].case)
        for margin, point in zip(margins, points, strict=True):
            position = (margin, point.parallel_gain)
            panel.annotate(f"{point.slowdown:g}×", position, (5, 5), textcoords="offset points")
    panel.margins(0.08)
    panel.axhline(1, color=GREY, linewidth=1)
    panel.axvline(0, color=GREY, linewidth=1, linestyle="--", label="predicted crossover")
    panel.set(
        title="Points are labelled with the drafter's slowdown", ylabel="parallel ÷ ordinary, decode tokens/s"
    )
    panel.set_xlabel("r* − r (above 0 the paper's rule chooses parallel)")
    panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2)
    picture.savefig(path)


_COSTS = [
    ("L", figure("valid_draft_length")),
    ("T_D ms", figure("live_draft_step_seconds", ".1f", 1000)),
    ("T_T ms", figure("live_verify_seconds", ".1f", 1000)),
    ("r*", lambda row: (threshold := predicted_threshold(row)) and f"{threshold:.2f}"),
    ("late look-aheads", figure("total_late_lookaheads", ".0f")),
]
EXPERIMENT = Experiment(
    "threshold", "Does r* predict which mode is faster?", plan, plot, findings, (SPEED, [*DETAIL, *_COSTS])
)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
