"""What forwards cost on a pair of servers."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

Curve = Callable[[int], float]  # from a size to seconds
GPU_WIDTHS = (1, 4, 8)
CPU_WIDTHS = (1, 2, 3, 4, 5, 6, 8)
GRAPH_BATCHES = (1, 2, 4, 8, 12, *range(16, 257, 8))  # that SGLang captures on an H100 or H200


@dataclass(frozen=True)
class HostTime:
    """Seconds for which a device waits for its host. What overlap hides behind a forward is left out."""

    round: float = 0.0  # on the target
    request: float = 0.0  # in that round
    chain: float = 0.0  # on the drafter
    row: float = 0.0  # in that chain's first step

    def of_round(self, batch: int) -> float:
        return self.round + self.request * batch

    def of_chain(self, rows: int) -> float:
        return self.chain + self.row * rows


HOST_TIME = HostTime(round=2.7e-3, request=5e-6, chain=1.2e-3, row=8e-6)  # from the emulated card
HOST_DOUBT = 0.3  # The relative deviation of a round's, over that card's loads


@dataclass(frozen=True)
class Machine:
    """Seconds for a verify of (batch, width), a draft step of so many rows, and a draft prefill.

    They hold at one length of context.
    """

    verify: Callable[[int, float], float]
    step: Curve
    prefill: Curve
    widths: tuple[int, ...]
    interruptible: bool = True  # It has no queue. A GPU runs one draft step ahead of its host.
    is_ragged: bool = False  # It verifies no padding, so a width is the batch's mean.
    host: HostTime = HostTime()
    token_buckets: tuple[int, ...] = ()  # that a ragged verify is padded to
    trees: Callable[[int], tuple[int, ...]] = lambda batch: ()  # the widths of tree verifies at a batch
    tree_seconds: float = 0.0  # that such a verify takes beyond its tokens

    def plain_step(self, batch: int) -> float:
        """Overlap hides the host behind the forward."""
        return max(self.verify(batch, 1), self.host.of_round(batch))


# From the mean context of a forward's rows. For a prefill, that is the length of a prompt that it is half way
# through.
ByContext = Callable[[float], Machine]


def compact(padded: Machine) -> Machine:
    """SGLang's compact layout. A verify runs the smallest graph that holds its rows, if there is one."""
    graphs = [max(padded.widths) * size for size in GRAPH_BATCHES]

    def verify(batch: int, width: float) -> float:
        if width > 1 and (rows := round(batch * width)) <= graphs[-1]:
            width = graphs[bisect_left(graphs, rows)] / batch
        return padded.verify(batch, width)

    return replace(padded, verify=verify, widths=CPU_WIDTHS, is_ragged=True, token_buckets=tuple(graphs))
