"""Runs one system under one load, on the virtual clock."""

from __future__ import annotations

import random

from benchmarks.simulation.machines import Machine
from benchmarks.simulation.traces import Trace, TraceEngine
from spectre.bench.systems import System
from spectre.draft.engine import Limits
from spectre.settings import Settings
from spectre.sim.drafter import DrafterNode
from spectre.sim.network import Network, Wire
from spectre.sim.target import TargetNode

LIMITS = Limits(sequences=256, tokens=2**22, length=2**20, step_rows=256)
_PROMPT_TOKENS = 90
_NOISE = 0.05


def build_pair(system: System, machine: Machine, trace: Trace, delay: float) -> TargetNode:
    network = Network(trace.vocab_size, Wire(delay))
    noise = random.Random(0)

    def step(rows: int) -> float:
        return machine.step(rows) * noise.lognormvariate(0, _NOISE)

    def verify(batch: int, width: float) -> float:
        return machine.verify(batch, width) * noise.lognormvariate(0, _NOISE)

    if system.is_spectre:
        drafter = DrafterNode(network, lambda node: TraceEngine(node, trace, step, machine.prefill), LIMITS)
        drafter.interruptible = machine.interruptible
    # A trace holds no text. It only repeats when it wraps round, which lookup would take for a copy.
    settings = Settings("target", mode=system.kind if system.is_spectre else "auto", no_lookup=True)
    widths = [width for width in machine.widths if width <= system.width]
    return TargetNode(network, settings, widths, trace.next_token, verify, machine.is_ragged)


def decode_seconds(
    target: TargetNode,
    trace: Trace,
    machine: Machine,
    requests: list[tuple[int, int]],
    batch: int,
    prompt: int,
) -> float:
    """The time to decode requests of (start in the trace, tokens), `batch` at a time.

    Their prompts, of `prompt` tokens, are in the target's cache. As on a server, the first to arrive gets its
    first token alone, and that starts the clock.
    """
    seconds = 0.0
    for first in range(0, len(requests), batch):
        (start, count), *others = requests[first : first + batch]
        target.submit([trace.prompt(start, prompt)], count, machine.verify(1, 1))
        began = target.now
        for start, count in others:
            target.submit([trace.prompt(start, prompt)], count, 0.0)
        if others:
            target.now += machine.verify(len(others), 1)
        while target.running:
            target.run_round()
        seconds += target.now - began
    return seconds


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
