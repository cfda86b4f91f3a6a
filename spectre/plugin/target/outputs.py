"""What a forward gives for each token beside its logits, put where SGLang looks for it.

| Output | SGLang finds a token's by | So |
|---|---|---|
| Hidden states | Request times width, plus offset | A ragged forward's are spread out with its logits. |
| Logprobs and sampling masks | The same | The sampler makes them from the spread logits. |
| Routed experts, indexer top-k, weight versions | Its KV slot | Any layout is right, if it has room. |
| `customized_info` | Its request alone | A model that gives any gets no drafts. |
"""

from __future__ import annotations

import logging
from typing import Any

import torch

logger = logging.getLogger(__name__)

_CUSTOMIZED = "speculation, since the model returns customized_info, which has no place for several tokens"


def keep_hidden_states(output: Any, spread: torch.Tensor | None) -> None:
    """A copy either way, since a graph's own may be overwritten by the next round before SGLang reads it."""
    if (states := output.hidden_states) is not None:
        output.hidden_states = states.clone() if spread is None else states.index_select(0, spread)


def make_room_for_routed_experts(runner: Any, widest: int) -> None:
    """SGLang 0.5 sizes their buffer for a row a request, or a prefill's chunk, and a verify may have more."""
    build = runner.init_routed_experts_capturer

    def build_for_verifies() -> None:
        requests = runner.max_running_requests
        runner.max_running_requests = requests * widest
        build()
        runner.max_running_requests = requests

    runner.init_routed_experts_capturer = build_for_verifies


def stop_drafting_if_customized(output: Any, role: Any) -> None:
    """Only a model or sampler from outside SGLang gives any, and nothing tells of it before a prefill."""
    if output.customized_info:
        role.coordinator.switch(False)
        if _CUSTOMIZED not in role.switched_off:
            role.switched_off.append(_CUSTOMIZED)
            logger.warning("SPECTRE switched off %s", _CUSTOMIZED)
