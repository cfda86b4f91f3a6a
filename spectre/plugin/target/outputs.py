"""What a forward gives for each token beside its logits, put where SGLang looks for it.

| Output | SGLang finds a token's by | So |
|---|---|---|
| Hidden states | Request times width, plus offset | A ragged forward's are spread out with its logits. |
| Logprobs and sampling masks | The same | The sampler makes them from the spread logits. |
| Routed experts, indexer top-k, weight versions | Its KV slot | Any layout is right, if it has room. |
| `customized_info` | Its request alone | A model that gives any gets no drafts. |

A tree's accepted path is moved to the front of the first two. A model with routed experts has no trees.
"""

from __future__ import annotations

import logging
from typing import Any

import torch

from spectre.plugin.target.trees import offsets

logger = logging.getLogger(__name__)

_LOGPROBS = tuple(
    f"next_token_{kind}_logprobs_{part}" for kind in ("top", "token_ids") for part in ("val", "idx")
)
_CUSTOMIZED = "speculation, since the model returns customized_info, which has no place for several tokens"


def keep_hidden_states(output: Any, spread: torch.Tensor | None) -> None:
    """A copy either way, since a graph's own may be overwritten by the next round before SGLang reads it."""
    if (states := output.hidden_states) is not None:
        output.hidden_states = states.clone() if spread is None else states.index_select(0, spread)


def keep_path(batch: Any, output: Any, path: torch.Tensor) -> None:
    """`path` is [batch, width]: the column whose outputs each place gets."""
    width = path.shape[1]

    def reordered(rows: Any) -> Any:
        if isinstance(rows, torch.Tensor):
            return rows.unflatten(0, path.shape)[offsets(0, len(path), path.device)[:, None], path].flatten(
                0, 1
            )
        requests = (rows[start : start + width] for start in range(0, len(rows), width))
        # What is no tensor is the same in all the rows of a request: the ids that it asked for, or nothing.
        return [
            row
            for own, columns in zip(requests, path, strict=True)
            for row in (torch.stack(own)[columns] if isinstance(own[0], torch.Tensor) else own)
        ]

    if batch.return_logprob:
        output.next_token_logprobs = output.next_token_logprobs.gather(1, path)
    for name in _LOGPROBS * batch.return_logprob + ("hidden_states",) * batch.return_hidden_states:
        if (rows := getattr(output, name)) is not None and len(rows):
            setattr(output, name, reordered(rows))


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
