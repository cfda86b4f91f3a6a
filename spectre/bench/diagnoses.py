"""What a target said of itself as a run ended, for the runs that gained nothing."""

from collections.abc import Iterator
from typing import Any

from spectre.bench.compare import Ratio, Record, Row, group_by_case
from spectre.target import causes

_OPTED_OUT = causes.UNDRAFTED + "opted_out"


def causes_in(states: list[dict[str, Any]]) -> list[str]:
    """Each rank's diagnosis, and then what else held its traffic back, the most first."""
    targets = [state for state in states if "diagnosis" in state]
    found = [state["diagnosis"] for state in targets]
    for state in targets:
        held_back = state["last_minute"]["held_back"]
        found += sorted(held_back, key=held_back.get, reverse=True)
    return list(dict.fromkeys(found))


def losing_runs(cells: list[Record], is_own_baseline: bool) -> Iterator[tuple[Row, Ratio | None, str]]:
    """Those slower than plain decoding or, with no baseline, those that the server says it is not helping."""
    for row in (row for case in group_by_case(cells) for row in case if row["system"] != "plain"):
        # The baseline's own requests opted out, which explains nothing.
        found = [c for c in row.runs[-1].get("diagnoses", ()) if not (is_own_baseline and c == _OPTED_OUT)]
        ratio = row.ratio_to(row.plain)
        if found and (ratio.mean < 1 if ratio else found[0] != causes.HELPING):
            yield row, ratio, found[0]
