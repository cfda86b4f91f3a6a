"""An experiment's results as one short table, for the docs."""

from collections.abc import Sequence

from spectre.bench.compare import FEWEST_TRIALS, Ratio, Row, group_by_case
from spectre.bench.report import Column, Grid, figure, markdown, same_output
from spectre.bench.results import Results


def _ratio(row: Row) -> Ratio | None:
    return row.ratio_to(row.plain or row.first_variant)


def gain(row: Row) -> str:
    ratio = _ratio(row)
    if ratio is None or not ratio.trials:
        return str(ratio or "")
    interval = f" ({ratio.low:.2f}–{ratio.high:.2f})" if ratio.trials >= FEWEST_TRIALS else ""
    return f"{ratio.mean:.2f}×{interval}"


def _prompt_tokens(row: Row) -> str:
    answered = sum(row.values("requests")) - sum(row.values("failed"))
    return f"{sum(row.values('prompt_tokens')) / answered:,.0f}"


PROMPT_TOKENS: Column = ("mean prompt tokens", _prompt_tokens)


def _rows(results: Results) -> list[Row]:
    return [row for case in group_by_case(results.cells) for row in case if row["system"] != "plain"]


def ratios_in_summary(results: Results) -> list[str]:
    """Worded as a finding would give them."""
    return [f": {ratio}" for row in _rows(results) if (ratio := _ratio(row)) and ratio.trials]


def summarize(results: Results, further: Sequence[Column]) -> str:
    rows = _rows(results)
    # A case's only row would be compared with itself.
    compares = any(len(case) > 1 for case in group_by_case(results.cells))
    ratios: list[Column] = [
        ("against plain" if all(row.plain for row in rows) else "against its first row", gain),
        ("trials", lambda row: (ratio := _ratio(row)) and ratio.trials),
    ]
    columns: list[Column] = [
        ("prompts", lambda row: row["workload"]),
        ("users", lambda row: row["load"]["concurrency"]),
        ("system", lambda row: ", ".join(filter(None, (f"`{row['system']}`", row["variant"])))),
        *(ratios if compares else []),
        ("accepted length", figure("accepted_length")),
        *further,
        *([("same output", same_output)] if compares else []),
    ]
    lines = [[str(cell(row) or "") for _, cell in columns] for row in rows]
    table = markdown(Grid("", [name[0].upper() + name[1:] for name, _ in columns], lines))
    return f"{table}\n\n{measured_on(results)}"


def measured_on(results: Results) -> str:
    return f"Measured on {results.document['hardware']['cpu']}, {results.document['started'][:10]}."
