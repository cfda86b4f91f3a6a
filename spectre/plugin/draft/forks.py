"""Lays out the rows on which a step runs the nodes that are off their sequences' trunks."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
import torch

from spectre.draft.engine import own_slots
from spectre.draft.tuning import MOST_CELLS
from spectre.plugin.uploads import Uploads


class Forks:
    """Such a row is its sequence's own, and then its ancestors' cells. It is written anew for each step."""

    def __init__(self, table: torch.Tensor, page: int, copy: Callable[[torch.Tensor, torch.Tensor], None]):
        """`copy(into, source)` copies the KV of those slots."""
        self._table, self._page, self._copy = table, page, copy
        self._uploads = Uploads(table.device)
        # These are filled in place, since a step in flight may read them.
        self._cells = table.new_zeros(MOST_CELLS)
        self._pages = table.new_zeros((len(table), own_slots(page)))  # by row
        self._rows: list[int] = []
        self._slots: list[torch.Tensor] = []
        self._cell_count = self.held = 0  # The latter is all the slots.
        self._written: tuple[torch.Tensor, torch.Tensor] | None = None

    def add(self, rows: list[int], slots: torch.Tensor, cells: int) -> None:
        """The slots beyond the `cells` are the rows' own pages."""
        self._cells[self._cell_count : self._cell_count + cells] = slots[:cells]
        if len(slots) > cells:
            pages = slots[cells:].view(len(rows), -1).to(self._pages.dtype)
            self._pages[self._uploads.to_device(np.array(rows))] = pages
        self._rows += rows
        self._slots.append(slots)
        self._cell_count, self.held = self._cell_count + cells, self.held + len(slots)

    def clear(self) -> tuple[list[int], list[torch.Tensor]]:
        """Returns its rows and slots."""
        had, self._rows, self._slots, self._written = (self._rows, self._slots), [], [], None
        self._cell_count = self.held = 0
        return had

    def copy_cells(self, moves: list[tuple[int, int, int]]) -> None:
        rows, positions, cells = self._uploads.to_device(np.ascontiguousarray(np.array(moves).T))
        self._copy(self._table[rows, positions].long(), self._cells[cells].long())

    def lay_out(self, forks: list[tuple[int, int, int, tuple[int, ...]]]) -> None:
        """Before a step's forward, on its stream."""
        self._written = None
        if not forks:
            return
        *columns, paths = zip(*forks, strict=True)
        (rows, owners, positions), counts = np.array(columns), np.fromiter(map(len, paths), np.int64)
        cells = np.fromiter(itertools.chain.from_iterable(paths), np.int64)
        places = np.arange(len(cells)) + (positions + 1 - counts.cumsum()).repeat(counts)
        starts, parts = positions + 1 - counts, (rows, owners, rows.repeat(counts), places, cells)
        sent = self._uploads.to_device(np.concatenate(parts)).split_with_sizes([len(p) for p in parts])
        prefixes = self._table[:, : starts.max()]
        prefixes.index_copy_(0, sent[0], prefixes.index_select(0, sent[1]))
        self._table[sent[2], sent[3]] = self._cells[sent[4]]
        if self._page > 1:
            self._gather_into_pages(rows, starts // self._page * self._page, positions)

    def keep(self) -> None:
        """After that forward."""
        if self._written:
            self._copy(*self._written)

    def _gather_into_pages(self, rows: np.ndarray, starts: np.ndarray, positions: np.ndarray) -> None:
        """A backend reads whole pages, so all from the trunk's last one on is copied into the row's own."""
        forks, offsets = np.nonzero(np.arange(self._pages.shape[1]) <= (positions - starts)[:, None])
        places = np.array([rows[forks], offsets, starts[forks] + offsets])
        in_table, in_pages, columns = self._uploads.to_device(places)
        scattered, gathered = self._table[in_table, columns].long(), self._pages[in_table, in_pages]
        self._table[in_table, columns] = gathered
        self._copy(gathered.long(), scattered)
        last = self._uploads.to_device((positions + 1 - starts).cumsum() - 1)
        self._written = scattered[last], gathered[last].long()
