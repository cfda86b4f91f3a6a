"""Samples every position of a verify with SGLang's own sampler, and accepts while sample equals draft.

What comes before the sampler differs by SGLang's version: see `ChainSampler` in the host's tables.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from spectre.plugin.target.keyed_draw import sample_from_probs

PER_REQUEST = ("temperatures", "top_ps", "top_ks", "min_ps")


def for_every_position(info: Any, width: int, fields: Iterable[str]) -> Any:
    """A copy in which each position is a request of its own, as far as the sampler reads `fields`."""
    info = copy.copy(info)
    info.grammars = None
    if info.sampling_mask_batch_indices is not None:
        info.sampling_mask_batch_indices = info.sampling_mask_batch_indices * width
    for name in fields if width > 1 else ():
        if (value := getattr(info, name)) is not None:
            setattr(info, name, value.repeat_interleave(width, dim=0))
    return info


def draw(
    sampler: Any, batch: Any, output: Any, info: Any, positions: torch.Tensor, width: int
) -> torch.Tensor:
    """Returns [batch, width] samples."""
    top_counts = token_lists = None
    if batch.return_logprob:
        top_counts = [count for count in batch.top_logprobs_nums for _ in range(width)]
        token_lists = [tokens for tokens in batch.token_ids_logprobs for _ in range(width)]
    if width > 1 and batch.has_grammar:
        # After a wrong draft no token may be left, and a sampler would raise. Such a row is never used.
        logits = output.next_token_logits
        logits[:, 0].masked_fill_(logits.amax(dim=1).isneginf(), 0)
    with _drawing_by_keys(sampler, batch.reqs):
        sampled = sampler(output, info, batch.return_logprob, top_counts, token_lists, positions)
    if batch.return_logprob:
        output.next_token_logprobs = output.next_token_logprobs.view(-1, width)
    return sampled.view(-1, width).to(torch.int64)


def sharing_noise(runner: Any, batch: Any) -> contextlib.AbstractContextManager[None]:
    """Around a prefill, for which SGLang calls its sampler itself."""
    return _drawing_by_keys(runner.sampler, batch.reqs)


@contextlib.contextmanager
def _drawing_by_keys(sampler: Any, reqs: list[Any]) -> Iterator[None]:
    """A greedy batch never gets as far as this method."""
    own = vars(sampler)
    own["_sample_from_probs"] = functools.partial(sample_from_probs, sampler._sample_from_probs, reqs)
    try:
        yield
    finally:
        del own["_sample_from_probs"]
