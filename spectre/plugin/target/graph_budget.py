"""Which graphs a target captures, and the memory that is set aside for them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from spectre.host import (
    get_default_attn_backend,
    get_spec,
    model_config_of,
    resolving_view,
    use_mla_backend,
)
from spectre.plugin.flags import settings_of
from spectre.settings import MAX_TREE_WIDTH, Settings

logger = logging.getLogger(__name__)

# SGLang's own allowance for each row of its largest graph: logits and activations.
_MB_PER_ROW = 2
# What a backend keeps for each width, per row and token of context. Paged ones keep next to nothing.
_INDEX_BYTES = {"triton": 8, "flashinfer": 4, "fa3": 3, "fa4": 3}
# SGLang captures a graph for each batch size up to this, and a verify graph is several times a decode's.
DEFAULT_RUNNING_REQUESTS = 256
# Up to about this many rows, a card's forward takes as long as reading the weights does.
TREE_ROWS = 128
_TREE_WIDTHS = (16, 32, MAX_TREE_WIDTH)
TREE_TOPK = 2  # Any above 1 makes SGLang build a backend for trees.
MASKING_BACKENDS = ("fa3", "flashinfer", "triton")


def widest_of(args: Any, settings: Settings) -> int:
    steps = args.speculative_num_steps
    return args.speculative_num_draft_tokens or (steps + 1 if steps else settings.default_width)


def captured_widths(widest: int, settings: Settings) -> list[int]:
    """Each needs graphs of its own, so `auto` gets only one between plain decoding and its cap."""
    return sorted({1, widest // 2 if settings.mode == "auto" else 1, widest})


def widest_tree(args: Any, settings: Settings) -> int:
    """The paper's modes have none, and a width from the operator holds for trees too. `args` are as given."""
    is_given = args.speculative_num_draft_tokens or args.speculative_num_steps
    return 0 if settings.mode != "auto" else widest_of(args, settings) if is_given else MAX_TREE_WIDTH


def captured_trees(widest: int) -> list[int]:
    return [width for width in _TREE_WIDTHS if width <= widest]


def is_building_trees() -> bool:
    return get_spec().speculative_eagle_topk == TREE_TOPK


def tree_batch_sizes(sizes: list[int], width: int) -> list[int]:
    return [size for size in sizes if size * width <= TREE_ROWS] or [1]


def make_room_for_tree_logits(runner: Any) -> None:
    """All graphs share one buffer, which SGLang sizes for the server's own width."""
    rows_of_chains = runner.max_decode_logits_rows
    runner.max_decode_logits_rows = lambda: max(rows_of_chains(), TREE_ROWS)


def batch_sizes(sizes: list[int], width: int, widths: list[int]) -> list[int]:
    """The narrowest verify serves every batch. A wider one stops at as many rows: it seldom pays beyond."""
    most_rows = sizes[-1] * widths[1]
    last = next((size for size in sizes if size * width >= most_rows), sizes[-1])
    return [size for size in sizes if size <= last]


def limit_wide_graphs(
    result: tuple[list[int], list[int]], runner: Any, captured_req_width: int = 1, **_: Any
) -> tuple[list[int], list[int]]:
    """SGLang sizes its logits buffer from this too."""
    settings = settings_of(runner.server_args)
    assert settings is not None
    widths = captured_widths(widest_of(runner.server_args, settings), settings)
    if is_building_trees():
        sizes = tree_batch_sizes(result[0], captured_req_width)
    else:
        sizes = batch_sizes(result[0], captured_req_width, widths)
    return sizes, [size for size in result[1] if size in sizes]


def list_plain_batch_sizes(original: Callable[..., list[int]], server_args: Any, max_bs: int) -> list[int]:
    """SGLang's list for speculation is half as long again, and we would capture it for every width."""
    if _target_settings(server_args) is not None:
        padding_off = resolving_view(server_args).disable_cuda_graph_padding
        server_args = SimpleNamespace(speculative_algorithm=None, disable_cuda_graph_padding=padding_off)
    return original(server_args, max_bs)


def reserve_for_widths(megabytes: float, server_args: Any) -> float:
    """SGLang reserves for one graph runner of one token a request."""
    settings, args = _target_settings(server_args), resolving_view(server_args)
    graphs = args.cuda_graph_config.decode
    if settings is None or graphs.backend == "disabled":
        return megabytes
    model, widths = model_config_of(server_args), captured_widths(widest_of(args, settings), settings)
    sizes = sorted({min(size, args.max_running_requests or DEFAULT_RUNNING_REQUESTS) for size in graphs.bs})
    rows = [batch_sizes(sizes, width, widths)[-1] * width for width in widths[1:]]
    # The backend is not chosen until after the memory.
    backend = args.attention_backend or get_default_attn_backend(
        server_args, use_mla_backend(server_args), model
    )
    trees = captured_trees(widest_tree(server_args, settings)) if backend in MASKING_BACKENDS else []
    rows += (tree_rows := [tree_batch_sizes(sizes, width)[-1] * width for width in trees])
    # A tree's mask has a byte more.
    indices = (sum(rows) * _INDEX_BYTES.get(backend, 0) + sum(tree_rows)) * model.context_len
    server_args._spectre_reserve_mb = _MB_PER_ROW * (max(rows) - sizes[-1]) + indices / 2**20
    return megabytes + server_args._spectre_reserve_mb


def log_reserve(scheduler: Any) -> None:
    """There is none with --mem-fraction-static, which leaves the room for graphs to the operator."""
    gigabytes = getattr(scheduler.server_args, "_spectre_reserve_mb", 0) / 1024
    tokens, pool = scheduler.max_total_num_tokens, scheduler.token_to_kv_pool_allocator.get_kvcache()
    if gigabytes and pool.mem_usage:
        logger.info(
            "SPECTRE set aside %.1f GB for verify graphs, which would hold about %d tokens of KV; "
            "the pool has %d. A lower --max-running-requests sets aside less",
            *(gigabytes, tokens * gigabytes / pool.mem_usage, tokens),
        )


def _target_settings(server_args: Any) -> Settings | None:
    """One process may resolve the arguments of several servers."""
    settings = settings_of(server_args)
    return settings if settings is not None and settings.role == "target" else None
