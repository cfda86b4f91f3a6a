"""The values that a round hands forward. Nobody changes one, or a list in it."""

import itertools
import operator
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from spectre.target.requests import Request


class Draft(Struct, frozen=True, gc=False):
    tokens: list[int]  # They follow the request's last token.
    confidence: float = 0.0  # the chance that the first of them passes
    source: str | None = None
    # Item d is the tokens that d of them should add. Only a copy from the text knows its own.
    gains: Sequence[float] = ()
    chances: bytes = b""  # A drafter's own for each token, as it stated them.


NO_DRAFT = Draft([])


class Census(Struct, frozen=True):
    """A batch, sorted by what stands between each request and its drafts."""

    served: int = 0  # requests that could have drafts, if the policy wants them
    held_back: Counter[str] = Counter()  # the other requests, by cause
    bystanders: tuple[int, ...] = ()  # where the batch has what is not traffic
    # With no drafter up. That speaks for itself while it lasts, and is no cause once it has passed.
    is_outage: bool = False


class Proposal(Struct, frozen=True):
    """`drafts[i]` is for `requests[i]`, and is shorter than `width`."""

    requests: list[Request]
    drafts: list[Draft]
    width: int = 1
    waited: float = 0.0  # for the drafts, in seconds
    census: Census = Census()
    is_plain: bool = False  # by its plan, and not for want of drafts
    copies: tuple[int, ...] = ()  # where the drafts are from the request's own text
    is_ragged: bool = False  # The verify runs no padding.

    @property
    def rows(self) -> int:
        """The tokens that the verify's forward computes."""
        if self.is_ragged:
            return len(self.drafts) + sum([len(draft.tokens) for draft in self.drafts])
        return len(self.drafts) * self.width

    @property
    def mean_width(self) -> float:
        return self.rows / len(self.drafts)


class Copied(Struct, frozen=True):
    """The part of a verdict's counts that says nothing of any drafter."""

    proposed: int = 0
    accepted: int = 0
    drafted: int = 0
    first_passed: int = 0
    rejected: int = 0


class Verdict(Struct, frozen=True):
    """Request i gains `samples[i][:counts[i]]`. `seconds` is T_T."""

    proposal: Proposal
    samples: list[list[int]]
    counts: list[int]
    seconds: float
    proposed: int  # tokens, as is `accepted`
    accepted: int
    drafted: int  # requests, as are the next two
    first_passed: int
    rejected: int
    copied: Copied = Copied()
    exposed: float = 0.0  # host time beyond `seconds`, which plain decoding would have hidden


def fit(requests: list[Request], offers: dict[Request, Draft], width: int) -> list[Draft]:
    """Each request's draft, cut to the verify's width and to the tokens that it has left."""
    drafts = []
    for request in requests:
        draft, remaining = offers.get(request, NO_DRAFT), request.max_length - len(request.tokens)
        # Under overlap, a request that has all its tokens can be in one more batch.
        most = width - 1 if width <= remaining else max(remaining - 1, 0)
        if len(draft.tokens) > most:
            draft = Draft(
                draft.tokens[:most], draft.confidence, draft.source, draft.gains, draft.chances[:most]
            )
        drafts.append(draft)
    return drafts


def shorten(drafts: list[Draft], lengths: list[int]) -> list[Draft]:
    return [
        Draft(d.tokens[:length], d.confidence, d.source, d.gains, d.chances[:length]) if length else NO_DRAFT
        for d, length in zip(drafts, lengths, strict=True)
    ]


def find_copies(drafts: list[Draft]) -> tuple[int, ...]:
    return tuple([index for index, draft in enumerate(drafts) if draft.gains and draft.tokens])


def judge(
    proposal: Proposal, samples: list[list[int]], counts: list[int], seconds: float, exposed: float = 0.0
) -> Verdict:
    lengths, copies = [len(draft.tokens) for draft in proposal.drafts], proposal.copies
    copied = Copied(*_count([lengths[i] for i in copies], [counts[i] for i in copies]))
    return Verdict(proposal, samples, counts, seconds, *_count(lengths, counts), copied, exposed)


def _count(lengths: list[int], counts: list[int]) -> tuple[int, int, int, int, int]:
    """A request that gained nothing took no part."""
    if 0 in counts:
        lengths, counts = list(itertools.compress(lengths, counts)), list(filter(None, counts))
    batch, rejected = len(counts), sum(map(operator.le, counts, lengths))
    return sum(lengths), sum(counts) - batch, batch - lengths.count(0), batch - counts.count(1), rejected
