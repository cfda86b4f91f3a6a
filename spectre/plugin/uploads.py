"""Copies of host arrays on the device, made without waiting for it."""

from __future__ import annotations

import numpy as np
import torch

from spectre.host import is_pin_memory_available


class Uploads:
    def __init__(self, device: str | torch.device) -> None:
        self._device = torch.device(device)
        self._pinned = is_pin_memory_available(self._device.type)

    def to_device(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self._pinned else tensor).to(self._device, non_blocking=True)


def aligned_rows(rows: int, length: int) -> np.ndarray:
    """Zeros whose every row starts on 16 bytes. Triton would compile its copy anew for one that did not."""
    return np.zeros((rows, length + length % 2), dtype=np.int64)
