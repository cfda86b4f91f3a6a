"""Prints the saved results as Markdown, for the docs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import copying, gain, manual, noise
from benchmarks.all import EXPERIMENTS as ON_SHARED_SERVERS
from benchmarks.experiment import Experiment
from benchmarks.profiles import PROFILES
from benchmarks.runner import RESULTS_FOLDER, results_path
from benchmarks.simulation import paper_tables
from spectre.bench.compare import group_by_case
from spectre.bench.endpoint import BenchError
from spectre.bench.report import footnotes, grids, markdown
from spectre.bench.results import Results
from spectre.cli import OneLineParser, run_guarded

EXPERIMENTS = [gain.EXPERIMENT, copying.EXPERIMENT, *ON_SHARED_SERVERS, noise.EXPERIMENT]


def section(experiment: Experiment, results: Results, split: bool) -> str:
    columns = experiment.sections if split else [[column for part in experiment.sections for column in part]]
    findings = "\n".join(f"- {line}" for line in experiment.findings(group_by_case(results.cells)))
    setup = results.document["setup"]
    models = f"{setup['target']} on {setup['target_devices']}, {setup['draft']} on {setup['draft_devices']}."
    blocks = [f"## {experiment.name}", experiment.question, *map(markdown, grids(results, columns)), findings]
    return "\n\n".join(filter(None, [*blocks, " ".join([models, *footnotes(results)])]))


def _print_tables(args: argparse.Namespace) -> int:
    paths = [
        (e, results_path(args.results_dir, e.name, args.profile)) for e in EXPERIMENTS if e.name in args.only
    ]
    sections = [section(e, Results.load(path), not args.wide) for e, path in paths if path.exists()]
    simulated = {}
    if paper_tables.NAME in args.only and (path := args.results_dir / f"{paper_tables.NAME}.json").exists():
        simulated[paper_tables.NAME] = paper_tables.tables(path)
    sections += [f"## {name} (simulated)\n\n{text}" for name, text in simulated.items()]
    if not sections:
        raise BenchError(f"{args.results_dir} holds no results; run python -m benchmarks.all first")
    print(f"Wrote {manual.write_tables(args.write, simulated)}" if args.write else "\n\n".join(sections))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    names = [*(experiment.name for experiment in EXPERIMENTS), paper_tables.NAME]
    parser = OneLineParser(prog="benchmarks.tables", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--profile", choices=PROFILES, default="cpu")
    parser.add_argument("--results-dir", type=Path, default=RESULTS_FOLDER)
    parser.add_argument("--wide", action="store_true", help="one table for each case, with every column")
    parser.add_argument(
        "--write", nargs="?", type=Path, const=manual.PAGE, help="into the marked places of the docs"
    )
    args = parser.parse_args(argv)
    return run_guarded(parser.prog, lambda: _print_tables(args))


if __name__ == "__main__":
    sys.exit(main())
