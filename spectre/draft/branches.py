"""The memory of the nodes that are off their trunks: a cell of KV for each, and rows for a step's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from spectre.draft import tuning
from spectre.draft.engine import Limits, Pool, own_slots


class _Owner(Protocol):
    cells: list[int]


class Branches:
    """All targets share it. It takes at most half of what would be spare without it, and is freed whole."""

    def __init__(
        self, pool: Pool, limits: Limits, spare_slots: Callable[[], int], make_room: Callable[[int], None]
    ) -> None:
        self._pool, self._limits, self._spare_slots, self._make_room = pool, limits, spare_slots, make_room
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
        spare = (self._spare_slots() - self.slots) // 2
        cells = (
            max(min(cells + page - 1, tuning.MOST_CELLS - self._cells, spare // (1 + bool(each))), 0)
            // page
            * page
        )
        spare_rows = (self._pool.spare_rows() - len(self.rows)) // 2
        rows = max(min(rows, spare_rows, (spare - cells) // each if each else rows), 0)
        if not (rows or (cells and self.rows)):
            return
        self._make_room(slots := cells + rows * each)
        if (opened := self._pool.grow_branches(rows, cells)) is not None:
            self.rows += opened
            self._free += range(self._cells, self._cells + cells)
            self.slots, self._cells = self.slots + slots, self._cells + cells
