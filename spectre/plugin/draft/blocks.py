"""The slots of the KV blocks that belong to no one row."""

from __future__ import annotations

import itertools

import numpy as np
import torch

from spectre.plugin.uploads import Uploads


class BlockSlots:
    """One table on the device, so that no slot is ever read on the host."""

    def __init__(self, like: torch.Tensor, pool_size: int, size: int) -> None:
        self.size = size
        self._table = like.new_zeros((pool_size // size, size))
        self._uploads = Uploads(like.device)
        self._handles = itertools.count()
        self._lines: dict[int, int] = {}  # by handle
        self._free_lines = list(range(len(self._table)))

    @property
    def held(self) -> int:
        return len(self._lines) * self.size

    def name(self, count: int) -> list[int]:
        """Handles that hold nothing until they are written."""
        return list(itertools.islice(self._handles, count))

    def write(self, handles: list[int], slots: torch.Tensor) -> None:
        self._lines.update((handle, self._free_lines.pop()) for handle in handles)
        self._table[self._lines_of(handles)] = slots.view(-1, self.size)

    def read(self, handles: list[int]) -> torch.Tensor:
        return self._table[self._lines_of(handles)].flatten()

    def take(self, handles: list[int]) -> list[torch.Tensor]:
        """Removes those that hold slots, and returns these."""
        known = [handle for handle in handles if handle in self._lines]
        slots = [self.read(known)] if known else []
        self._free_lines += map(self._lines.pop, known)
        return slots

    def clear(self) -> None:
        self._free_lines += self._lines.values()
        self._lines.clear()

    def _lines_of(self, handles: list[int]) -> torch.Tensor:
        return self._uploads.to_device(np.array([self._lines[handle] for handle in handles], dtype=np.int64))
