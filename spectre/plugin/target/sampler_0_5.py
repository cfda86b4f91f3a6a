"""Plain decoding's steps before the sampler, in its order, for every position of a verify on SGLang 0.5."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from spectre.host import GrammarMask, apply_custom_logit_processor, generate_token_bitmask
from spectre.plugin.target.penalties import Penalties, Round
from spectre.plugin.target.sampling import PER_REQUEST, draw, for_every_position
from spectre.plugin.target.trees import Trees, on_the_host
from spectre.plugin.uploads import Uploads


class ChainSampler:
    def __init__(self, runner: Any, uploads: Uploads) -> None:
        self._runner = runner
        self._penalties = Penalties(runner.model_config.vocab_size, runner.device, uploads)
        self._round: Round | None = None

    def open(self, batch: Any) -> None:
        """Before a prefill."""
        self._penalties.open(batch)

    def adopt(self, reqs: list[Any]) -> None:
        """For requests that another server prefilled."""
        self._penalties.adopt(reqs)

    def sample(
        self,
        batch: Any,
        output: Any,
        candidates: np.ndarray,
        chains: torch.Tensor,
        positions: torch.Tensor,
        trees: Trees | None = None,
    ) -> torch.Tensor:
        """`chains` is `candidates` on the device, with each request's last token in its place."""
        info, logits = batch.sampling_info, output.next_token_logits
        shape, width = candidates.shape, candidates.shape[1]
        self._round = self._penalties.for_round(batch)
        if self._round:
            ancestors = None if trees is None else trees.ancestors_on_device
            self._round.apply(logits.unflatten(0, shape), chains, positions.view(shape), ancestors)
        if batch.has_grammar:
            nodes = on_the_host(candidates, trees)
            mask, grammar = generate_token_bitmask(batch.reqs, *nodes, info.vocab_size)
            if mask is not None:
                GrammarMask(grammar, grammar.move_vocab_mask(mask, batch.device)).apply(logits)
        if info.logit_bias is not None:
            logits.unflatten(0, shape).add_(info.logit_bias[:, None])
        if info.has_custom_logit_processor:
            # It holds for one position only, so its requests are given no drafts.
            apply_custom_logit_processor(logits[::width], info)
        info = for_every_position(info, width, () if info.is_all_greedy else (*PER_REQUEST, "sampling_seed"))
        info.has_custom_logit_processor = False
        return draw(self._runner.sampler, batch, output, info, positions, width)

    def commit(self, batch: Any, chains: torch.Tensor, sampled: torch.Tensor, accepted: torch.Tensor) -> None:
        if self._round:
            self._round.commit(chains, accepted)
