"""Prints the saved results as Markdown, or writes their summaries into the README and the manual."""

import argparse
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks import budgets, prediction, summaries
from benchmarks.card import tables as card_tables
from benchmarks.experiments import EXPERIMENTS, Experiment
from benchmarks.runner import RESULTS_FOLDER
from benchmarks.simulation import sweep_tables
from benchmarks.summaries import interval, measured_on, prompts, with_baselines, with_prefill
from benchmarks.variants import CHECKOUT
from spectre.bench.compare import Ratio, Row, group_by_case
from spectre.bench.endpoint import BenchError
from spectre.bench.metrics import USER_RATE
from spectre.bench.report import Column, figure, grid, markdown, same_output
from spectre.bench.results import Results
from spectre.cli import OneLineParser, run_guarded

PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/benchmarks.md")]
_MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _comparison(pairs: Sequence[tuple[Row, Row]], further: Sequence[Column] = ()) -> str:
    """Each row against its baseline."""
    baselines = {id(row): baseline for row, baseline in pairs if baseline is not row}

    def ratio(row: Row) -> Ratio | None:
        return row.ratio_to(baselines.get(id(row)), USER_RATE)

    columns: list[Column] = [
        ("Prompts", prompts),
        ("Users", lambda row: row["load"]["concurrency"]),
        ("System", lambda row: row.label),
        ("Tokens/s a user", figure(USER_RATE, ".1f")),
        ("Decoding", lambda row: interval(ratio(row))),
        ("With prefill", lambda row: interval(with_prefill(row, baselines.get(id(row))))),
        ("Trials", lambda row: (found := ratio(row)) and found.trials),
        ("Accepted length", figure("accepted_length")),
        *further,
        ("Same output", lambda row: id(row) in baselines and same_output(row, baselines[id(row)])),
    ]
    return markdown(grid("", [row for row, _ in pairs], columns))


def table(experiment: Experiment, results: Results) -> str:
    return f"{_comparison(with_baselines(results), experiment.columns)}\n\n{measured_on(results)}"


def against_checkout(results: Results) -> str:
    cases = [{row.label: row for row in rows} for rows in group_by_case(results.cells)]
    pairs = [(rows["auto"], rows[CHECKOUT.label]) for rows in cases if {"auto", CHECKOUT.label} <= set(rows)]
    return f"\nAgainst the other checkout:\n\n{_comparison(pairs)}" if pairs else ""


def _from_file(experiment: Experiment, path: Path) -> str:
    return table(experiment, Results.load(path))


TABLES: dict[str, Callable[[Path], str]] = {
    **{experiment.name: partial(_from_file, experiment) for experiment in EXPERIMENTS},
    prediction.NAME: prediction.tables,
    budgets.NAME: budgets.tables,
    card_tables.NAME: card_tables.tables,
    sweep_tables.NAME: sweep_tables.tables,
}


def _for_pages(files: Mapping[str, Path]) -> dict[str, str]:
    """By the names of their places, those whose results are there."""
    whole = files.keys() & {prediction.NAME, budgets.NAME, sweep_tables.NAME}
    tables = {name: TABLES[name](files[name]) for name in whole}
    if any(experiment.name in files for experiment in EXPERIMENTS):
        tables["cpu"] = summaries.cpu(files)
    if "shared_drafter" in files:
        tables["local_users"] = summaries.local_users(files["shared_drafter"])
    if card := files.get(card_tables.NAME):
        tables["card"] = summaries.card(card)
    if card and "gain" in files:
        tables["headline"] = summaries.headline(files["gain"], card)
    return tables


def write_tables(page: Path, tables: Mapping[str, str]) -> list[str]:
    """Returns the names of those that the page has a place for. Its other places are left as they are."""
    text = page.read_text(encoding="utf-8")

    def filled(place: re.Match[str]) -> str:
        start, name, end = place.groups()
        return f"{start}\n{tables[name]}\n\n{end}" if name in tables else place[0]

    page.write_text(_MARKED.sub(filled, text), encoding="utf-8")
    return [name for _, name, _ in _MARKED.findall(text) if name in tables]


def _run(args: argparse.Namespace) -> int:
    files = {name: path for name in args.only if (path := args.results_dir / f"{name}.json").exists()}
    if not files:
        raise BenchError(f"{args.results_dir} holds no results; run python -m benchmarks.all first")
    if args.write is not None:
        short = _for_pages(files)
        for page in args.write or PAGES:
            written = write_tables(page, short)
            print(f"Wrote to {page}: {', '.join(written) or 'nothing, as it marks no place for these'}")
        return 0
    tables = {name: TABLES[name](path) for name, path in files.items()}
    if "gain" in tables:
        tables["gain"] += "\n" + against_checkout(Results.load(files["gain"]))
    print("\n\n".join(f"## {name}\n\n{text}" for name, text in tables.items()))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = OneLineParser(prog="benchmarks.tables", description=__doc__)
    parser.add_argument("--results-dir", type=Path, default=RESULTS_FOLDER)
    # A summary joins several results, and would lose rows if some were left out.
    either = parser.add_mutually_exclusive_group().add_argument
    either("--only", nargs="+", choices=TABLES, default=list(TABLES), help="print only these")
    either("--write", nargs="*", type=Path, metavar="PAGE", help="fill the docs' marked places")
    args = parser.parse_args(argv)
    return run_guarded(parser.prog, lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
