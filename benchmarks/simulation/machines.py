"""Latency curves. The GPU ones are assumptions made from data sheets; none was measured."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from spectre.sim.machine import CPU_WIDTHS, GPU_WIDTHS, Curve, HostTime, Machine, interpolated, verify_cost

RESULTS = Path(__file__).parents[1] / "results"
COSTS_VERSION = 1


@cache
def measured_host_time() -> HostTime:
    """From benchmarks.host_time, taken to be in proportion to the batch.

    In `parallel` a round is one chain. A drafter launches ahead of its device, which hides SGLang's share.
    """
    figures = json.loads((RESULTS / "host_time.json").read_text())["batch_128"]["parallel"]

    def seconds(share: str) -> float:
        return median(figures[f"{share}_ms"]) / median(figures["batch"]) / 1e3

    return HostTime(seconds("target_spectre") + seconds("target_sglang"), seconds("drafter_spectre"))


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


def _interpolated(milliseconds: dict[int, float]) -> Curve:
    return interpolated({size: time / 1e3 for size, time in milliseconds.items()})


def _curve(name: str, shape: str, slowdown: float) -> Curve:
    points = json.loads((RESULTS / f"cpu_forward_{name}.json").read_text())["milliseconds"][shape]
    return _interpolated({int(rows): slowdown * time for rows, time in points.items()})


def measured_cpu(slowdown: float) -> Machine:
    """From benchmarks.cpu_forward. Each further sequence in a verify adds what it adds to a decode."""
    chain, batch = _curve("target", "verify", slowdown), _curve("target", "batch", slowdown)
    return Machine(
        verify=verify_cost(chain, lambda size: max(0.0, batch(size) - chain(size))),
        step=_curve("draft", "branches", slowdown),
        prefill=_curve("draft", "verify", slowdown),
        widths=CPU_WIDTHS,
        is_ragged=True,
    )


def _between(curves: dict[int, Curve], place: float) -> Curve:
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

    def curve(cells: list[dict[str, Any]], size: str, width: int = 1) -> Curve:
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
