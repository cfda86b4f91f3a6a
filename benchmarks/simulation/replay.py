"""Runs one system under one load, on the virtual clock."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.simulation.traces import Trace
from spectre.bench.systems import System
from spectre.draft.engine import Limits
from spectre.link.events import Event, EventKind
from spectre.settings import Settings
from spectre.sim.machine import ByContext, Machine
from spectre.sim.pair import LIMITS, join_pair
from spectre.sim.target import TargetNode

_PROMPT_TOKENS = 90
_SLICE_SECONDS = 2e-4  # by which a waiting target's clock may pass another's


def build_pair(
    system: System, costs: Machine | ByContext, trace: Trace, delay: float, limits: Limits | None = LIMITS
) -> TargetNode:
    mode = system.kind if system.is_spectre else "auto"
    # A trace holds no text. It only repeats when it wraps round, which lookup would take for a copy.
    settings = Settings("target", mode=mode, no_lookup=True, context_keep=trace.context_keep)
    return join_pair(settings, system.width, costs, trace, delay, limits if system.is_spectre else None)


def steady_rate(target: TargetNode, trace: Trace, batch: int, warmup: int, rounds: int) -> float:
    """Tokens a second of a batch that stays full, once the controller has had `warmup` rounds."""
    starts = [index * len(trace.ranks) // batch for index in range(batch)]
    target.submit([trace.prompt(start, _PROMPT_TOKENS) for start in starts], 10**5, 1.0)
    for _ in range(warmup):
        target.run_round()
    totals = target.coordinator.totals
    tokens, began = totals.committed_tokens, target.now
    # A fixed number of tokens, so that every system is measured on about the same stretch of the trace.
    while totals.committed_tokens - tokens < rounds * batch:
        target.run_round()
    return (totals.committed_tokens - tokens) / (target.now - began)


def side_by_side(targets: list[Any], work: Callable[[TargetNode], float]) -> list[float]:
    """All use the first one's drafter, and go on decoding until each has done its `work`.

    A target waits in the middle of a round, so each has a thread. Only the one whose clock is earliest runs.
    """
    network, turn, active, results = targets[0].network, threading.Condition(), list(targets), {}

    def receive(target: TargetNode, timeout: float = 0.0) -> list[Event]:
        deadline = target.now + timeout
        while True:
            turn.notify_all()
            turn.wait_for(lambda: target is min(active, key=lambda other: other.now))
            events = TargetNode.receive(target, min(deadline - target.now, _SLICE_SECONDS))
            if events or target.now >= deadline:
                return events

    def serve(target: Any) -> None:
        with turn:
            try:
                target.receive = partial(receive, target)
                target.receive()
                results[target] = work(target)
                while any(other not in results for other in active) and target.running:
                    target.run_round()
            finally:
                active.remove(target)
                turn.notify_all()

    for target in targets[1:]:
        target.network, target.name = network, len(network.nodes)
        network.nodes.append(target)
        target.coordinator.fleet.add(drafter := network.drafters[0].name, "drafter")
        target.post(target.now, EventKind.UP, drafter)
    for target in targets[1:] + targets[:1] * (len(targets) > 1):
        target.idle(0.1)
    with ThreadPoolExecutor(len(targets)) as pool:
        list(pool.map(serve, targets))
    return [results[target] for target in targets]
