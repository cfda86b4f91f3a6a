"""The noise that a target and its drafters share. It depends on a request's key, a position and a token."""

from __future__ import annotations

import torch

from spectre import host
from spectre.cpu import kernels

CONTENDERS = 64  # A drafter's likeliest tokens, which alone get noise.
# From 32 bits to a number strictly between -1 and 0, even after float32's rounding
_SCALE, _SHIFT = -(1 - 2.0**-23) * 2.0**-32, -(2.0**-33)


def exponential(
    keys: torch.Tensor, positions: torch.Tensor, vocab_size: int, tokens: torch.Tensor | None = None
) -> torch.Tensor:
    """Independent Exp(1) numbers for what follows each position: for its row of `tokens`, or for all tokens.

    The token with the greatest probability / number is an exact sample. Gumbel noise is -log(number).
    """
    if keys.device.type == "cpu":
        words = kernels.murmur_hash32(keys, positions, torch.arange(vocab_size) if tokens is None else tokens)
    else:
        columns = torch.arange(vocab_size, device=keys.device) if tokens is None else tokens.long().flatten()
        words = host.murmur_hash32(keys.contiguous(), positions.contiguous(), columns)
        if tokens is not None:  # The kernel gives every row the columns of all.
            own = words.view(torch.int32).view(len(keys), *tokens.shape).diagonal().T
            words = own.contiguous().view(torch.uint32)
    # Small numbers win, and log1p keeps all their bits.
    return words.float().mul_(_SCALE).add_(_SHIFT).log1p_().neg_()


def compile_hash(vocab_size: int, device: str | torch.device) -> None:
    """At the start, or a GPU would compile it in the middle of a reply. Triton tells these sizes apart."""
    for rows in (1, 2, 16):
        zeros = torch.zeros(rows, dtype=torch.int64, device=device)
        exponential(zeros, zeros, vocab_size)
        exponential(zeros, zeros, vocab_size, zeros.new_zeros(rows, CONTENDERS))
