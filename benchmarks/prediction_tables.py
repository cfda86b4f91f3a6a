"""The saved plans, beside the real runs that they predicted."""

from pathlib import Path

from benchmarks.summary import gain, measured_on
from spectre.bench.compare import group_by_case
from spectre.bench.report import Grid, figure, markdown, same_output
from spectre.bench.results import Results

NAME = "prediction"
GOAL = 0.15
_HEADER = ["Pair", "Users", "Predicted: sustained", "In trials", "Measured", "Trials", "Error"]
_HEADER += ["Accepted length: predicted", "Measured", "Same output"]


def tables(path: Path) -> str:
    results = Results.load(path)
    plans, lines, errors = results.document["plans"], [], []
    rows = [
        row for case in group_by_case(results.cells) for row in case if row.plain and row.plain is not row
    ]
    for pair, plan in plans.items():
        by_users = {row["load"]["concurrency"]: row for row in rows if row["workload"] == pair}
        for predicted in plan["predictions"]:
            row = by_users.get(predicted["concurrency"])
            if row is None or (ratio := row.ratio_to(row.plain)) is None:
                continue
            gains = predicted["speedup"], predicted["speedup_in_trials"]
            errors.append([each / ratio.mean - 1 for each in gains])
            speeds = (
                *(f"{each:.2f}×" for each in gains),
                gain(row),
                str(ratio.trials),
                f"{errors[-1][1]:+.0%}",
            )
            lengths = f"{predicted['accepted_length']:.2f}", figure("accepted_length")(row) or ""
            lines.append([pair, str(predicted["concurrency"]), *speeds, *lengths, same_output(row) or ""])
    sustained, in_trials = (sum(abs(error[kind]) <= GOAL for error in errors) for kind in range(2))
    findings = [
        f"Within {GOAL:.0%} of the measured median: {in_trials} of {len(errors)} predictions for trials, "
        f"and {sustained} of those for a sustained load."
    ]
    findings += [f"{pair}: {plan['verdict']}" for pair, plan in plans.items()]
    listed = "\n".join(f"- {finding}" for finding in findings)
    return "\n\n".join([markdown(Grid("", _HEADER, lines)), measured_on(results), listed])
