"""LoRA on a target. Its drafter stays unadapted, which can only lower acceptance."""

from __future__ import annotations

from typing import Any

# Where SGLang's LoRA backends keep the tensors that decode graphs read. Each has one or two of these.
_GRAPH_RECORDS = ("cuda_graph_batch_info", "cuda_graph_sgemm_batch_info", "decode_cuda_graph_batch_info")


def allow_adapters(server_args: Any) -> None:
    """SGLang admits algorithms by name, and all that it asks of them is one width for a whole batch."""


def keep_expert_buffers(manager: Any) -> None:
    """Each width's capture would shrink them to its own size, under the graphs of the widths before."""
    if manager is not None:
        manager.lora_backend._moe_cg_buffer_max_bs = None


def graph_records(manager: Any) -> list[tuple[Any, str]]:
    """The (owner, name) of all that a width's capture replaces."""
    if manager is None:
        return []
    places = [(manager, "max_bs_in_decode_cuda_graph"), *((manager.lora_backend, n) for n in _GRAPH_RECORDS)]
    return [(owner, name) for owner, name in places if hasattr(owner, name)]
