"""Whether a system beats plain decoding, in a sentence, and beforehand whether a sweep can tell."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from spectre.bench.compare import FEWEST_TRIALS, Ratio, Row
from spectre.bench.data.traces import TRACE
from spectre.bench.meter import Cell
from spectre.bench.metrics import DECODE_RATE, TOTAL_RATE, USER_RATE

FASTER, SLOWER, UNTOLD = "is faster than", "is slower than", "cannot be told from"
NO_BASELINE = "nothing is set against plain decoding; give --baseline-url, or plain among the --systems"


def shortfalls(runs: Sequence[Sequence[Cell]]) -> list[str]:
    """Of paired runs that are about to be measured."""
    kinds = {cell.system.kind for run in runs for cell in run}
    if "plain" not in kinds or len(kinds) == 1:
        return [f"There will be no verdict, since {NO_BASELINE}."]
    found = []
    passes = Counter((c.system, c.load) for run in runs for c in run)
    for first, cell in ((run[0], cell) for run in runs for cell in run if cell.system.kind != "plain"):
        repeats, load, prompts = passes[cell.system, cell.load], cell.load, len(cell.workload.requests)
        is_one_trial = first.system.kind != "plain" or load.rate
        each = 1 if is_one_trial else len(cell.batches())
        more = f"--repeats {math.ceil(FEWEST_TRIALS / each)}"
        if is_one_trial:
            cause = "requests arrive on a schedule" if load.rate else "the systems cannot take turns"
            text = f"passes for a verdict at {load}: {cause}, so a pass is one trial. It needs {more}."
        else:
            needed = math.ceil(FEWEST_TRIALS / repeats) * load.concurrency
            text = f"prompts for a verdict at {load}: it has {prompts}. It needs {needed}, or {more}."
        found += [f"Too few {text}"] * (each * repeats < FEWEST_TRIALS)
    return list(dict.fromkeys(found))


def judge(row: Row) -> tuple[str, Ratio] | None:
    """By whole requests. A schedule of arrivals sets that rate itself, so there by each user's."""
    if not (gain := row.gain_over(row.plain, USER_RATE if row["load"].get("rate") else TOTAL_RATE)):
        return None
    is_told = gain.trials >= FEWEST_TRIALS and not gain.low <= 1 <= gain.high
    return UNTOLD if not is_told else FASTER if gain.mean > 1 else SLOWER, gain


def verdicts(cases: list[list[Row]]) -> Iterator[str]:
    """One for each system, over all of its loads."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in (row for rows in cases for row in rows if row["system"] != "plain"):
        if judged := judge(row):
            text = "a trace's made-up text" if row["workload"] == TRACE else f"the {row['workload']} prompts"
            found[f"on {text}, {row.label}"][judged[0]].append(f"at {row.load} ({_figures(row, judged[1])})")
    for subject, outcomes in found.items():
        clauses = (f"{outcome} plain decoding {' and '.join(loads)}" for outcome, loads in outcomes.items())
        yield f"Verdict: {subject} {', and '.join(clauses)}."
    if not found:
        yield f"No verdict, since {NO_BASELINE}."


def _figures(row: Row, gain: Ratio) -> str:
    decoding = row.gain_over(row.plain, DECODE_RATE)
    parts = [f"{gain.mean:.2f}× {'for each user' if row.load.rate else 'end to end'}"]
    parts += [f"95% CI {gain.low:.2f}–{gain.high:.2f}" if gain.trials >= FEWEST_TRIALS else "too few trials"]
    parts += [f"{decoding.mean:.2f}× without prefill"] if decoding and not row.load.rate else []
    parts += [f"{failed:g} of its requests failed"] if (failed := sum(row.values("failed"))) else []
    return ", ".join(parts + ["measured apart"] * gain.apart)
