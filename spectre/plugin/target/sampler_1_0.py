"""A verify's sampling on SGLang 1.0, whose own pipeline adjusts the logits of every position."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from spectre.host import HostVerifyTree, VerifyRows
from spectre.plugin.target.sampling import PER_REQUEST, draw, for_every_position
from spectre.plugin.target.trees import Trees, on_the_host
from spectre.plugin.uploads import Uploads


class ChainSampler:
    def __init__(self, runner: Any, uploads: Uploads) -> None:
        self._pipeline = runner.sampling_pipeline

    def open(self, batch: Any) -> None:
        """SGLang counts a request's tokens itself, after a retraction too."""

    def adopt(self, reqs: list[Any]) -> None:
        """Likewise for requests that another server prefilled."""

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
        rows = VerifyRows.block(chains)
        if trees is not None and batch.sampling_info.penalties is not None:  # Nothing else follows the links.
            rows = VerifyRows(chains, positions, *trees.links_on_device(), custom_mask=None, full_mask=False)
        step, width = self._pipeline.bind_verify(batch, rows), candidates.shape[1]
        nodes = HostVerifyTree.from_host(*on_the_host(candidates, trees)) if step.needs_host_tree else None
        # We claim no barrier, so a batch with a grammar or a processor finds its last round settled.
        output.next_token_logits, info = step.adjust(output, host_tree=nodes, barrier=None)
        fields = () if info.facts.all_greedy else (*PER_REQUEST, "sampling_seeds")
        info = for_every_position(info, width, fields)
        return draw(self._pipeline.sampler, batch, output, info, positions, width)

    def commit(self, batch: Any, chains: torch.Tensor, sampled: torch.Tensor, accepted: torch.Tensor) -> None:
        """The step's own commit would redo the logprobs, from logits that the sampler has overwritten."""
        if (penalties := batch.sampling_info.penalties) is not None:
            stays = torch.arange(sampled.shape[1], device=sampled.device) < accepted[:, None]
            penalties.commit(sampled, accept_mask=stays)
