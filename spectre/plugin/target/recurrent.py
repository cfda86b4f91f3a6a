"""Targets with recurrent layers, whose state cannot be rolled back by lowering a length.

A verify keeps a copy of the state after each position, and the accepted one is then committed.
"""

from __future__ import annotations

from typing import Any

import torch

from spectre.host import commit_mamba_states_after_verify, mamba_track_grid, prepare_mamba_track_for_verify


def plan_snapshots(batch: Any) -> None:
    """The prefix cache keeps a state at every multiple of an interval. A decode step copies it by itself."""
    prepare_mamba_track_for_verify(batch)
    if batch.forward_mode.is_decode() and batch.mamba_track_indices is not None:
        is_due = batch.seq_lens % mamba_track_grid(batch.tree_cache.page_size) == 0
        batch.mamba_track_mask = is_due & (batch.mamba_track_indices >= 0)


def commit_states(target_worker: Any, batch: Any, accepted: torch.Tensor, width: int) -> None:
    """It reads what the forward left on its attention backend, so that width's must be in use."""
    positions = torch.arange(len(accepted) * width, device=accepted.device).view(-1, width)
    commit_mamba_states_after_verify(target_worker, batch, accepted, positions, width)
