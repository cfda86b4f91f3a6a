"""Sorts a batch by what stands between each request and its drafts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from spectre.target.causes import PREFILLING, UNDRAFTED
from spectre.target.sequence import Sequence


@dataclass
class Census:
    served: int = 0  # requests that could have drafts, if the controller wants them
    held_back: Counter[str] = field(default_factory=Counter)  # the other requests, by cause
    bystanders: list[int] = field(default_factory=list)  # where the batch has what is not traffic
    has_takers: bool = False  # whether anything in it may go to a drafter


def take_census(sequences: list[Sequence], outage: str | None) -> Census:
    """`outage` is why no drafter can be asked just now."""
    census, causes = Census(), []
    for index, sequence in enumerate(sequences):
        drafter = sequence.drafter
        if not sequence.is_traffic or not (sequence.max_length or sequence.excuse):
            census.bystanders.append(index)
        elif sequence.ready and outage is None:
            continue
        elif sequence.excuse:
            causes.append(UNDRAFTED + sequence.excuse)
        elif outage:
            causes.append(outage)
        elif drafter is not None and sequence.number in drafter.prefilling:
            causes.append(PREFILLING)
        elif sequence.turned_away:
            causes.append(UNDRAFTED + sequence.turned_away)
    census.held_back.update(causes)
    census.served = len(sequences) - len(census.bystanders) - len(causes)
    census.has_takers = any(sequence.max_length for sequence in sequences)
    return census
