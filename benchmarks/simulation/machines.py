"""Latency curves. The GPU ones are assumptions made from data sheets; none was measured."""

from __future__ import annotations

from pathlib import Path

from spectre.sim.machine import (
    GPU_WIDTHS,
    HOST_TIME,
    Machine,
    compact,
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
