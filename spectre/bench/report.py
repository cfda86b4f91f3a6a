"""Results as tables, for a terminal or for Markdown."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from spectre.bench.compare import FEWEST_TRIALS, Row, group_by_case
from spectre.bench.metrics import DECODE_RATE, ROUND_KINDS
from spectre.bench.results import Results

Column = tuple[str, Callable[[Row], object]]
METHOD = (
    "Decode tok/s is the tokens after each request's first, over the time in which any request was past its "
    "first. Ranges are over repeats, or over prompts where there is one repeat."
)
TRIALS = (
    "Systems that were up together took turns at the same prompts, a batch at a time, in alternating order. "
    "Their ratio is the median over those trials, with a distribution-free confidence interval (CI). "
    f"That needs {FEWEST_TRIALS} trials or more, from more prompts or repeats."
)
APART = (
    "Systems that were measured apart were not up together, so their ratio includes any drift in the "
    "machine's speed. To have them take turns, run both yourself and give --base-url and --baseline-url."
)


@dataclass(frozen=True)
class Grid:
    title: str
    header: list[str]
    lines: list[list[str]]


def figure(metric: str, form: str = ".2f", scale: float = 1) -> Callable[[Row], str | None]:
    return lambda row: None if (value := row.mean(metric)) is None else format(value * scale, form)


def milliseconds(name: str) -> Callable[[Row], str | None]:
    median, tail = figure(f"{name}_p50", ".0f", 1000), figure(f"{name}_p99", ".0f", 1000)
    return lambda row: median(row) and f"{median(row)} / {tail(row)}"


def _decode_rate(row: Row) -> str | None:
    rates, mean = row.values(DECODE_RATE), figure(DECODE_RATE)(row)
    return f"{mean} ({min(rates):.2f}–{max(rates):.2f})" if len(rates) > 1 else mean


def _round_shares(row: Row) -> str:
    shares = ((kind, row.mean(f"{kind}_share") or 0) for kind in ROUND_KINDS)
    return ", ".join(f"{share:.0%} {kind}" for kind, share in shares if share >= 0.005)


def same_output(row: Row, baseline: Row | None = None) -> str | None:
    matching = row.matching_outputs(baseline)
    return f"{matching[0]}/{matching[1]}" if matching else None


def _failures(metric: str) -> Callable[[Row], int | None]:
    return lambda row: int(sum(row.values(metric))) or None


def _against_first_variant(row: Row) -> object:
    return None if row.plain or row.first_variant is row else row.ratio_to(row.first_variant)


SPEED: list[Column] = [
    ("decode tok/s", _decode_rate),
    ("vs plain", lambda row: row.ratio_to(row.plain)),
    ("vs its first row", _against_first_variant),
    ("end-to-end tok/s", figure("tokens_per_second")),
    ("vs plain, end to end", lambda row: row.ratio_to(row.plain, "tokens_per_second")),
    ("tok/s per device", figure("tokens_per_second_per_device")),
    ("revenue per device per 1,000 s", figure("revenue_per_device_per_1000s", ".4g")),
    ("same output", same_output),
    ("failed", _failures("failed")),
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
    ("local failed", _failures("native_failed")),
]


def _title(row: Row) -> str:
    title = f"{row.case}: {len(row['requests'])} prompts"
    skipped = [f"{count} skipped ({cause})" for cause, count in row["skipped_rows"].items() if count]
    shortened = [f"{row['shortened_rows']} shortened"] if row["shortened_rows"] else []
    return ", ".join([title, *skipped, *shortened])


def grid(title: str, rows: Sequence[Row], columns: Sequence[Column]) -> Grid:
    """Columns that are empty in every row are left out."""
    filled = {name: [str(cell(row) or "") for row in rows] for name, cell in columns}
    kept = {name: cells for name, cells in filled.items() if any(cells)}
    return Grid(title, list(kept), [list(line) for line in zip(*kept.values(), strict=True)])


def grids(results: Results) -> Iterator[Grid]:
    for rows in group_by_case(results.cells):
        for columns in (SPEED, DETAIL, LOCAL):
            title = _title(rows[0]) if columns is SPEED else ""
            table = grid(title, rows, [("system", lambda row: row.label), *columns])
            if len(table.header) > 1:
                yield table


def _pairing_notes(results: Results) -> list[str]:
    rows = [row for case in group_by_case(results.cells) for row in case]
    ratios = [ratio for row in rows if (ratio := row.ratio_to(row.baseline))]
    return [TRIALS] * any(r.trials for r in ratios) + [APART] * any(r.apart for r in ratios)


def footnotes(results: Results) -> list[str]:
    hardware, versions = results.document["hardware"], results.document["versions"]
    gpus = f"{len(hardware['gpus'])} × {hardware['gpus'][0]}, " if hardware["gpus"] else ""
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    machine = f"{gpus}{hardware['cores']} cores of {hardware['cpu']}, {hardware['memory_gb']} GB; {software}."
    return [METHOD, *_pairing_notes(results), *results.document["notes"], f"Run from: {machine}"]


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
