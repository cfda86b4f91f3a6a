"""Runs one system under one load, on the virtual clock."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from statistics import fmean

from benchmarks.simulation.machines import ByContext, Machine
from benchmarks.simulation.traces import Trace, TraceEngine
from spectre.bench.systems import System
from spectre.draft.engine import Feeds, Limits, Step
from spectre.settings import Settings
from spectre.sim.drafter import DrafterNode
from spectre.sim.network import Network, Wire
from spectre.sim.target import TargetNode

LIMITS = Limits(sequences=256, tokens=2**22, length=2**20, step_rows=256)
_PROMPT_TOKENS = 90
_NOISE = 0.05


class _TimedEngine(TraceEngine):
    """Each row of a step reads its whole context, a branch's too, and each chain costs the host some time."""

    def __init__(self, node: DrafterNode, trace: Trace, at: ByContext, noise: Callable[[], float]) -> None:
        super().__init__(node, trace, at(0).step, at(0).prefill)
        self._at, self._noise, self._host = at, noise, at(0).host.drafter

    def decode(self, feeds: Feeds, top: int, lanes: list[int], goes_on: Callable[[int], bool]) -> list[Step]:
        self._node.now += self._host * len(feeds.rows)
        return super().decode(feeds, top, lanes, goes_on)

    def _time_prefill(self, chunks: list[tuple[int, int, list[int]]]) -> float:
        size = sum(len(tokens) for _, _, tokens in chunks)
        attended = sum((start + len(tokens) / 2) * len(tokens) for _, start, tokens in chunks) / size
        return self._at(2 * attended).prefill(size)

    def _time_step(self, feeds: Feeds) -> float:
        return self._at(fmean(feeds.positions)).step(len(feeds.rows)) * self._noise()


def build_pair(
    system: System, costs: Machine | ByContext, trace: Trace, delay: float, context_keep: float | None = None
) -> TargetNode:
    at: ByContext = (lambda context: costs) if isinstance(costs, Machine) else costs
    network, machine = Network(trace.vocab_size, Wire(delay)), at(0)
    noise = partial(random.Random(0).lognormvariate, 0, _NOISE)

    def verify(batch: int, width: float) -> float:
        return at(fmean([len(request.tokens) for request in target.running])).verify(batch, width) * noise()

    def host(batch: int) -> float:
        return machine.host.target * batch

    if system.is_spectre:
        drafter = DrafterNode(network, lambda node: _TimedEngine(node, trace, at, noise), LIMITS)
        drafter.interruptible = machine.interruptible
    mode = system.kind if system.is_spectre else "auto"
    # A trace holds no text. It only repeats when it wraps round, which lookup would take for a copy.
    settings = Settings("target", mode=mode, no_lookup=True, context_keep=context_keep)
    widths = [width for width in machine.widths if width <= system.width]
    target = TargetNode(network, settings, widths, trace.next_token, verify, machine.is_ragged, host)
    return target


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
