"""What a forward cost on a real card, on straight lines between the shapes that benchmarks.costs timed."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

COSTS_VERSION = 1


class _Timings:
    def __init__(self, cells: list[dict[str, Any]], size: str) -> None:
        points: dict[int, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for cell in sorted(cells, key=lambda cell: (cell["context"], cell.get("width", 1), cell[size])):
            points[cell["context"]][cell.get("width", 1)].append((cell[size], cell["milliseconds"] / 1e3))
        self._curves = {
            context: {width: np.array(curve, float).T for width, curve in widths.items()}
            for context, widths in points.items()
        }
        self.widest = max((cell.get("width", 1) for cell in cells), default=1)

    def seconds(self, size: int, width: float, context: float) -> float:
        """Past the largest size, the time grows in proportion."""

        def at(curves: dict[int, Any]) -> float:
            times = [np.interp(size, *curve) * max(1, size / curve[0, -1]) for curve in curves.values()]
            return np.interp(width, list(curves), times)

        return float(np.interp(context, list(self._curves), list(map(at, self._curves.values()))))


class Measured:
    """One model's, with the methods of a data sheet's `Model`."""

    def __init__(self, figures: dict[str, Any]) -> None:
        self.kv_tokens: int = figures["kv_tokens"]
        self._forwards = _Timings(figures["forwards"], "batch")
        self._prefills = _Timings(figures["prefills"], "tokens")

    def forward(self, sequences: int, width: float, context: float) -> float:
        """A width that was not timed costs what as many rows do, with as much KV between them."""
        split = max(1, width / self._forwards.widest)
        return self._forwards.seconds(round(sequences * split), width / split, context / split)

    def prefill(self, tokens: int, prompt: float) -> float:
        return self._prefills.seconds(tokens, 1, prompt)
