"""Forward times, learned online."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

_SETTLED_SAMPLES = 3
_CLEARLY_FASTER = 0.7


def bucket(batch: int) -> int:
    """Small batches exactly, larger ones in steps of an eighth to a quarter."""
    step = 1 << max(0, batch.bit_length() - 3) if batch > 16 else 1
    return -(-batch // step) * step


@dataclass
class _Cell:
    relative: float
    samples: int = 1
    is_used: bool = True


class CostTable:
    """Seconds for one forward of `batch` sequences and `width` tokens each.

    Growing contexts and noisy neighbours slow every shape alike. A change seen while the shape stays the
    same therefore moves one shared scale, or shapes not run lately would look ever cheaper.
    """

    def __init__(self) -> None:
        self._cells: dict[tuple[int, int], _Cell] = {}
        self._widths: set[int] = set()
        self._estimates: dict[tuple[int, int], float] = {}
        self._scale = 1.0
        self._last_key = (0, 0)
        self._ratios: deque[float] = deque(maxlen=_SETTLED_SAMPLES)  # of the latest times to their estimates
        self.most_rows = 0  # of any forward measured

    def __bool__(self) -> bool:
        return bool(self._cells)

    def observe(self, batch: int, width: int, seconds: float) -> None:
        key = bucket(batch), width
        repeated, self._last_key = key == self._last_key, key
        relative = max(seconds, 1e-6) / self._scale
        cell = self._cells.get(key)
        if cell is not None:
            cell.is_used = True
        if cell is not None and cell.samples >= _SETTLED_SAMPLES:
            if self._ends_slow_spell(relative / cell.relative):
                return
            ratio = min(max(relative / cell.relative, 0.5), 2.0)
            if repeated:
                self._scale *= ratio**0.2
                return
            self._scale *= ratio**0.1
            cell.relative *= ratio**0.2
        elif cell is not None:
            # The first runs of a shape pay for warm-up, so they can only overstate.
            cell.relative = min(cell.relative, relative)
            cell.samples += 1
        else:
            self._cells[key] = _Cell(relative)
            self._widths.add(width)
            self.most_rows = max(self.most_rows, key[0] * width)
        self._estimates.clear()

    def forget_unused(self) -> None:
        """Drops the shapes that were not run since the last call, unless none was."""
        self._cells = {key: cell for key, cell in self._cells.items() if cell.is_used} or self._cells
        for cell in self._cells.values():
            cell.is_used = False
        self.most_rows = max((batch * width for batch, width in self._cells), default=0)
        self._estimates.clear()

    def _ends_slow_spell(self, ratio: float) -> bool:
        """Noise only ever adds time, so a few fast runs in a row are believed at once."""
        self._ratios.append(ratio)
        if len(self._ratios) < _SETTLED_SAMPLES or max(self._ratios) > _CLEARLY_FASTER:
            return False
        self._scale *= max(self._ratios)
        self._ratios.clear()
        return True

    def is_measured(self, batch: int, width: int) -> bool:
        return (bucket(batch), width) in self._cells

    def is_settled(self, batch: int, width: int) -> bool:
        cell = self._cells.get((bucket(batch), width))
        return cell is not None and cell.samples >= _SETTLED_SAMPLES

    def seconds(self, batch: int, width: int = 1) -> float:
        """The measured time, a guess from shapes of similar size, or 0 before any measurement."""
        key = bucket(batch), width
        if key not in self._estimates:
            self._estimates[key] = self._estimate(*key) if self._cells else 0.0
        return self._estimates[key] * self._scale

    def _estimate(self, batch: int, width: int) -> float:
        cell = self._cells.get((batch, width))
        relative = self._guess(batch, width) if cell is None else cell.relative
        # A wider shape that seems cheaper is noise, and would make even useless drafts look worth a wait.
        for other in self._widths:
            if other > width and (wider := self._cells.get((batch, other))):
                relative = min(relative, wider.relative)
        return relative

    def _guess(self, batch: int, width: int) -> float:
        # Attention makes a row of a new sequence dearer than a row of a wider chain, so the same batch is
        # the better guide once two of its widths are known.
        points = {b * w: cell.relative for (b, w), cell in self._cells.items() if b == batch}
        if len(points) < 2:
            points = {b * w: cell.relative for (b, w), cell in self._cells.items()} | points
        rows = batch * width
        if rows in points:
            return points[rows]
        below = max((size for size in points if size < rows), default=None)
        above = min((size for size in points if size > rows), default=None)
        if below is not None and above is not None:
            return points[below] + (points[above] - points[below]) * (rows - below) / (above - below)
        edge = below or above or rows
        return points[edge] * (rows / edge) ** _growth(points, edge)


def _growth(points: dict[int, float], edge: int) -> float:
    """The exponent of cost in rows near the edge of what was measured. Hopeful, so that it gets tried."""
    distant = [size for size in points if abs(math.log2(size / edge)) >= 1]
    if not distant:
        return 0.15
    other = min(distant, key=lambda size: abs(math.log2(size / edge)))
    return min(max(math.log(points[other] / points[edge]) / math.log(other / edge), 0.05), 1.0)
