"""The short tables of the README and the manual. `tables.py` prints the full ones."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.card.tables import rate_of, read_cells, reported
from benchmarks.experiments import EXPERIMENTS
from benchmarks.simulation.loads import DOCUMENTS, Load
from benchmarks.variants import CHECKOUT
from spectre.bench.compare import FEWEST_TRIALS, Ratio, Row, group_by_case
from spectre.bench.metrics import USER_RATE
from spectre.bench.report import Grid, figure, markdown, milliseconds
from spectre.bench.results import Results

_Cells = dict[str, dict[str, Any]]  # of one emulated load, by system


def interval(ratio: Ratio | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio.mean:.2f}×" + f" ({ratio.low:.2f}–{ratio.high:.2f})" * (ratio.trials >= FEWEST_TRIALS)


def prompts(row: Row) -> str:
    temperature = row["load"]["temperature"]
    return f"{row['workload']}, temperature {temperature:g}" if temperature else row["workload"]


def with_prefill(row: Row, baseline: Row | None) -> Ratio | None:
    return row.ratio_to(baseline, "tokens_per_second") if row["prefix_cache"] != "prime" else None


def measured_on(*all_results: Results) -> str:
    places = (f"{each.document['hardware']['cpu']}, {each.document['started'][:10]}" for each in all_results)
    return f"Measured on {' and '.join(sorted(set(places)))}."


def with_baselines(results: Results) -> list[tuple[Row, Row]]:
    """A case's first row is its baseline. Another checkout is no part of the product, and is left out."""
    cases = group_by_case(results.cells)
    return [(row, rows[0]) for rows in cases for row in rows if row["variant"] != CHECKOUT.variant]


def _users(count: int) -> str:
    return f"{count} user{'s' * (count > 1)}"


def _table(header: Iterable[str], lines: list[list[str]], note: str) -> str:
    return f"{markdown(Grid('', list(header), lines))}\n\n{note}"


def cpu(files: Mapping[str, Path]) -> str:
    names = sorted((each.name for each in EXPERIMENTS if each.name in files), key=lambda name: name != "gain")
    all_results = {name: Results.load(files[name]) for name in names}
    lines, trials, same = [], [], []
    for name, results in all_results.items():
        for row, baseline in with_baselines(results):
            if row is baseline or not (ratio := row.ratio_to(baseline, USER_RATE)):
                continue
            whole = with_prefill(row, baseline)
            load = f"{prompts(row)}, {_users(row['load']['concurrency'])}"
            gains = interval(ratio), f"{whole.mean:.2f}×" if whole else ""
            lines.append([f"`{name}`: {load}", row.label, *gains, figure("accepted_length")(row) or ""])
            trials.append(ratio.trials)
            same.append(row.matching_outputs(baseline) or (0, 0))
    equal, compared = map(sum, zip(*same, strict=True))
    note = (
        f"{measured_on(*all_results.values())} Each row has {min(trials)} to {max(trials)} trials. "
        f"Of {compared} greedy replies, {equal} equalled the baseline's."
    )
    return _table(("Experiment", "System", "Decoding", "With prefill", "Accepted length"), lines, note)


def local_users(path: Path) -> str:
    results, times = Results.load(path), (milliseconds("native_ttft"), milliseconds("native_tpot"))
    lines = [
        [row.label, f"{requests:.0f}", *(time(row) or "" for time in times)]
        for row, _ in with_baselines(results)
        if (requests := sum(row.values("native_requests")))
    ]
    header = "The target runs", "Requests", "First token, ms (p50 / p99)", "Each later token"
    return _table(header, lines, measured_on(results))


def _over_plain(cells: _Cells, system: str) -> str:
    return f"{rate_of(cells[system]) / rate_of(cells['plain']):.2f}×" if system in cells else ""


def _slowdown(load: Load, cell: dict[str, Any]) -> str:
    shared, alone = (cell[part]["token_ms_p99"] for part in ("local", "local_alone"))
    rise = f"{shared / alone:.2f}×"
    return f"At {load.draft_qps:g} QPS, the drafter's own users took {rise} as long per token, at p99."


def card(path: Path) -> str:
    document, by_load = read_cells(path)
    drafted = {load: cells for load, cells in by_load.items() if "auto" in cells}
    lines = [
        [
            str(load),
            _over_plain(cells, "auto"),
            reported(cells["auto"], cells["plain"])[0],
            _over_plain(cells, "standalone"),
        ]
        for load, cells in drafted.items()
    ]
    notes = [f"Emulated on {document['hardware']['cpu']}."]
    notes += [_slowdown(load, cells["auto"]) for load, cells in drafted.items() if load.draft_qps]
    header = "Load", "SPECTRE (emulated)", "Its status said", "STANDALONE (simulated)"
    return _table(header, lines, " ".join(notes))


def headline(gain: Path, emulated: Path) -> str:
    results, by_load = Results.load(gain), read_cells(emulated)[1]
    one_user = {
        bool(row["load"]["temperature"]): row.ratio_to(baseline, USER_RATE)
        for row, baseline in with_baselines(results)
        if row is not baseline and row["load"]["concurrency"] == 1
    }

    def beside_rival(load: Load) -> str:
        cells = by_load.get(load, {})
        return f"{_over_plain(cells, 'auto')} [{_over_plain(cells, 'standalone')}]" if "auto" in cells else ""

    lines = [["CPU, 1 user (measured)", interval(one_user.get(False)), interval(one_user.get(True))]]
    for users in (1, 16, 64):
        loads = Load(users), Load(users, temperature=1.0, dataset="sharegpt")
        lines.append([f"H200, {_users(users)} (emulated)", *map(beside_rival, loads)])
    long = Load(64, 8192, dataset=DOCUMENTS)
    lines.append(
        [f"H200, {_users(long.users)}, {long.context:,}-token contexts (emulated)", beside_rival(long), ""]
    )
    return markdown(Grid("", ["Two devices against one", "Greedy", "Sampled at temperature 1"], lines))
