"""A round whose drafts are trees: what each row sees, and the path that the samples take through them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from spectre.plugin.uploads import Uploads

NO_DRAFT = -1  # No sample equals it, so padding is never accepted.
_BITS = np.uint64(1) << np.arange(64, dtype=np.uint64)


class Trees:
    """One for each request, all [batch, width]. Column 0 is its root, and padding hangs from that.

    `parents`, `depths` and `ancestors` are on the host. `ancestors[b, i, j]` says that j is i or above it.
    """

    def __init__(self, candidates: np.ndarray, parents: np.ndarray, uploads: Uploads) -> None:
        size, width = candidates.shape
        self._candidates, self._uploads = candidates, uploads
        self.parents = np.minimum(parents, chain_parents(width))
        # A bit for each ancestor. Every step doubles how far up they are known.
        bits, jumps = np.tile(_BITS[:width], size), (self.parents + width * np.arange(size)[:, None]).ravel()
        for _ in range((width - 1).bit_length()):
            bits |= bits[jumps]
            jumps = jumps[jumps]
        flags = np.unpackbits(bits.view(np.uint8).reshape(size, width, 8), 2, width, "little")
        self.ancestors, self.depths = flags.view(np.bool_), flags.sum(axis=2, dtype=np.int64) - 1

    @functools.cached_property
    def ancestors_on_device(self) -> torch.Tensor:
        return self._uploads.to_device(self.ancestors)

    def mask(self, lengths: torch.Tensor, cells: int) -> torch.Tensor:
        """SGLang's full mask. Each row has a flag for every token of its request, and then the columns'."""
        size, width = self.parents.shape
        ends = (lengths + width)[:, None].expand(size, width).reshape(-1).cumsum(0).view(size, width, 1)
        mask = torch.ones(cells, dtype=torch.bool, device=lengths.device)
        return mask.index_put_((ends + offsets(-width, 0, lengths.device),), self.ancestors_on_device)

    def follow(self, sampled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The columns with the accepted path moved to the front, and that path's length."""
        # Equal siblings would both pass, and a drafter must not be able to change a reply.
        edges = self._candidates * self.parents.shape[1] + self.parents
        is_repeat = np.tril(edges[:, 1:, None] == edges[:, None, 1:], -1).any(axis=2)
        planes = np.stack((self.parents[:, 1:], np.where(is_repeat, NO_DRAFT, self._candidates[:, 1:])))
        parents, drafts = self._uploads.to_device(planes).unbind()
        is_wrong = sampled.gather(1, parents) != drafts
        is_off_path = (self.ancestors_on_device[:, :, 1:] & is_wrong[:, None]).any(dim=2)
        counts, columns = (~is_off_path).sum(dim=1), offsets(0, sampled.shape[1], sampled.device)
        path = is_off_path.to(torch.uint8).argsort(dim=1, stable=True)
        return torch.where(columns < counts[:, None], path, columns), counts

    def links_on_device(self) -> tuple[torch.Tensor, ...]:
        """With the padding, since SGLang's kernels are only ever given whole trees."""
        return self._uploads.to_device(links(self.parents, np.ones_like(self.parents, np.bool_))).unbind()


@functools.cache
def offsets(start: int, stop: int, device: torch.device) -> torch.Tensor:
    return torch.arange(start, stop, device=device)


@functools.cache
def chain_parents(width: int) -> np.ndarray:
    return np.maximum(np.arange(width) - 1, 0)


def links(parents: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """Each node's first child and its next sibling, or -1."""
    columns = np.arange(is_real.shape[1])
    is_later = (columns > columns[:, None]) & is_real[:, None]
    is_child = parents[..., None, :] == columns[:, None]
    is_sibling = (parents[..., None, :] == parents[..., None]) & (columns[:, None] > 0)
    related = np.stack((is_later & is_child, is_later & is_sibling))
    return np.where(related.any(axis=3), related.argmax(axis=3), -1)


def on_the_host(candidates: np.ndarray, trees: Trees | None) -> tuple[torch.Tensor, ...]:
    """Chains or trees as SGLang walks them for a grammar: each node's child, its sibling and its token."""
    parents = chain_parents(candidates.shape[1]) if trees is None else trees.parents
    return *torch.from_numpy(links(parents, candidates != NO_DRAFT)), torch.from_numpy(candidates)


def move_path(pool: Any, slots: torch.Tensor, path: torch.Tensor, may_read: bool) -> None:
    """Puts the accepted tokens' KV where a chain would have left it. Both tensors are [batch, width]."""
    sources, targets = slots.gather(1, path).view(-1), slots.view(-1)
    if may_read:
        is_moved = sources != targets
        sources, targets = sources[is_moved], targets[is_moved]
    pool.move_kv_cache(targets, sources)
