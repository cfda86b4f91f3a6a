"""Replaces the last step of SGLang's sampler, the draw itself, for requests that have a key.

Their tokens depend on the key and the target's distribution alone, so a drafter with the key can aim at them.
"""

from __future__ import annotations

import copy
import functools
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from spectre.host import CUSTOM_SAMPLERS, get_exec, get_parallel
from spectre.plugin import noise
from spectre.plugin.uploads import Uploads

NO_KEY = 0
_BLOCK_ROWS = 128  # The noise takes twice the memory of its rows' logits, and no pool has left room for all.


def fresh_key() -> int:
    """Not from the server's seed: its replicas would then give equal replies to equal prompts."""
    return 1 + secrets.randbelow(2**53 - 1)


def give_key(req: Any) -> int:
    """On rank 0, before the request's first draw. A retraction keeps it."""
    if not hasattr(req, "_spectre_key"):
        params = req.sampling_params
        is_ours = params.top_k > 1 and params.sampling_seed is None and _is_draw_replaceable()
        req._spectre_key = fresh_key() if is_ours else NO_KEY
    return req._spectre_key


def sample_from_probs(
    stock: Callable[..., Any],
    reqs: list[Any],
    probs: torch.Tensor,
    info: Any,
    positions: torch.Tensor,
    is_unfiltered: bool,
) -> tuple[torch.Tensor, Any]:
    """As `stock`: the tokens, and what sampling masks are made from. Each request has as many rows."""
    keys = _agreed_keys(reqs)
    if not any(keys):
        return stock(probs, info, positions, is_unfiltered)
    on_device, rows = _for_every_row(keys, len(probs) // len(reqs), probs.device)
    weights, ids, theirs, masks = probs, None, None, None
    if not is_unfiltered:
        weights, ids, theirs = _filter(stock, reqs, probs, info, positions, rows)
    winners = []
    for start in range(0, len(probs), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        race = noise.exponential(
            on_device[block], positions[block], probs.shape[1], ids if ids is None else ids[block]
        )
        winners.append(torch.div(weights[block], race, out=race).argmax(dim=1))
    tokens = torch.cat(winners)
    tokens = (tokens if ids is None else ids.gather(1, tokens[:, None]).view(-1)).int()
    if all(keys):
        return tokens, None
    # A request that wants masks has no key.
    if theirs is None or info.sampling_mask_batch_indices is not None:
        theirs, masks = stock(probs, info, positions, is_unfiltered)
    return torch.where(on_device != NO_KEY, tokens, theirs.int()), masks


def _filter(
    stock: Callable[..., Any],
    reqs: list[Any],
    probs: torch.Tensor,
    info: Any,
    positions: torch.Tensor,
    rows: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """The weights that top-k, top-p and min-p leave, their tokens unless in order, and SGLang's own samples.

    Backends and versions differ in their order and their ties, so we ask for every row's sampling mask.
    """
    info, best = copy.copy(info), None
    info.sampling_mask_batch_indices = rows
    if get_exec().kernel.sampling_backend == "pytorch":
        # Its own way round a full sort, which it does not take for masks or seeds
        most = max(req.sampling_params.top_k for req in reqs)
        if most < probs.shape[1] and all(req.sampling_params.sampling_seed is None for req in reqs):
            probs, best = probs.topk(int(most))
    samples, kept = stock(probs, info, positions, False)
    if best is None:
        return kept.weights, kept.token_ids, samples
    return kept.weights, best.gather(1, kept.token_ids.long()), best.gather(1, samples.long()[:, None])[:, 0]


def _is_draw_replaceable() -> bool:
    backend = get_exec().kernel.sampling_backend
    is_known = backend in ("flashinfer", "pytorch") and backend not in CUSTOM_SAMPLERS
    return is_known and not get_exec().deterministic.enable_deterministic_inference


def _agreed_keys(reqs: list[Any]) -> tuple[int, ...]:
    """Every rank needs the role's: under a grammar SGLang takes the least of the ranks' samples."""
    try:
        return tuple([req._spectre_agreed_key for req in reqs])
    except AttributeError:
        keys = torch.tensor([getattr(req, "_spectre_key", NO_KEY) for req in reqs])
    if (group := get_parallel().attn_tp_group).world_size > 1:
        torch.distributed.broadcast(keys, group.ranks[0], group.cpu_group)
    for req, key in zip(reqs, keys.tolist(), strict=True):
        req._spectre_key = req._spectre_agreed_key = key
    return tuple(keys.tolist())


@functools.lru_cache(maxsize=16)
def _for_every_row(keys: tuple[int, ...], width: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Its key and its index. Most rounds have the batch of the last one."""
    repeated = np.array(keys, dtype=np.int64).repeat(width)
    return Uploads(device).to_device(repeated), torch.arange(len(repeated), device=device)
