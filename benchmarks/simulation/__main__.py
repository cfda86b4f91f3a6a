"""Simulates the paper's scale, and checks the simulator against the emulated card."""

import argparse
import itertools
import json
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.simulation import on_the_card
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.replay import build_pair, steady_rate
from benchmarks.simulation.sweep_tables import BATCHES
from benchmarks.simulation.traces import DATASETS, RESULTS, Trace
from spectre.bench.systems import System
from spectre.settings import MODES

FORMAT_VERSION = 1
DELAYS_MS = (0.05, 2.0)
FIXED = [f"{mode}:{width}" for mode in MODES if mode != "auto" for width in (4, 8)]
_CONTEXT = 512  # of the docs' sweep
_Host = tuple[Cards, int, bool]  # with the length of its contexts, and whether it pads


def _cell(name: str, host: _Host, dataset: str, delay: float, batch: int) -> dict[str, Any]:
    (cards, context, is_padded), trace, rates = host, Trace.load(dataset), {}
    machine, tokens = (
        cards.machine_at(context, is_padded),
        max(len(trace.ranks) * min(batch, 2) // batch, 100),
    )
    for system in ("auto", *FIXED):
        target = build_pair(System.parse(system), machine, trace, delay / 1e3)
        rate = steady_rate(target, trace, batch, 100 if system == "auto" else 20, tokens)
        rates[system] = round(rate * machine.plain_step(batch) / batch, 3)
    best = max(FIXED, key=rates.__getitem__)
    print(
        f"simulated {name} {dataset:8} {delay:4} ms, batch {batch:3}: auto {rates['auto']:.2f}× plain, "
        f"{rates['auto'] / rates['hybrid:4']:.2f}× hybrid, {rates['auto'] / rates[best]:.2f}× {best}",
        flush=True,
    )
    return {"machine": name, "dataset": dataset, "delay_ms": delay, "batch": batch, "over_plain": rates}


def sweep(hosts: dict[str, _Host], batches: Sequence[int] = BATCHES) -> list[dict[str, Any]]:
    cases = itertools.product(hosts, DATASETS, DELAYS_MS, batches)
    with ProcessPoolExecutor() as pool:
        cells = [pool.submit(_cell, case[0], hosts[case[0]], *case[1:]) for case in cases]
    return [cell.result() for cell in cells]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.simulation", description=__doc__)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--card", type=Path, help="only add simulated speeds to this emulated run, and compare")
    only.add_argument("--costs", type=Path, help="simulate the card that benchmarks.costs measured instead")
    parser.add_argument("--context", type=int, default=2048, help="with --costs (default: %(default)s)")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES, help="with --costs")
    options = parser.parse_args()
    try:
        if options.costs:
            cards = Cards.load(None, None, options.costs, [options.context])
            sweep({cards.name: (cards, options.context, False)}, options.batches)
            return
        on_the_card.compare(options.card or RESULTS / "card.json")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.card:
        return
    one, eight = (Cards.load(card, "qwen3-32b") for card in ("h200", "8xh200"))
    hosts = {
        "TP1": (one, _CONTEXT, False),
        "TP1 padded": (one, _CONTEXT, True),
        "TP8": (eight, _CONTEXT, False),
    }
    document = {"format_version": FORMAT_VERSION, "simulated": sweep(hosts)}
    (RESULTS / "simulation.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
