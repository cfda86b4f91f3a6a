"""Runs one system under one load, on the virtual clock."""

from __future__ import annotations

from benchmarks.simulation.traces import Trace
from spectre.bench.systems import System
from spectre.draft.engine import Limits
from spectre.settings import Settings
from spectre.sim.machine import ByContext, Machine
from spectre.sim.pair import LIMITS, join_pair
from spectre.sim.target import TargetNode

_PROMPT_TOKENS = 90


def build_pair(
    system: System, costs: Machine | ByContext, trace: Trace, delay: float, limits: Limits = LIMITS
) -> TargetNode:
    mode = system.kind if system.is_spectre else "auto"
    # A trace holds no text. It only repeats when it wraps round, which lookup would take for a copy.
    settings = Settings("target", mode=mode, no_lookup=True)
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
