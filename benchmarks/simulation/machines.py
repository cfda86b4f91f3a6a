"""Latency curves. The GPU ones are assumptions made from data sheets; none was measured."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

RESULTS = Path(__file__).parents[1] / "results"
COSTS_VERSION = 1
GPU_WIDTHS = (1, 4, 8)
CPU_WIDTHS = (1, 2, 3, 4, 5, 6, 8)


@dataclass(frozen=True)
class HostTime:
    """Seconds for each sequence in a target's round, and for each row in a drafter's chain."""

    target: float = 0.0
    drafter: float = 0.0


@cache
def measured_host_time() -> HostTime:
    """From benchmarks.host_time, taken to be in proportion to the batch.

    In `parallel` a round is one chain. A drafter launches ahead of its device, which hides SGLang's share.
    """
    figures = json.loads((RESULTS / "host_time.json").read_text())["batch_128"]["parallel"]

    def seconds(share: str) -> float:
        return median(figures[f"{share}_ms"]) / median(figures["batch"]) / 1e3

    return HostTime(seconds("target_spectre") + seconds("target_sglang"), seconds("drafter_spectre"))


@dataclass(frozen=True)
class Machine:
    """Seconds for a verify of (batch, width), a draft step of so many rows, and a draft prefill.

    They hold at one length of context.
    """

    verify: Callable[[int, float], float]
    step: Callable[[int], float]
    prefill: Callable[[int], float]
    widths: tuple[int, ...]
    interruptible: bool = True  # A GPU runs one step ahead. Not cutting its chains at all errs against us.
    is_ragged: bool = False  # It verifies no padding, so a width is the batch's mean.
    host: HostTime = HostTime()

    def plain_step(self, batch: int) -> float:
        """Overlap hides the host behind the forward."""
        return max(self.verify(batch, 1), self.host.target * batch)


# From the mean context of a forward's rows. For a prefill, that is the length of a prompt that it is half way
# through, as benchmarks.costs measures it.
ByContext = Callable[[float], Machine]


def _gpu(weights_ms: float, per_token_ms: float, per_sequence_ms: float) -> Machine:
    """A verify is bound by reading the weights or by arithmetic, with a smooth knee, plus reading KV."""
    return Machine(
        verify=lambda b, w: (
            ((weights_ms**3 + (per_token_ms * b * w) ** 3) ** (1 / 3) + per_sequence_ms * b) / 1e3
        ),
        step=lambda rows: (1.6 + 0.02 * rows) / 1e3,
        prefill=lambda tokens: (4 + 0.005 * tokens) / 1e3,
        widths=GPU_WIDTHS,
        interruptible=False,
        host=measured_host_time(),
    )


def _compact(padded: Machine) -> Machine:
    """SGLang's compact layout. A verify runs the smallest graph that holds its rows."""
    graphs = [max(padded.widths) * size for size in (1, 2, 4, 8, 12, *range(16, 257, 8))]

    def verify(batch: int, width: float) -> float:
        rows = graphs[bisect_left(graphs, round(batch * width))] if width > 1 else batch
        return padded.verify(batch, rows / batch)

    return replace(padded, verify=verify, widths=CPU_WIDTHS, is_ragged=True)


GPUS = {"TP1": _gpu(18, 0.11, 0.06), "TP8": _gpu(6, 0.025, 0.015)}
GPUS["TP1 compact"] = _compact(GPUS["TP1"])


def _curve(name: str, shape: str, slowdown: float) -> Callable[[int], float]:
    points = json.loads((RESULTS / f"cpu_forward_{name}.json").read_text())["milliseconds"][shape]
    return _interpolated({int(rows): slowdown * time for rows, time in points.items()})


def _interpolated(milliseconds: dict[int, float]) -> Callable[[int], float]:
    """Seconds for any size. Past the largest that was measured, they grow in proportion."""
    rows, times = zip(*sorted(milliseconds.items()), strict=True)
    return lambda count: float(np.interp(count, rows, times)) * max(1, count / rows[-1]) / 1e3


def measured_cpu(slowdown: float) -> Machine:
    """From benchmarks.cpu_forward. Each further sequence in a verify adds what it adds to a decode."""
    chain, batch = _curve("target", "verify", slowdown), _curve("target", "batch", slowdown)
    return Machine(
        verify=lambda b, w: chain(round(b * w)) + max(0.0, batch(b) - chain(b)),
        step=_curve("draft", "branches", slowdown),
        prefill=_curve("draft", "verify", slowdown),
        widths=CPU_WIDTHS,
        is_ragged=True,
    )


def _between(curves: dict[int, Callable[[int], float]], place: float) -> Callable[[int], float]:
    """The curve at `place`, on a straight line between the nearest two that were measured."""
    places = sorted(curves)
    return lambda size: float(np.interp(place, places, [curves[known](size) for known in places]))


def measured_card(path: Path, context: int) -> Machine:
    """From benchmarks.costs, at any context from the shortest that it measured to the longest."""
    document = json.loads(path.read_text())
    if document.get("format_version") != COSTS_VERSION:
        raise ValueError(f"{path} does not hold costs of format version {COSTS_VERSION}")
    verifies = document["target"]["forwards"]
    contexts = sorted({cell["context"] for cell in verifies})
    if not contexts[0] <= context <= contexts[-1]:
        raise ValueError(f"{path} has no context of {context}; choose one of {contexts}, or one in between")

    def curve(cells: list[dict[str, Any]], size: str, width: int = 1) -> Callable[[int], float]:
        points: dict[int, dict[int, float]] = defaultdict(dict)
        for cell in cells:
            if cell.get("width", 1) == width:
                points[cell["context"]][cell[size]] = cell["milliseconds"]
        return _between({known: _interpolated(times) for known, times in points.items()}, context)

    by_width = {width: curve(verifies, "batch", width) for width in {cell["width"] for cell in verifies}}
    return Machine(
        # A run has few shapes, and each comes many times.
        verify=cache(lambda batch, width: _between(by_width, width)(batch)),
        step=cache(curve(document["draft"]["forwards"], "batch")),
        prefill=curve(document["draft"]["prefills"], "tokens"),
        widths=tuple(sorted(by_width)),
        interruptible=False,
        host=measured_host_time(),
    )
