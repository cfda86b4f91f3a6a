"""The inputs of a round's forward, for serving, warm-up and graph capture."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from spectre.host import (
    CaptureHiddenMode,
    DFlashVerifyInput,
    ForwardMode,
    get_alloc_page_size,
    get_alloc_reserve_per_decode,
)
from spectre.plugin.target.graph_budget import TREE_TOPK, is_building_trees
from spectre.plugin.target.trees import NO_DRAFT, Trees, offsets
from spectre.plugin.uploads import Uploads


class ChainInput(DFlashVerifyInput):
    """A causal chain per request, which FlashInfer, FA3 and Triton verify without a mask."""

    tree_topk = 1
    trees: Trees | None = None

    def __init__(
        self,
        width: int,
        tokens: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
        layout: Any = None,
    ) -> None:
        super().__init__(
            tokens, positions, width, capture_hidden_mode=CaptureHiddenMode.NULL, ragged_verify_layout=layout
        )


class TreeInput(ChainInput):
    """A tree per request. The GPU backends read `custom_mask`, and the CPU's reads `trees` and the layout.

    Row i of request b has the slot of position `seq_lens[b] + i`, and sees the request's earlier tokens and
    the rows j with `trees.ancestors[b, i, j]`. That and `trees.parents` are on the host, and leave out a
    graph's empty places. A captured forward keeps the capture's input, which has no `trees`: a backend gets
    each replay's own as `forward_batch.spec_info` in `init_forward_metadata_out_graph`.
    """

    tree_topk = -1  # SGLang's word for a tree of no fixed shape

    def __init__(self, width: int, mask: torch.Tensor | None, trees: Trees | None = None, *rows: Any) -> None:
        super().__init__(width, *rows)
        self.custom_mask, self.trees, self.topk = mask, trees, TREE_TOPK


def lay_out(candidates: np.ndarray) -> np.ndarray:
    """The tokens to feed, and the draft that each one's sample must equal, as one array for one transfer."""
    planes = np.empty((2, *candidates.shape), dtype=np.int64)
    np.maximum(candidates, 0, out=planes[0])
    planes[1, :, :-1], planes[1, :, -1] = candidates[:, 1:], NO_DRAFT
    return planes


def prepare_verify(batch: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Turns a decode batch into a verify of `tokens[:, 1:]`, and returns the positions.

    The last token comes from the device, so no slip in our own history could change a reply.
    """
    width, (positions, slots) = tokens.shape[1], _place(batch, tokens)
    turn_into_verify(batch, ChainInput(width, tokens.view(-1), positions), slots, width)
    return positions


def prepare_trees(batch: Any, candidates: np.ndarray, trees: Trees, cells: int, uploads: Uploads) -> None:
    """The same for trees. Only the device knows the lengths, so `cells` is more than their mask needs."""
    width = candidates.shape[1]
    tokens, depths = uploads.to_device(np.stack((np.maximum(candidates, 0), trees.depths))).unbind()
    (_, slots), positions = _place(batch, tokens), batch.seq_lens[:, None] + depths
    rows = TreeInput(width, trees.mask(batch.seq_lens, cells), trees, tokens.view(-1), positions.view(-1))
    turn_into_verify(batch, rows, slots, width)


def _place(batch: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Fills in the last tokens, and returns each row's place in its request and its slot."""
    tokens[:, 0] = batch.spec_info.bonus_tokens
    columns = batch.seq_lens[:, None] + offsets(0, tokens.shape[1], tokens.device)
    slots = batch.req_to_token_pool.req_to_token[batch.req_pool_indices[:, None], columns]
    return columns.view(-1), slots.view(-1)


def turn_into_verify(batch: Any, chains: ChainInput, slots: torch.Tensor, fed: int | np.ndarray) -> None:
    batch.out_cache_loc = slots.to(torch.int64)
    batch.input_ids, batch.spec_info = chains.draft_token, chains
    batch.forward_mode = ForwardMode.TARGET_VERIFY
    if batch.seq_lens_cpu is not None:
        # FlashInfer plans from host lengths that include the chain, and widens the device's itself.
        lengths = batch.seq_lens_cpu.numpy() + fed
        batch.seq_lens_cpu, batch.seq_lens_sum = torch.from_numpy(lengths), int(lengths.sum())


def prepare_decode(batch: Any) -> torch.Tensor:
    """Turns the batch into the very decode step that a plain server would run, and returns the positions."""
    positions = batch.seq_lens
    # They are unknown only just after a round with drafts, so this waits for the device at most once.
    lengths = (positions.cpu() if batch.seq_lens_cpu is None else batch.seq_lens_cpu) + 1
    batch.out_cache_loc = batch.req_to_token_pool.req_to_token[batch.req_pool_indices, positions].long()
    batch.input_ids, batch.spec_info = batch.spec_info.bonus_tokens, None
    batch.seq_lens = batch.orig_seq_lens = positions + 1
    batch.seq_lens_cpu, batch.seq_lens_sum = lengths, int(lengths.sum())
    return positions


def pass_on_layout(cls: type, batch: Any, *args: Any, **options: Any) -> tuple[tuple[Any, ...], Any] | None:
    """For a host whose backends read the layout from the forward, which its own workers build themselves."""
    if not isinstance(batch.spec_info, ChainInput):
        return None
    return (cls, batch, *args), {**options, "ragged_verify_layout": batch.spec_info.ragged_verify_layout}


def forget_idle_input(forward_batch: Any, *args: Any, **kwargs: Any) -> None:
    """Once it has run. SGLang would take it to have hidden states, as its own algorithms' verifies do."""
    if not forward_batch._original_batch_size:
        forward_batch.spec_info = None


def input_for_capture(_result: Any, graph_runner: Any, num_tokens: int, **given: Any) -> ChainInput | None:
    width = graph_runner.captured_req_width
    if is_building_trees():
        return TreeInput(width, graph_runner.buffers.custom_mask)
    layout = given.get("ragged_verify_layout") or graph_runner._capture_ragged_verify_layout(num_tokens)
    return ChainInput(width, layout=layout) if width > 1 else None


def input_for_warm_up(
    _result: Any, spec_algorithm: Any, custom_mask: Any, num_tokens_per_req: int, *args: Any, **kwargs: Any
) -> ChainInput:
    width = num_tokens_per_req
    return TreeInput(width, custom_mask) if is_building_trees() else ChainInput(width)


def widen_rows(extra: int) -> int:
    """SGLang reserves two widths ahead, but leaves room for only one past the end of the context."""
    return max(extra, get_alloc_reserve_per_decode() + get_alloc_page_size())


def count_run(sampled: torch.Tensor, drafts: torch.Tensor) -> torch.Tensor:
    """Each request's tokens, through the first that differs from its draft. The last always does."""
    return (sampled == drafts).min(dim=1).indices + 1
