"""What forwards cost on a pair of servers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

Curve = Callable[[int], float]  # from a size to seconds
GPU_WIDTHS = (1, 4, 8)
CPU_WIDTHS = (1, 2, 3, 4, 5, 6, 8)


@dataclass(frozen=True)
class HostTime:
    """Seconds for each sequence in a target's round, and for each row in a drafter's chain."""

    target: float = 0.0
    drafter: float = 0.0


@dataclass(frozen=True)
class Machine:
    """Seconds for a verify of (batch, width), a draft step of so many rows, and a draft prefill.

    They hold at one length of context.
    """

    verify: Callable[[int, float], float]
    step: Curve
    prefill: Curve
    widths: tuple[int, ...]
    interruptible: bool = True  # A GPU runs one step ahead. Not cutting its chains at all errs against us.
    is_ragged: bool = False  # It verifies no padding, so a width is the batch's mean.
    host: HostTime = HostTime()

    def plain_step(self, batch: int) -> float:
        """Overlap hides the host behind the forward."""
        return max(self.verify(batch, 1), self.host.target * batch)


# From the mean context of a forward's rows. For a prefill, that is the length of a prompt that it is half way
# through.
ByContext = Callable[[float], Machine]


def interpolated(seconds: Mapping[int, float]) -> Curve:
    """For any size. Past the largest that was measured, the time grows in proportion."""
    sizes, times = zip(*sorted(seconds.items()), strict=True)
    return lambda size: float(np.interp(size, sizes, times)) * max(1, size / sizes[-1])


def verify_cost(rows: Curve, contexts: Curve) -> Callable[[int, float], float]:
    """A verify computes every row, but reads each sequence's context only once."""
    return lambda batch, width: rows(round(batch * width)) + contexts(batch)
