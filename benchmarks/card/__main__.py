"""Times a target of the paper's size against plain decoding, and checks every token. It needs no download.

On any machine, at an emulated card's pace. With no load chosen, it runs the table in the docs:

    python -m benchmarks.card --emulate h200 --output card.json

On one real card, with random weights:

    python -m benchmarks.costs --output costs.json
    python -m benchmarks.card --costs costs.json --output card.json
"""

import argparse
import itertools
import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.card.emulation import EmulatedRun
from benchmarks.card.real import RealRun
from benchmarks.card.stage import MOST_RUNNING
from benchmarks.costs import PAIRS
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.data_sheet import CARDS
from benchmarks.simulation.loads import SHORTEST_PROMPT, TABLE, Load
from benchmarks.simulation.traces import DATASETS, LONG_DATASETS, SAMPLED_DATASETS
from spectre.bench.endpoint import BenchError
from spectre.bench.systems import System
from spectre.cli import attach_flag_values, run_guarded

_BATCHES = [1, 16, 64, 128]
_LONG = 2048  # tokens of context
_AXES = {
    "contexts": [SHORTEST_PROMPT],
    "temperatures": [0.0],
    "delays_ms": [0.0],
    "draft_qps": [0.0],
    "targets": [1],
}
_ON_A_CARD = {"systems": ["auto", "hybrid"], "tokens": 192, "trials": 3}
_EMULATED = {"systems": ["auto"], "tokens": 300, "trials": 4}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="benchmarks.card", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--emulate", choices=CARDS, help="this card, by its data sheet or by --costs")
    add("--pair", choices=PAIRS, default="qwen3-32b")
    add("--costs", type=Path, help="from benchmarks.costs, for this pair")
    add(
        "--dataset",
        choices=DATASETS + LONG_DATASETS,
        help="whose trace to replay (default: gsm8k; sharegpt if sampled, or else documents if long)",
    )
    add("--systems", nargs="+", help="SPECTRE's modes (default: auto, and on a real card hybrid)")
    add("--batches", type=int, nargs="+", help="users (default: 1 16 64 128)")
    add("--tokens", type=int, help="that are timed, for each request (default: 300, or on a real card 192)")
    add("--trials", type=int, help="(default: up to 4, until two agree; on a real card 3)")
    add("--target-args", default="", metavar="'FLAGS'", help="more for the SPECTRE target")
    add("--draft-args", default="", metavar="'FLAGS'", help="more for the drafter")
    add("--output", type=Path, required=True)
    add = parser.add_argument_group("on a real card").add_argument
    add("--prompt", type=int, default=SHORTEST_PROMPT, help="tokens; within the contexts of --costs")
    add = parser.add_argument_group("with --emulate; every combination runs").add_argument
    add("--contexts", type=int, nargs="+", help="tokens of prompt and reply, with a prompt of 256 at least")
    add("--temperatures", type=float, nargs="+", help="from 0 to 1")
    add("--delays-ms", type=float, nargs="+", help="of the link, each way")
    add("--draft-qps", type=float, nargs="+", help="requests a second from the drafter's own users")
    add("--targets", type=int, nargs="+", help="on the one drafter, each with the whole batch")
    add("--warm-up", type=int, default=300, help="tokens for each request (default: %(default)s)")
    return parser


def _loads(options: argparse.Namespace) -> Sequence[Load]:
    if not any(getattr(options, name) for name in (*_AXES, "batches", "dataset")):
        return [load for load in TABLE if not load.card or (options.emulate, options.costs) == ("h200", None)]
    axes: list[Any] = [getattr(options, name) or usual for name, usual in _AXES.items()]
    loads = []
    for context, temperature, delay, qps, targets, users in itertools.product(
        *axes, options.batches or _BATCHES
    ):
        usual = SAMPLED_DATASETS if temperature else LONG_DATASETS if context >= _LONG else DATASETS
        dataset = options.dataset or usual[0]
        loads.append(Load(users, context, temperature, delay, qps, dataset, targets))
    return loads


def _check(options: argparse.Namespace) -> None:
    sizes = *(options.batches or ()), *(options.contexts or ()), *(options.targets or ()), options.prompt
    if min(*sizes, options.tokens, options.trials, options.warm_up) < 1:
        raise BenchError("numbers of users, targets, tokens and trials must be positive")
    if not all(0 <= value < math.inf for value in (*(options.delays_ms or ()), *(options.draft_qps or ()))):
        raise BenchError("--delays-ms and --draft-qps must be 0 or more")
    for name in options.systems:
        if not System.parse(name).is_spectre:
            raise BenchError(f"--systems takes SPECTRE's modes, such as auto or hybrid:8, not {name}")
    if options.emulate:
        if max(options.batches or [1]) > MOST_RUNNING:
            raise BenchError(f"a target runs at most {MOST_RUNNING} requests; choose smaller --batches")
        if options.prompt != SHORTEST_PROMPT:
            raise BenchError("--prompt is for a real card; give --contexts")
    elif not options.costs:
        raise BenchError("give --costs to run on a real card, or --emulate h200")
    elif given := [name for name in _AXES if getattr(options, name)]:
        raise BenchError(f"--{given[0].replace('_', '-')} needs --emulate")


def _run(options: argparse.Namespace) -> int:
    _check(options)
    loads = _loads(options)
    options.dataset, options.batches = options.dataset or DATASETS[0], options.batches or _BATCHES
    contexts = [load.context for load in loads] if options.emulate else [options.prompt]
    cards = Cards.load(options.emulate, options.pair, options.costs, contexts)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        if options.emulate:
            EmulatedRun(options, cards, loads, Path(folder)).run()
        else:
            RealRun(options, cards, Path(folder)).run()
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(attach_flag_values(sys.argv[1:] if argv is None else argv))
    for name, usual in (_EMULATED if options.emulate else _ON_A_CARD).items():
        if getattr(options, name) is None:
            setattr(options, name, usual)
    return run_guarded("benchmarks.card", lambda: _run(options))


if __name__ == "__main__":
    sys.exit(main())
