"""Penalties and `min_tokens` at every position of a verify. SGLang's own state counts one token a round.

Frequency and presence come first, then repetition. Under overlap, plain SGLang counts one token late.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from spectre.plugin.target.finishing import stop_ids
from spectre.plugin.uploads import Uploads

# Frequency, presence, repetition, and the first position whose sample may be a stop token.
_NEUTRAL = (0.0, 0.0, 1.0, 0.0)


def is_penalised(params: Any) -> bool:
    return bool(
        params.frequency_penalty
        or params.presence_penalty
        or params.repetition_penalty != 1
        or params.min_new_tokens
    )


class Penalties:
    """Every rank keeps its own, on the device. Slot 0 stands for all requests that have none.

    A slot counts the reply but for its last token, which is the first of the next round's chain.
    """

    def __init__(self, vocab_size: int, device: str, uploads: Uploads) -> None:
        self._uploads = uploads
        self._slots: dict[Any, int] = {}
        self._free: list[int] = []
        self._counts = torch.zeros((1, vocab_size), dtype=torch.int32, device=device)
        self._stops = torch.zeros((1, vocab_size), dtype=torch.bool, device=device)
        self._terms = torch.tensor([_NEUTRAL], device=device)

    def open(self, batch: Any) -> None:
        """At a prefill, which after a retraction also holds the reply so far."""
        self._open(batch.reqs, uncounted=0)
        for index, req in enumerate(batch.reqs):
            if req.output_ids and is_penalised(req.sampling_params):
                self._resume(batch.sampling_info, index, req)

    def adopt(self, reqs: list[Any]) -> None:
        """Another server has prefilled them, and sampled their last token."""
        self._open(reqs, uncounted=1)

    def for_round(self, batch: Any) -> Round | None:
        if batch.sampling_info.acc_additive_penalties is None:
            return None
        slots = np.array([self._slots.get(req, 0) for req in batch.reqs], dtype=np.int64)
        stops = self._stops if any(req.sampling_params.min_new_tokens for req in batch.reqs) else None
        return Round(self._uploads.to_device(slots), self._counts, self._terms, stops)

    def _open(self, reqs: list[Any], uncounted: int) -> None:
        if new := [req for req in reqs if is_penalised(req.sampling_params)]:
            for req in [req for req in self._slots if req.finished() or req.is_retracted]:
                self._free.append(self._slots.pop(req))
        for req in new:
            if req not in self._slots:
                self._slots[req] = self._take_slot()
            self._fill(self._slots[req], req, len(req.output_ids) - uncounted)

    def _take_slot(self) -> int:
        if not self._free:
            size = len(self._counts)
            self._free += range(size, 2 * size)
            self._counts, self._stops, self._terms = (
                table.repeat(2, 1) for table in (self._counts, self._stops, self._terms)
            )
        return self._free.pop()

    def _fill(self, slot: int, req: Any, counted: int) -> None:
        params, upload = req.sampling_params, self._uploads.to_device
        may_stop_at = len(req.origin_input_ids) + params.min_new_tokens - 1
        terms = params.frequency_penalty, params.presence_penalty, params.repetition_penalty, may_stop_at
        self._terms[slot] = upload(np.array(terms, dtype=np.float32))
        reply = upload(np.array(req.output_ids[:counted], dtype=np.int64))
        self._counts[slot].zero_().index_add_(0, reply, torch.ones_like(reply, dtype=torch.int32))
        stops = [token for token in stop_ids(req) if token is not None and 0 <= token < self._stops.shape[1]]
        self._stops[slot].zero_().index_fill_(0, upload(np.array(stops, dtype=np.int64)), True)

    def _resume(self, info: Any, index: int, req: Any) -> None:
        """SGLang samples a prefill's token as if the reply had not begun."""
        params, slot, added = req.sampling_params, self._slots[req], info.acc_additive_penalties[index]
        counts = self._counts[slot]
        added.copy_(-params.frequency_penalty * counts - params.presence_penalty * (counts > 0))
        if len(req.output_ids) < params.min_new_tokens:
            added.masked_fill_(self._stops[slot], -torch.inf)
        if info.acc_scaling_penalties is not None:
            info.acc_scaling_penalties[index].masked_fill_(counts > 0, params.repetition_penalty)


class Round:
    """Row j sees the counts and the tokens that lead to it. It is used only if those passed."""

    def __init__(
        self, slots: torch.Tensor, counts: torch.Tensor, terms: torch.Tensor, stops: torch.Tensor | None
    ) -> None:
        self._slots, self._counts, self._stops = slots, counts, stops
        self._frequency, self._presence, self._repetition, self._may_stop_at = terms[slots].T[..., None, None]

    def apply(
        self,
        logits: torch.Tensor,
        chains: torch.Tensor,
        positions: torch.Tensor,
        ancestors: torch.Tensor | None = None,
    ) -> None:
        """`logits` is [batch, width, vocabulary], and the next two [batch, width]. Trees have `ancestors`."""
        counts = self._counts[self._slots]
        # Only the chain's own tokens have other counts at each position, so they are redone apart.
        columns = chains[:, None].expand(-1, chains.shape[1], -1)
        own = logits.gather(2, columns)
        is_same = columns == chains[..., None]
        added = is_same.cumsum(dim=1) if ancestors is None else ancestors.float() @ is_same.float()
        self._penalise(own, counts.gather(1, chains)[:, None] + added)
        self._penalise(logits, counts[:, None])
        logits.scatter_(2, columns, own)
        if self._stops is not None:
            too_early = positions[..., None] < self._may_stop_at
            logits.masked_fill_(too_early & self._stops[self._slots][:, None], -torch.inf)

    def commit(self, chains: torch.Tensor, accepted: torch.Tensor) -> None:
        """`accepted` is [batch]: how many tokens of each chain stay."""
        stays = torch.arange(chains.shape[1], device=chains.device) < accepted[:, None]
        cells = self._slots[:, None] * self._counts.shape[1] + chains
        self._counts.view(-1).index_add_(0, cells.view(-1), stays.view(-1).int())

    def _penalise(self, logits: torch.Tensor, counts: torch.Tensor) -> None:
        is_seen = counts > 0
        logits.sub_(self._frequency * counts + self._presence * is_seen)
        scale, is_negative = torch.where(is_seen, self._repetition, 1.0), logits < 0
        logits.mul_(torch.where(is_negative, scale, 1.0)).div_(torch.where(is_negative, 1.0, scale))
