"""The memory of the nodes that are off their trunks: a cell of KV for each, and rows for a step's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from spectre.draft import tuning
from spectre.draft.engine import Limits, Pool, own_slots


class _Owner(Protocol):
    cells: list[int]


class Branches:
    """All targets share it. It grows into at most half of what is spare, and is freed whole."""

    def __init__(self, pool: Pool, limits: Limits, make_room: Callable[[int], int]) -> None:
        """`make_room(slots)` frees idle memory for up to so many, and returns how many the share has left."""
        self._pool, self._limits, self._make_room = pool, limits, make_room
        self.rows: list[int] = []
        self.slots = self._cells = 0
        self._free: list[int] = []

    def reserve(self, rows_taken: int, count: int) -> int:
        """Returns how many more nodes, up to `count`, can run in a step that has `rows_taken` already."""
        if len(self.rows) < rows_taken + count or len(self._free) < count:
            self._grow(rows_taken + count - len(self.rows), tuning.STEPS_OF_CELLS * count - len(self._free))
        return min(count, len(self.rows) - rows_taken, len(self._free))

    def take(self, owner: _Owner) -> int:
        owner.cells.append(cell := self._free.pop())
        return cell

    def keep(self, owner: _Owner, cells: list[int]) -> None:
        """Frees its other cells."""
        if len(cells) < len(owner.cells):
            self._free += set(owner.cells).difference(cells)
            owner.cells = cells

    def release(self) -> None:
        """No node has a cell any more."""
        if self.rows or self.slots:
            self._pool.free_branches()
        self.rows, self._free, self.slots, self._cells = [], [], 0, 0

    def _grow(self, rows: int, cells: int) -> None:
        page, each = self._limits.page, own_slots(self._limits.page)
        spare = self._make_room(0) // 2
        cells = max(min(cells + page - 1, tuning.MOST_CELLS - self._cells, spare // 2), 0) // page * page
        rows = max(min(rows, self._pool.spare_rows() // 2, (spare - cells) // each if each else rows), 0)
        if not (rows or (cells and self.rows)):
            return
        self._make_room(slots := cells + rows * each)
        if (opened := self._pool.grow_branches(rows, cells)) is not None:
            self.rows += opened
            self._free += range(self._cells, self._cells + cells)
            self.slots, self._cells = self.slots + slots, self._cells + cells
