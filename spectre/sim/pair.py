"""A target and its drafter that follow a script, at a machine's costs."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from statistics import fmean

from spectre.draft.engine import Chunk, Feeds, Limits
from spectre.settings import Settings
from spectre.sim.drafter import DrafterNode
from spectre.sim.engine import ScriptedEngine
from spectre.sim.machine import ByContext, Machine
from spectre.sim.network import Network, Wire
from spectre.sim.script import Script
from spectre.sim.target import TargetNode

LIMITS = Limits(sequences=256, tokens=2**22, length=2**20, step_rows=256)
_NOISE = 0.05


class _TimedEngine(ScriptedEngine):
    """Each row of a step reads its whole context, a branch's too, and the host holds up an ask's first."""

    def __init__(self, node: DrafterNode, script: Script, at: ByContext, noise: Callable[[], float]) -> None:
        super().__init__(node, script, at(0).step, at(0).prefill)
        self._at, self._noise, self._host = at, noise, at(0).host

    def launch(self, feeds: Feeds, top: int) -> None:
        if not self._unread:
            self.node.now += self._host.of_chain(len(feeds.rows))
        super().launch(feeds, top)

    def _time_prefill(self, chunks: list[Chunk]) -> float:
        size = sum(len(tokens) for _, _, tokens in chunks)
        attended = sum((start + len(tokens) / 2) * len(tokens) for _, start, tokens in chunks) / size
        return self._at(2 * attended).prefill(size)

    def _time_step(self, feeds: Feeds) -> float:
        return self._at(fmean(feeds.positions)).step(len(feeds.rows)) * self._noise()


def join_pair(
    settings: Settings,
    widest: int,
    costs: Machine | ByContext,
    script: Script,
    delay: float,
    limits: Limits | None,
) -> TargetNode:
    """`limits` are the drafter's. Without them, the target is alone."""
    at: ByContext = (lambda context: costs) if isinstance(costs, Machine) else costs
    network, machine = Network(script.vocab_size, Wire(delay)), at(0)
    noise = partial(random.Random(0).lognormvariate, 0, _NOISE)

    def verify(batch: int, width: float) -> float:
        return at(fmean([len(request.tokens) for request in target.running])).verify(batch, width) * noise()

    if limits:
        drafter = DrafterNode(network, lambda node: _TimedEngine(node, script, at, noise), limits)
        drafter.interruptible = machine.interruptible
    widths = [width for width in machine.widths if width <= widest]
    host, buckets = machine.host.of_round, machine.token_buckets
    target = TargetNode(
        network, settings, widths, script, verify, machine.is_ragged, host, token_buckets=buckets
    )
    target.trees, target.tree_seconds = machine.trees, machine.tree_seconds
    return target
