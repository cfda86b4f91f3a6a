"""A request's penalties and noise, applied to its drafts. The target rejects many that ignore them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from spectre.link.protocol import Sampling
from spectre.plugin import noise
from spectre.plugin.uploads import Uploads

_REMEMBERED_TOKENS = 4096  # of a reply, which bounds a step's work
_CONTENDERS = 64  # The likeliest tokens, which alone get noise.
# Where the two models differ, a token that won on noise alone is a poor guess. This share was best on traces.
_NOISE_SHARE = 0.7


def _has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.frequency or sampling.presence or sampling.repetition != 1)


class DraftSampling:
    """Each KV slot's token is kept beside it, so rollbacks and branches need no counts of their own."""

    def __init__(self, table: torch.Tensor, slots: int) -> None:
        self.by_row: dict[int, Sampling] = {}
        self._table, self._slots = table, slots
        self._uploads = Uploads(table.device)
        self._tokens = table.new_zeros(0, dtype=torch.int64)

    def add(self, row: int, sampling: Sampling) -> None:
        if _has_penalties(sampling) and not len(self._tokens):
            self._tokens = self._tokens.new_zeros(self._slots)
        self.by_row[row] = sampling

    def copy(self, into: torch.Tensor, source: torch.Tensor) -> None:
        if self.by_row and len(self._tokens):
            self._tokens[into] = self._tokens[source]

    def record(self, batch: Any) -> None:
        if self.by_row and len(self._tokens):
            self._tokens[batch.out_cache_loc] = batch.input_ids

    def apply(self, logits: torch.Tensor, owners: list[int], rows: list[int], positions: list[int]) -> None:
        """`logits[i]` follows the recorded token at `positions[i]` of `rows[i]`, a branch of `owners[i]`."""
        samplings = list(map(self.by_row.get, owners))
        if len(self._tokens):
            self._penalise(logits, samplings, rows, positions)
        self._add_noise(logits, samplings, positions)

    def _add_noise(
        self, logits: torch.Tensor, samplings: list[Sampling | None], positions: list[int]
    ) -> None:
        """The softmax of the result is close to each token's chance of being the target's sample."""
        chosen = [
            (lane, own.key, position + own.offset, _NOISE_SHARE * own.temperature)
            for lane, (own, position) in enumerate(zip(samplings, positions, strict=True))
            if own and own.temperature
        ]
        if not chosen:
            return
        # A float64 holds any key exactly.
        *whole, scales = self._uploads.to_device(np.array(list(zip(*chosen, strict=True)), dtype=np.float64))
        lanes, keys, places = (row.long() for row in whole)
        count, vocab_size = len(chosen), logits.shape[1]
        noisy = logits[:count] if chosen[-1][0] == count - 1 else logits[lanes]
        values, tokens = noisy.topk(min(_CONTENDERS, vocab_size), sorted=False)
        values -= noise.exponential(keys, places, vocab_size, tokens).log_() * scales[:, None]
        logits.index_fill_(0, lanes, -torch.inf)[lanes[:, None], tokens] = values

    def _penalise(
        self, logits: torch.Tensor, samplings: list[Sampling | None], rows: list[int], positions: list[int]
    ) -> None:
        chosen = [
            (lane, row, position, position + 1 - own.reply_start, own.frequency, own.presence, own.repetition)
            for lane, (own, row, position) in enumerate(zip(samplings, rows, positions, strict=True))
            if own and position >= own.reply_start and _has_penalties(own)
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
