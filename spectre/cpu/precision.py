"""Keeps a model in one type. SGLang assumes in places that it is the checkpoint's, or bfloat16."""

import functools
from typing import Any

import torch

_HALVES = (torch.float16, torch.bfloat16)


def compute_in(model: Any, dtype: torch.dtype) -> None:
    """Call before the weights are loaded. What a model holds in float32 it does on purpose, so that stays."""
    for weight in model.parameters():
        if weight.dtype in _HALVES:
            weight.data = weight.data.to(dtype)
    for layer in model.modules():
        if getattr(layer, "params_dtype", None) in _HALVES:
            layer.params_dtype = dtype
    original = model.forward

    # SGLang calls `forward` itself, which skips torch's hooks.
    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if (embeddings := kwargs.get("input_embeds")) is not None:
            kwargs["input_embeds"] = embeddings.to(dtype)
        return original(*args, **kwargs)

    model.forward = forward
