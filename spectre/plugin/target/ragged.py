"""A verify that runs each request's own length, in SGLang's compact layout."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch.nn.functional import pad

from spectre.host import RaggedVerifyLayout
from spectre.plugin.target.trees import NO_DRAFT, Trees
from spectre.plugin.target.verify import ChainInput, TreeInput, lay_out, turn_into_verify
from spectre.plugin.uploads import Uploads


class Packing(NamedTuple):
    """The rows of a forward, request after request. Each has one item a row, unless it says otherwise."""

    tokens: Any
    owners: Any  # the row's request
    offsets: Any  # its place in that request's candidates
    bounds: Any  # one a request and one more: where its rows begin
    spread: Any  # one a candidate: its row, or for padding its request's last
    drafts: Any  # one a candidate: the draft that its sample must equal


def pack(candidates: np.ndarray, spare: int, widest: int) -> Packing:
    """Up to `spare` more rows become padding, of the first requests that have room.

    SGLang would add a graph's spare rows to the last request, past the KV that it has reserved.
    """
    size, width = candidates.shape
    tokens, drafts = lay_out(candidates)
    real = (candidates != NO_DRAFT).sum(axis=1)
    bounds = np.zeros(size + 1, dtype=np.int64)
    bounds[1:] = real.cumsum() + np.minimum((widest - real).cumsum(), spare)
    owners = np.arange(size).repeat(bounds[1:] - bounds[:-1])
    offsets = np.arange(bounds[-1]) - bounds[owners]
    spread = bounds[:-1, None] + np.minimum(np.arange(width), real[:, None] - 1)
    fed_tokens = tokens[owners, np.minimum(offsets, width - 1)]
    return Packing(fed_tokens, owners, offsets, bounds, spread.ravel(), drafts.ravel())


def prepare_ragged(
    batch: Any, packing: Packing, rows: int, widest: int, uploads: Uploads, trees: Trees | None = None
) -> Packing:
    """Turns a decode batch into a verify of `rows` rows, and returns the packing on the device."""
    sent = Packing(
        *uploads.to_device(np.concatenate(packing)).split_with_sizes([len(part) for part in packing])
    )
    lengths, tokens = packing.bounds[1:] - packing.bounds[:-1], sent.tokens
    tokens.index_copy_(0, sent.bounds[:-1], batch.spec_info.bonus_tokens)
    positions = batch.seq_lens.index_select(0, sent.owners) + sent.offsets
    slots = batch.req_to_token_pool.req_to_token[
        batch.req_pool_indices.index_select(0, sent.owners), positions
    ]
    if trees is not None:
        positions += uploads.to_device(trees.depths[packing.owners, packing.offsets] - packing.offsets)
    if ghosts := rows - len(tokens):
        # They belong to the graph's empty places, and write to slot 0, which nobody reads.
        tokens, positions, slots = (pad(part, (0, ghosts)) for part in (tokens, positions, slots))
    bounds = sent.bounds.int()
    layout = RaggedVerifyLayout(
        verify_lens=bounds.diff(),
        graph_num_tokens=rows,
        extend_start_loc=bounds[:-1],
        qo_indptr_device=bounds,
        verify_lens_cpu=lengths.tolist(),
        total_verify_tokens=rows - ghosts,
    )
    fed = tokens, positions, layout
    verify = ChainInput(widest, *fed) if trees is None else TreeInput(widest, None, trees, *fed)
    turn_into_verify(batch, verify, slots, lengths)
    return sent
