"""Latency curves. The GPU ones are assumptions made from data sheets; none was measured."""

from __future__ import annotations

import json
from pathlib import Path

from spectre.sim.machine import (
    CPU_WIDTHS,
    GPU_WIDTHS,
    HOST_TIME,
    Curve,
    Machine,
    compact,
    interpolated,
    verify_cost,
)

RESULTS = Path(__file__).parents[1] / "results"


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
        host=HOST_TIME,
    )


GPUS = {"TP1": _gpu(18, 0.11, 0.06), "TP8": _gpu(6, 0.025, 0.015)}
GPUS["TP1 compact"] = compact(GPUS["TP1"])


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
