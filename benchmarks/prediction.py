"""`spectre plan` against real runs, for a pair that gains and for the small model drafting for itself.

Each pair is planned from its plain server and its idle drafter, and then measured under a sustained load on
the same prompts.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from benchmarks import tables
from benchmarks.experiment import SAMPLE_SIZE, Inputs
from benchmarks.experiments import SUSTAINED, Case
from benchmarks.runner import launched, measure, open_results, parser_of, setup_of
from benchmarks.variants import AUTO, PLAIN, VariantFleet
from spectre.bench.client import Load
from spectre.bench.data import Workload
from spectre.cli import attach_flag_values, run_guarded
from spectre.plan import report
from spectre.plan.forecast import connect, forecast

TOKENS = 48
USERS = (1, 4, 16)


def _plan(fleet: VariantFleet, workload: Workload) -> dict[str, Any]:
    fleet.prepare([PLAIN, AUTO], lambda waiting: None)
    with fleet.deploy(PLAIN) as plain, fleet.deploy(AUTO) as pair:
        assert pair.drafter
        servers = connect(plain.target.url, pair.drafter.url)
    return report.as_json(forecast(servers, lambda limit: workload, Load(), USERS, Console(stderr=True)))


def _run(args: argparse.Namespace) -> int:
    results, failures = open_results("prediction", setup_of(args), args), 0
    plans = results.document.setdefault("plans", {})
    # On GSM8K the small model repeats the question, so lookup would gain where its drafter cannot.
    workloads = [Inputs(args).workload(dataset, SAMPLE_SIZE, TOKENS) for dataset in ("gsm8k", "sharegpt")]
    with launched(args) as fleet:
        for workload, drafts_for_itself in zip(workloads, (False, True), strict=True):
            fleet.setup = setup = setup_of(args, drafts_for_itself)
            pair = f"{Path(setup.draft).name} for {Path(setup.target).name}, {workload.name}"
            if pair not in plans and not args.dry_run:
                plans[pair] = _plan(fleet, workload)
                results.save()
            # The pair stands in for the workload's name, which keeps its cells apart from the other's.
            cases = [Case([PLAIN, AUTO], replace(workload, name=pair), SUSTAINED, 6, Load(n)) for n in USERS]
            failures += measure(cases, fleet, results, args)
    if results.cells:
        print(tables.predictions(results.path))
    return 1 if failures else 0


def main(argv: Sequence[str] | None = None) -> int:
    args = parser_of(__doc__).parse_args(attach_flag_values(sys.argv[1:] if argv is None else argv))
    return run_guarded("benchmarks.prediction", lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
