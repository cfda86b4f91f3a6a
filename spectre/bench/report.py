"""Results as tables, for a terminal or for Markdown."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from spectre.bench.compare import FEWEST_TRIALS, Row, group_by_case
from spectre.bench.data.traces import MADE_UP, TRACE
from spectre.bench.metrics import DECODE_RATE, ROUND_KINDS, TOTAL_RATE, USER_RATE, divide
from spectre.bench.results import Results

Column = tuple[str, Callable[[Row], object]]
METHOD = (
    "Decode tok/s is the tokens after each request's first, over the time in which any request was past its "
    "first. A ratio is that of the speeds shown, each of which is all its tokens over all its time. "
    f"Its confidence interval (CI) needs {FEWEST_TRIALS} trials. Ranges are over repeats or prompts."
)
TRIALS = "Systems that were up together took turns at the same prompts, one batch a trial."
APART = (
    "Systems that were measured apart were not up together, so their ratio includes any drift in the "
    "machine's speed. To have them take turns, run both yourself and give --base-url and --baseline-url."
)


@dataclass(frozen=True)
class Grid:
    title: str
    header: list[str]
    lines: list[list[str]]


def _shown(value: float | None, form: str = ".2f", scale: float = 1) -> str | None:
    return None if value is None else format(value * scale, form)


def figure(metric: str, form: str = ".2f", scale: float = 1) -> Callable[[Row], str | None]:
    return lambda row: _shown(row.mean(metric), form, scale)


def milliseconds(name: str) -> Callable[[Row], str | None]:
    median, tail = figure(f"{name}_p50", ".0f", 1000), figure(f"{name}_p99", ".0f", 1000)
    return lambda row: median(row) and f"{median(row)} / {tail(row)}"


def _speeds(metric: str, name: str, ratio_name: str) -> list[Column]:
    """A baseline that ran beside several systems has another speed beside each."""

    def beside(row: Row) -> str | None:
        gain, usual = row.gain_over(row.baseline, metric), (row.baseline or row).speed(metric)
        return _shown(gain.speeds[1]) if gain and _shown(gain.speeds[1]) != _shown(usual) else None

    return [
        (name, lambda row: _shown(row.speed(metric))),
        (f"baseline's {name} in its trials", beside),
        (ratio_name, lambda row: row.gain_over(row.baseline, metric)),
    ]


def _round_shares(row: Row) -> str:
    shares = ((kind, row.mean(f"{kind}_share") or 0) for kind in ROUND_KINDS)
    return ", ".join(f"{share:.0%} {kind}" for kind, share in shares if share >= 0.005)


def same_output(row: Row, baseline: Row | None = None) -> str | None:
    return f"{same[0]}/{same[1]}" if (same := row.matching_outputs(baseline)) else None


TOTALS: list[Column] = [
    ("tok/s per device", lambda row: _shown(divide(row.speed(TOTAL_RATE), row.mean("devices")))),
    ("revenue per device per 1,000 s", figure("revenue_per_device_per_1000s", ".4g")),
    ("same output", same_output),
    ("failed", lambda row: int(sum(row.values("failed")))),
]
DETAIL: list[Column] = [
    ("TTFT ms p50 / p99", milliseconds("ttft")),
    ("ms per token p50 / p99", milliseconds("tpot")),
    ("accepted length", figure("accepted_length")),
    ("rollback ratio", figure("rollback_ratio")),
    ("rounds", _round_shares),
]
LOCAL: list[Column] = [
    ("local QPS", figure("native_qps")),
    ("local requests", figure("native_requests", ".0f")),
    ("local TTFT ms p50 / p99", milliseconds("native_ttft")),
    ("local ms per token p50 / p99", milliseconds("native_tpot")),
    ("local failed", lambda row: int(sum(row.values("native_failed")))),
]


def _title(row: Row) -> str:
    skipped = [f"{count} skipped ({cause})" for cause, count in row["skipped_rows"].items() if count]
    shortened = [f"{row['shortened_rows']} shortened"] if row["shortened_rows"] else []
    return ", ".join([f"{row.case}: {len(row['requests'])} prompts", *skipped, *shortened])


def grid(title: str, rows: Sequence[Row], columns: Sequence[Column]) -> Grid:
    """Columns that are empty in every row are left out."""
    filled = {name: [str(cell(row) or "") for row in rows] for name, cell in columns}
    kept = {name: cells for name, cells in filled.items() if any(cells)}
    return Grid(title, list(kept), [list(line) for line in zip(*kept.values(), strict=True)])


def grids(results: Results) -> Iterator[Grid]:
    for rows in group_by_case(results.cells):
        against = "vs plain" if rows[0].plain else "vs its first row"
        speeds = _speeds(DECODE_RATE, "decode tok/s", against)
        speeds += _speeds(TOTAL_RATE, "end-to-end tok/s", f"{against}, end to end")
        per_user = _speeds(USER_RATE, "tok/s a user", f"{against}, a user") if rows[0].load.rate else []
        for title, columns in ((_title(rows[0]), speeds + TOTALS), ("", per_user + DETAIL), ("", LOCAL)):
            if len((table := grid(title, rows, [("system", lambda row: row.label), *columns])).header) > 1:
                yield table


def footnotes(results: Results) -> list[str]:
    hardware, versions = results.document["hardware"], results.document["versions"]
    gpus = f"{len(hardware['gpus'])} × {hardware['gpus'][0]}, " if hardware["gpus"] else ""
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    machine = f"{gpus}{hardware['cores']} cores of {hardware['cpu']}, {hardware['memory_gb']} GB; {software}."
    rows = [row for case in group_by_case(results.cells) for row in case]
    gains = [gain for row in rows if (gain := row.gain_over(row.baseline))]
    notes = [TRIALS] * any(g.trials and not g.apart for g in gains) + [APART] * any(g.apart for g in gains)
    notes += [MADE_UP] * any(row["workload"] == TRACE for row in rows)
    return [METHOD, *notes, *results.document["notes"], f"Run from: {machine}"]


def print_grid(table: Grid, console: Console) -> None:
    if table.title:
        console.print(Text(f"\n{table.title}", "bold"))
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(table.header):
        shown.add_column(name, justify="right" if index else "left", overflow="fold")
    for line in table.lines:
        shown.add_row(*map(Text, line))
    console.print(shown, soft_wrap=False)


def print_report(results: Results, console: Console) -> None:
    for table in grids(results):
        print_grid(table, console)
    console.print(Text("\n".join(footnotes(results)), "dim"))


def markdown(table: Grid) -> str:
    lines = [table.header, ["---"] + ["--:"] * (len(table.header) - 1), *table.lines]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"**{table.title}**\n\n{text}" if table.title else text
