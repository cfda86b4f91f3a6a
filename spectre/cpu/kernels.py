"""Torch and NumPy versions of the kernels that SGLang has only for accelerators."""

import numpy as np
import torch
from numpy.typing import NDArray

_Words = NDArray[np.uint32]


def assign_request_slots(
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    start_offset: torch.Tensor,
    end_offset: torch.Tensor,
    out_cache_loc: torch.Tensor,
    batch_size: int,
) -> None:
    """Deal `out_cache_loc` out in order, each request taking its positions from start to end."""
    starts = start_offset[:batch_size].long()
    counts = end_offset[:batch_size].long() - starts
    owner = torch.repeat_interleave(counts)
    taken_before = counts.cumsum(0) - counts
    positions = torch.arange(len(owner)) + (starts - taken_before)[owner]
    req_to_token[req_pool_indices[owner], positions] = out_cache_loc[: len(owner)].to(req_to_token.dtype)


def murmur_hash32(seed: torch.Tensor, positions: torch.Tensor, col_indices: torch.Tensor) -> torch.Tensor:
    """MurmurHash3 of each (64-bit seed, position, column), as a [rows, columns] uint32 tensor.

    Unlike SGLang's, it also takes other columns for each row.
    """
    # NumPy, because torch has no arithmetic on unsigned 32-bit integers.
    seeds = seed.numpy().astype(np.uint64)[:, None]
    blocks = (seeds, seeds >> np.uint64(32), positions.numpy()[:, None], col_indices.numpy())
    state: _Words = np.zeros((1, 1), np.uint32)
    for block in blocks:
        scrambled = _rotate(block.astype(np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
        state = _rotate(state ^ scrambled, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(4 * len(blocks))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ (state >> np.uint32(shift))) * np.uint32(factor)
    return torch.from_numpy(state ^ (state >> np.uint32(16)))


def _rotate(words: _Words, bits: int) -> _Words:
    return (words << np.uint32(bits)) | (words >> np.uint32(32 - bits))
