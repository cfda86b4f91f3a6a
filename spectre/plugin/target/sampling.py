"""Samples every position of a verify with SGLang's own sampler, and accepts while sample equals draft."""

from __future__ import annotations

import copy
from typing import Any

import torch

from spectre.host import GrammarMask, apply_custom_logit_processor, generate_token_bitmask
from spectre.plugin.target.verify import NO_DRAFT

_PER_REQUEST = ("temperatures", "top_ps", "top_ks", "min_ps", "sampling_seed")


def count_run(sampled: torch.Tensor, drafts: torch.Tensor) -> torch.Tensor:
    """Each request's tokens, through the first that differs from its draft. The last always does."""
    return (sampled == drafts).min(dim=1).indices + 1


def build_grammar_mask(batch: Any, candidates: torch.Tensor) -> GrammarMask | None:
    """The tokens that each grammar allows after each prefix of its chain. `candidates` is on the host."""
    width = candidates.shape[1]
    following = torch.full_like(candidates, -1)
    following[:, :-1] = torch.where(candidates[:, 1:] != NO_DRAFT, torch.arange(1, width), -1)
    siblings = torch.full_like(candidates, -1)
    mask, grammar = generate_token_bitmask(
        batch.reqs, following, siblings, candidates, batch.sampling_info.vocab_size
    )
    return None if mask is None else GrammarMask(grammar, grammar.move_vocab_mask(mask, batch.device))


def sample_chain(
    sampler: Any, batch: Any, output: Any, positions: torch.Tensor, width: int, mask: GrammarMask | None
) -> torch.Tensor:
    """Returns [batch, width] samples. After penalties, these are plain decoding's steps, in its order."""
    info, logits = batch.sampling_info, output.next_token_logits
    if mask is not None:
        mask.apply(logits)
    if info.logit_bias is not None:
        logits.unflatten(0, (-1, width)).add_(info.logit_bias[:, None])
    if info.has_custom_logit_processor:
        # It holds for one position only, so its requests are given no drafts.
        apply_custom_logit_processor(logits[::width], info)
    info = copy.copy(info)
    info.has_custom_logit_processor, info.grammars = False, None
    if info.sampling_mask_batch_indices is not None:
        info.sampling_mask_batch_indices = info.sampling_mask_batch_indices * width
    if width > 1 and not info.is_all_greedy:
        for name in _PER_REQUEST:
            if (value := getattr(info, name)) is not None:
                setattr(info, name, value.repeat_interleave(width, dim=0))
    top_counts = token_lists = None
    if batch.return_logprob:
        top_counts = [count for count in batch.top_logprobs_nums for _ in range(width)]
        token_lists = [tokens for tokens in batch.token_ids_logprobs for _ in range(width)]
    sampled = sampler(output, info, batch.return_logprob, top_counts, token_lists, positions)
    if batch.return_logprob:
        output.next_token_logprobs = output.next_token_logprobs.view(-1, width)
    return sampled.view(-1, width).to(torch.int64)
