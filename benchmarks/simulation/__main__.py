"""Simulates the paper's scale, and checks the simulator against the emulated card."""

import argparse
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.simulation import on_the_card
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.machines import GPUS, RESULTS
from benchmarks.simulation.replay import build_pair, steady_rate
from benchmarks.simulation.traces import DATASETS, Trace
from spectre.bench.plots import panels
from spectre.bench.systems import System
from spectre.settings import MODES
from spectre.sim.machine import Machine

FORMAT_VERSION = 1
BATCHES = (1, 4, 16, 32, 64, 128)
DELAYS_MS = (0.05, 2.0)
FIXED = [f"{mode}:{width}" for mode in MODES if mode != "auto" for width in (4, 8)]


def sweep(machines: dict[str, Machine], batches: Sequence[int] = BATCHES) -> list[dict[str, Any]]:
    cells = []
    traces = {dataset: Trace.load(dataset) for dataset in DATASETS}
    for name, dataset, delay, batch in itertools.product(machines, DATASETS, DELAYS_MS, batches):
        trace = traces[dataset]
        tokens = max(3 * len(trace.ranks) // batch, 400)
        rates = {}
        for system in ("auto", *FIXED):
            target = build_pair(System.parse(system), machines[name], trace, delay / 1e3)
            rates[system] = (
                steady_rate(target, trace, batch, 100, tokens) * machines[name].plain_step(batch) / batch
            )
        best = max(FIXED, key=rates.__getitem__)
        case = {"machine": name, "dataset": dataset, "delay_ms": delay, "batch": batch}
        cells.append(case | {"over_plain": {system: round(rate, 3) for system, rate in rates.items()}})
        print(
            f"simulated {name} {dataset:8} {delay:4} ms, batch {batch:3}: auto {rates['auto']:.2f}× plain, "
            f"{rates['auto'] / rates['hybrid:4']:.2f}× hybrid, {rates['auto'] / rates[best]:.2f}× {best}"
        )
    return cells


def plot(cells: list[dict[str, Any]]) -> None:
    picture, axes = panels(len(GPUS) * len(DELAYS_MS))
    for panel, (name, delay) in zip(axes, itertools.product(GPUS, DELAYS_MS), strict=True):
        case = (name, "gsm8k", delay)
        rates = [c["over_plain"] for c in cells if (c["machine"], c["dataset"], c["delay_ms"]) == case]
        panel.plot(BATCHES, [rate["auto"] for rate in rates], "o-", label="auto")
        panel.plot(BATCHES, [max(map(rate.get, FIXED)) for rate in rates], "s--", label="best fixed setting")
        panel.plot(BATCHES, [rate["hybrid:4"] for rate in rates], "^:", label="hybrid, γ = 4")
        panel.axhline(1, color="grey", linewidth=1)
        panel.set_xscale("log", base=2)
        panel.set_xticks(BATCHES, map(str, BATCHES))
        panel.set(
            title=f"Simulated: {name}, link delay {delay:g} ms", xlabel="batch", ylabel="× plain decoding"
        )
    axes[0].legend()
    picture.savefig(RESULTS / "simulation.png")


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
            sweep({cards.name: cards.machine_at(options.context)}, options.batches)
            return
        on_the_card.compare(options.card or RESULTS / "card.json")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.card:
        return
    document: dict[str, Any] = {"format_version": FORMAT_VERSION, "simulated": sweep(GPUS)}
    (RESULTS / "simulation.json").write_text(json.dumps(document, indent=1) + "\n")
    plot(document["simulated"])


if __name__ == "__main__":
    main()
