"""Latency curves. The GPU ones are assumptions made from data sheets; none was measured."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

RESULTS = Path(__file__).parents[1] / "results"
COSTS_VERSION = 1
GPU_WIDTHS = (1, 4, 8)
CPU_WIDTHS = (1, 2, 3, 4, 5, 6, 8)


@dataclass(frozen=True)
class Machine:
    """Seconds for a verify of (batch, width), a draft step of so many rows, and a draft prefill."""

    verify: Callable[[int, float], float]
    step: Callable[[int], float]
    prefill: Callable[[int], float]
    widths: tuple[int, ...]
    interruptible: bool = True  # A GPU runs one step ahead. Not cutting its chains at all errs against us.
    is_ragged: bool = False  # It verifies no padding, so a width is the batch's mean.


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
    )


GPUS = {"TP1": _gpu(18, 0.11, 0.06), "TP8": _gpu(6, 0.025, 0.015)}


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


def measured_card(path: Path, context: int) -> Machine:
    """From benchmarks.costs, at one of the contexts that it measured."""
    document = json.loads(path.read_text())
    if document.get("format_version") != COSTS_VERSION:
        raise ValueError(f"{path} does not hold costs of format version {COSTS_VERSION}")
    verifies = document["target"]["forwards"]
    if context not in (contexts := sorted({cell["context"] for cell in verifies})):
        raise ValueError(f"{path} has no context of {context}; choose one of {contexts}")

    def curve(cells: list[dict[str, Any]], size: str, width: int = 1) -> Callable[[int], float]:
        chosen = [cell for cell in cells if (cell["context"], cell.get("width", 1)) == (context, width)]
        return _interpolated({cell[size]: cell["milliseconds"] for cell in chosen})

    by_width = {width: curve(verifies, "batch", width) for width in {cell["width"] for cell in verifies}}
    return Machine(
        verify=lambda batch, width: by_width[round(width)](batch),
        step=curve(document["draft"]["forwards"], "batch"),
        prefill=curve(document["draft"]["prefills"], "tokens"),
        widths=tuple(sorted(by_width)),
        interruptible=False,
    )
