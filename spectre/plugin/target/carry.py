"""What passes from one round of a batch to the next, without waiting for the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from spectre.host import FutureMap, RelayPayload


@dataclass
class Carry:
    """SGLang keeps this with a batch: each request's last token, on the device."""

    bonus_tokens: torch.Tensor
    # On the host. Unknown after a round with drafts, since only the device knows how many passed.
    lengths: torch.Tensor | None = None
    # Under overlap SGLang sets this, and fills `bonus_tokens` from it before each round.
    future_indices: torch.Tensor | None = None
    # Requests that another server prefilled, and that have not run here yet
    arrivals: tuple[Any, ...] = ()
    topk_p = topk_index = hidden_states = dsa_topk_indices = None
    future_dsa_topk_indices_available = False
    cuda_graph_compatible = True

    def filter_batch(self, new_indices: torch.Tensor, new_indices_cpu: list[int]) -> None:
        if self.lengths is not None:
            self.lengths = self.lengths[new_indices_cpu]
        if self.future_indices is not None:
            self.future_indices = self.future_indices[new_indices]
        else:
            self.bonus_tokens = self.bonus_tokens[new_indices]

    def merge_batch(self, other: Carry) -> None:
        self.arrivals += other.arrivals
        known = self.lengths is not None and other.lengths is not None
        self.lengths = torch.cat((self.lengths, other.lengths)) if known else None
        if self.future_indices is not None:
            self.future_indices = torch.cat((self.future_indices, other.future_indices))
        else:
            self.bonus_tokens = torch.cat((self.bonus_tokens, other.bonus_tokens))


def carry_arrivals(batch: Any, last_tokens: torch.Tensor, future_map: Any) -> Carry:
    """Leaves what a prefill here would have left."""
    carry = Carry(last_tokens, batch.seq_lens_cpu, arrivals=tuple(batch.reqs))
    if batch.enable_overlap:
        carry.future_indices = batch.req_pool_indices
        future_map.publish(carry.future_indices, batch.seq_lens)
        future_map.stash(carry.future_indices, RelayPayload(bonus_tokens=last_tokens))
    return carry


class CarriedLengths(FutureMap):
    """For FlashInfer SGLang would wait out each forward to learn the lengths. Plain decoding never does."""

    needs_cpu_seq_lens: bool

    def resolve_seq_lens_cpu(self, batch: Any, **options: Any) -> None:
        lengths = batch.spec_info and batch.spec_info.lengths
        needed = self.needs_cpu_seq_lens
        self.needs_cpu_seq_lens = needed and lengths is None
        super().resolve_seq_lens_cpu(batch, **options)
        self.needs_cpu_seq_lens = needed
        if lengths is not None:
            batch.seq_lens_cpu, batch.seq_lens_sum = lengths, int(lengths.sum())
