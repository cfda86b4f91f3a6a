"""Gives back what SGLang withholds from speculative servers, for reasons that do not hold for ours."""

from __future__ import annotations

from typing import Any

from spectre.host import Req


def allow_prefill_only() -> None:
    """Otherwise a request for no tokens samples one, and returns its logprob. A property cannot be hooked."""
    Req.is_prefill_only = property(lambda req: req.sampling_params.max_new_tokens == 0)


def allow_sampling_masks(_refuse: Any, *args: Any, **kwargs: Any) -> None:
    """Such a request gets no drafts, so SGLang's own sampler gives its one mask a round."""


def allow_seeds(has_seed: Any, top_ks: Any) -> bool:
    """SGLang 1.0 cannot draw its own drafts with a seed. Ours are greedy."""
    return bool((has_seed & (top_ks > 1)).any())
