"""Simulates the cells of a run on the emulated card, to check the simulator against it."""

from __future__ import annotations

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.simulation.cards import Cards
from benchmarks.simulation.loads import Run
from benchmarks.simulation.replay import build_pair, side_by_side
from spectre.bench.systems import System
from spectre.settings import Settings
from spectre.sim.machine import HOST_TIME
from spectre.sim.pair import LIMITS
from spectre.sim.target import TargetNode

_LOOPBACK_SECONDS = 5e-5


def simulate(cards: Cards, system: System, run: Run) -> float:
    """Tokens a second for each target, over the same stretch."""
    trace, cards = run.trace.with_shared_noise(), cards.for_load(run.load)
    limits = LIMITS._replace(tokens=int(cards.drafter.kv_tokens * Settings("draft").kv_share))
    delay = _LOOPBACK_SECONDS + run.load.delay_ms / 1e3
    build = partial(build_pair, system, cards.machine_at, trace, delay)
    targets = [build(limits if not index else None) for index in range(run.load.targets)]

    def decode(target: TargetNode) -> float:
        starts, totals = run.starts(targets.index(target)), target.coordinator.totals
        # Each starts in another repeat of a redrawn trace.
        starts = [at + index * len(run.trace.ranks) for index, at in enumerate(starts)]
        target.submit([trace.prompt(at, run.prompt) for at in starts], run.most_tokens, 0.0)
        while totals.committed_tokens < run.warm_up * run.batch:
            target.run_round()
        tokens, began = totals.committed_tokens, target.now
        while totals.committed_tokens - tokens < run.tokens:
            target.run_round()
        return (totals.committed_tokens - tokens) / (target.now - began)

    return fmean(side_by_side(targets, decode))


def compare(path: Path) -> None:
    """Saves each simulated speed in its cell. The drafter's own users are not simulated."""
    document = json.loads(path.read_text())
    if "emulated" not in document:
        raise ValueError(f"{path} does not hold a run of benchmarks.card --emulate")
    costs = Path(document["costs"]) if "costs" in document else None
    cards = Cards.load(document["emulated"], document["pair"], costs)
    cells = [c for c in document["cells"] if c["drafter"] == "emulated" and not c["run"]["load"]["draft_qps"]]
    runs, systems = [Run.saved_as(cell["run"]) for cell in cells], [System.parse(c["system"]) for c in cells]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        rates = list(pool.map(partial(simulate, cards), systems, runs))
    for cell, run, rate in zip(cells, runs, rates, strict=True):
        emulated = max(cell["tokens_per_second"])
        cell["simulated_tokens_per_second"] = round(rate, 2)
        print(
            f"{cell['system']}, {run.load}: simulated {rate:.1f} tokens/s, emulated {emulated:.1f} "
            f"({rate / emulated - 1:+.1%})"
        )
    path.write_text(json.dumps(document, indent=1) + "\n")
    _print_host_time([cell for cell in cells if "each_target" not in cell])


def _print_host_time(cells: list[dict[str, Any]]) -> None:
    if len({cell["batch"] for cell in cells}) > 1:
        batches, times = ([cell[name] for cell in cells] for name in ("batch", "exposed_host_ms"))
        request, fixed = np.polyfit(batches, times, 1)
        print(
            f"The target's device waited {fixed:.2f} ms a round for its host, plus {request:.4f} a request. "
            f"The simulator charges {1e3 * HOST_TIME.round:.2f} and {1e3 * HOST_TIME.request:.4f}."
        )
