"""Prints the saved results as Markdown, or writes their short tables into the docs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import manual, noise, prediction_tables
from benchmarks.all import EXPERIMENTS as ON_SHARED_SERVERS
from benchmarks.card import tables as card_tables
from benchmarks.experiment import Experiment
from benchmarks.profiles import PROFILES
from benchmarks.runner import RESULTS_FOLDER, results_path
from benchmarks.simulation import sweep_tables
from benchmarks.summary import ratios_in_summary, summarize
from spectre.bench.compare import group_by_case
from spectre.bench.endpoint import BenchError
from spectre.bench.report import footnotes, grids, markdown
from spectre.bench.results import Results
from spectre.cli import OneLineParser, run_guarded

EXPERIMENTS = [*ON_SHARED_SERVERS, noise.EXPERIMENT]
SIMULATED = {sweep_tables.NAME: sweep_tables.tables}
OWN_TABLES = {
    prediction_tables.NAME: prediction_tables.tables,
    card_tables.NAME: card_tables.tables,
    **SIMULATED,
}


def _findings(experiment: Experiment, results: Results, stated: Sequence[str] = ()) -> str:
    """Without those that end in one of the `stated` figures."""
    lines = experiment.findings(group_by_case(results.cells))
    return "\n".join(f"- {line}" for line in lines if not line.endswith(tuple(stated)))


def section(experiment: Experiment, results: Results, split: bool) -> str:
    columns = experiment.sections if split else [[column for part in experiment.sections for column in part]]
    setup = results.document["setup"]
    models = f"{setup['target']} on {setup['target_devices']}, {setup['draft']} on {setup['draft_devices']}."
    tables = map(markdown, grids(results, columns))
    blocks = [f"## {experiment.name}", experiment.question, *tables, _findings(experiment, results)]
    return "\n\n".join(filter(None, [*blocks, " ".join([models, *footnotes(results)])]))


def _short(experiment: Experiment, results: Results) -> str:
    findings = _findings(experiment, results, ratios_in_summary(results))
    return "\n\n".join(filter(None, [summarize(results, experiment.summary), findings]))


def _run(args: argparse.Namespace) -> int:
    paths = [(e, results_path(args.results_dir, e.name, args.profile)) for e in EXPERIMENTS]
    saved = [(e, Results.load(path)) for e, path in paths if e.name in args.only and path.exists()]
    files = {name: args.results_dir / f"{name}.json" for name in OWN_TABLES if name in args.only}
    own = {name: OWN_TABLES[name](path) for name, path in files.items() if path.exists()}
    if not saved and not own:
        raise BenchError(f"{args.results_dir} holds no results; run python -m benchmarks.all first")
    if args.write:
        tables = {experiment.name: _short(experiment, results) for experiment, results in saved}
        written = manual.write_tables(args.write, tables | own)
        print(f"Wrote to {args.write}: {', '.join(written) or 'nothing, as it marks no place for these'}")
        return 0
    sections = [section(experiment, results, not args.wide) for experiment, results in saved]
    sections += [f"## {name}{' (simulated)' * (name in SIMULATED)}\n\n{text}" for name, text in own.items()]
    print("\n\n".join(sections))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    names = [*(experiment.name for experiment in EXPERIMENTS), *OWN_TABLES]
    parser = OneLineParser(prog="benchmarks.tables", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--profile", choices=PROFILES, default="cpu")
    parser.add_argument("--results-dir", type=Path, default=RESULTS_FOLDER)
    parser.add_argument("--wide", action="store_true", help="one table for each case, with every column")
    parser.add_argument(
        "--write", nargs="?", type=Path, const=manual.PAGE, help="into the marked places of the docs"
    )
    args = parser.parse_args(argv)
    return run_guarded(parser.prog, lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
