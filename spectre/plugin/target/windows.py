"""Sliding windows on the Triton backend, whose decode step sees one token fewer than its other forwards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spectre.host import get_exec
from spectre.plugin.validation import backend_of


def verify_as_decoded(
    original: Callable[..., Any],
    backend: Any,
    q: Any,
    k: Any,
    v: Any,
    layer: Any,
    forward_batch: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """With a wider window than a decode step, a reply would depend on which rounds had drafts."""
    window = layer.sliding_window_size
    if (window or 0) > 1 and forward_batch.forward_mode.is_target_verify() and _decodes_with_triton():
        layer.sliding_window_size = window - 1
    try:
        return original(backend, q, k, v, layer, forward_batch, *args, **kwargs)
    finally:
        layer.sliding_window_size = window


def _decodes_with_triton() -> bool:
    return backend_of(get_exec().kernel, "decode") == "triton"
