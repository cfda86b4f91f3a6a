"""A request's vocabulary, penalties and noise, applied to its drafts. Many that ignore them are rejected.

The drafter does not know `min_tokens`, which only costs drafts.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from spectre.draft.engine import Guide, Guided
from spectre.link.protocol import Sampling
from spectre.plugin import noise
from spectre.plugin.uploads import Uploads

_REMEMBERED_TOKENS = 4096  # of a reply, which bounds a step's work
# Where the two models differ, a token that won on noise alone is a poor guess. This share was best on traces.
_NOISE_SHARE = 0.7
_LEAST_ODDS = 1e-30  # so that a token that the target has always ranks above one that it lacks


def _has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.frequency or sampling.presence or sampling.repetition != 1)


class _DeviceGuide(NamedTuple):
    lacked: torch.Tensor  # the tokens that the target lacks, first those that have a head
    heads: torch.Tensor  # of those
    target_ids: torch.Tensor  # of all tokens


class DraftSampling:
    """Each KV slot's token is kept beside it, so rollbacks and branches need no counts of their own."""

    def __init__(self, table: torch.Tensor, slots: int) -> None:
        self.by_row: dict[int, Sampling] = {}
        self._guides: dict[int, _DeviceGuide] = {}
        self._table, self._slots = table, slots
        self._uploads = Uploads(table.device)
        self._tokens = table.new_zeros(0, dtype=torch.int64)

    def add(self, row: int, sampling: Sampling) -> None:
        if _has_penalties(sampling) and not len(self._tokens):
            self._tokens = self._tokens.new_zeros(self._slots)
        self.by_row[row] = sampling

    def set_guide(self, number: int, guide: Guide | None) -> None:
        self._guides.pop(number, None)
        if guide is not None:
            heads = guide.heads
            moved = np.flatnonzero((heads >= 0) & (heads != np.arange(len(heads))))
            tables = np.append(moved, np.flatnonzero(heads < 0)), heads[moved], guide.target_ids.clip(0)
            # Blocking copies, since forwards read them from another stream.
            self._guides[number] = _DeviceGuide(*(torch.tensor(t, device=self._table.device) for t in tables))

    def copy(self, into: torch.Tensor, source: torch.Tensor) -> None:
        if self.by_row and len(self._tokens):
            self._tokens[into] = self._tokens[source]

    def record(self, batch: Any) -> None:
        if self.by_row and len(self._tokens):
            self._tokens[batch.out_cache_loc] = batch.input_ids

    def apply(self, logits: torch.Tensor, owners: list[int], rows: list[int], positions: list[int]) -> None:
        """`logits[i]` follows the recorded token at `positions[i]` of `rows[i]`, a branch of `owners[i]`."""
        samplings = list(map(self.by_row.get, owners))
        groups: dict[int | None, list[int]] = defaultdict(list)
        for lane, own in enumerate(samplings):
            groups[own.guide if isinstance(own, Guided) else None].append(lane)
        guided = [(None if n is None else self._guides.get(n), lanes) for n, lanes in groups.items()]
        for guide, lanes in guided:
            if guide:
                self._keep_to(guide, logits, lanes)
        if len(self._tokens):
            self._penalise(logits, samplings, rows, positions)
        for guide, lanes in guided:
            self._add_noise(logits, [(lane, samplings[lane], positions[lane]) for lane in lanes], guide)

    def _keep_to(self, guide: _DeviceGuide, logits: torch.Tensor, lanes: list[int]) -> None:
        """A token that the target lacks gives its probability to its head, and is never drafted."""
        chosen = slice(len(lanes)) if lanes[-1] < len(lanes) else self._uploads.to_device(np.array(lanes))
        count = len(guide.target_ids)
        odds = logits[chosen, :count].softmax(dim=1, dtype=torch.float32)
        odds.index_add_(1, guide.heads, odds.index_select(1, guide.lacked[: len(guide.heads)]))
        # A repetition penalty scales a logit, so they keep their level.
        level = logits[chosen, :count].logsumexp(dim=1, keepdim=True)
        kept = odds.clamp_(min=_LEAST_ODDS).log_().add_(level).index_fill_(1, guide.lacked, -torch.inf)
        logits[chosen, :count] = kept.to(logits.dtype)

    def _add_noise(
        self, logits: torch.Tensor, rows: list[tuple[int, Sampling | None, int]], guide: _DeviceGuide | None
    ) -> None:
        """The softmax of the result is close to each token's chance of being the target's sample."""
        chosen = [
            (lane, own.key, position + own.offset, _NOISE_SHARE * own.temperature)
            for lane, own, position in rows
            if own and own.temperature
        ]
        if not chosen:
            return
        # A float64 holds any key exactly.
        *whole, scales = self._uploads.to_device(np.array(list(zip(*chosen, strict=True)), dtype=np.float64))
        lanes, keys, places = (row.long() for row in whole)
        count, vocab_size = len(chosen), len(guide.target_ids) if guide else logits.shape[1]
        noisy = logits[:count] if chosen[-1][0] == count - 1 else logits[lanes]
        values, tokens = noisy[:, :vocab_size].topk(min(noise.CONTENDERS, vocab_size), sorted=False)
        ids = guide.target_ids[tokens] if guide else tokens
        values -= noise.exponential(keys, places, vocab_size, ids).log_() * scales[:, None]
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
