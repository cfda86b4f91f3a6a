"""A request's penalties, applied to its drafts. The target would reject most drafts that ignored them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from spectre.link.protocol import Sampling
from spectre.plugin.uploads import Uploads

_REMEMBERED_TOKENS = 4096  # of a reply, which bounds a step's work


class DraftSampling:
    """Each KV slot's token is kept beside it, so rollbacks and branches need no counts of their own."""

    def __init__(self, table: torch.Tensor, slots: int) -> None:
        self.by_row: dict[int, Sampling] = {}
        self._table, self._slots = table, slots
        self._uploads = Uploads(table.device)
        self._tokens = table.new_zeros(0, dtype=torch.int64)

    def add(self, row: int, sampling: Sampling) -> None:
        if not len(self._tokens):
            self._tokens = self._tokens.new_zeros(self._slots)
        self.by_row[row] = sampling

    def copy(self, into: torch.Tensor, source: torch.Tensor) -> None:
        if self.by_row:
            self._tokens[into] = self._tokens[source]

    def record(self, batch: Any) -> None:
        if self.by_row:
            self._tokens[batch.out_cache_loc] = batch.input_ids

    def apply(self, logits: torch.Tensor, owners: list[int], rows: list[int], positions: list[int]) -> None:
        """`logits[i]` follows the recorded token at `positions[i]` of `rows[i]`, a branch of `owners[i]`."""
        chosen = [
            (lane, row, position, position + 1 - own.reply_start, own.frequency, own.presence, own.repetition)
            for lane, (owner, row, position) in enumerate(zip(owners, rows, positions, strict=True))
            if (own := self.by_row.get(owner)) and position >= own.reply_start
        ]
        if not chosen:
            return
        columns = np.array(chosen).T
        back = torch.arange(min(int(columns[3].max()), _REMEMBERED_TOKENS), device=logits.device)
        sent = self._uploads.to_device(np.ascontiguousarray(columns))[..., None]
        (lanes, in_table, last, lengths), (frequency, presence, repetition) = (
            sent[:4].long(),
            sent[4:].float(),
        )
        # A shorter reply is padded with its last token, which is counted only once.
        is_reply = back < lengths
        tokens = self._tokens[self._table[in_table, last - back * is_reply]]
        counts = logits.new_zeros((len(chosen), logits.shape[1])).scatter_add_(
            1, tokens, is_reply.to(logits.dtype)
        )
        values = logits[lanes, tokens] - frequency * counts.gather(1, tokens) - presence
        logits[lanes, tokens] = torch.where(values < 0, values * repetition, values / repetition).to(
            logits.dtype
        )
