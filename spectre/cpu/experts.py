"""SGLang's torch version of a layer of experts, for a rank that holds only some of them."""

from collections.abc import Callable
from typing import Any

import torch


def run_own(original: Callable[..., Any], layer: Any, x: torch.Tensor, chosen: Any, config: Any) -> Any:
    """Another rank's expert is numbered -1, as is that of padding. Each other choice becomes a row."""
    weights, experts, _ = chosen
    is_own, output = experts >= 0, torch.zeros_like(x)
    if not is_own.any():
        return output
    rows = is_own.nonzero()[:, 0]
    own = original(layer, x[rows], (weights[is_own][:, None], experts[is_own][:, None], None), config)
    return output.index_add_(0, rows, own)
