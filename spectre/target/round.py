"""The values that a round hands forward. Nobody changes one, or a list in it."""

from collections import Counter

from msgspec import Struct

from spectre.target.requests import Request


class Draft(Struct, frozen=True, gc=False):
    tokens: list[int]  # They follow the request's last token.
    confidence: float = 0.0  # the chance that the first of them passes
    source: str | None = None


NO_DRAFT = Draft([])


class Census(Struct, frozen=True):
    """A batch, sorted by what stands between each request and its drafts."""

    served: int = 0  # requests that could have drafts, if the policy wants them
    held_back: Counter[str] = Counter()  # the other requests, by cause
    bystanders: tuple[int, ...] = ()  # where the batch has what is not traffic


class Proposal(Struct, frozen=True):
    """`drafts[i]` is for `requests[i]`, and is shorter than `width`."""

    requests: list[Request]
    drafts: list[Draft]
    width: int = 1
    waited: float = 0.0  # for the drafts, in seconds
    census: Census = Census()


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


def fit(requests: list[Request], offers: dict[Request, Draft], width: int) -> list[Draft]:
    """Each request's draft, cut to the verify's width and to the tokens that it has left."""
    drafts = [offers.get(request, NO_DRAFT) for request in requests]
    for index, (request, draft) in enumerate(zip(requests, drafts, strict=True) if offers else ()):
        remaining = request.max_length - len(request.tokens)
        if not len(draft.tokens) < width <= remaining:
            # Under overlap, a request that has all its tokens can be in one more batch.
            tokens = draft.tokens[: max(min(width, remaining) - 1, 0)]
            drafts[index] = Draft(tokens, draft.confidence, draft.source)
    return drafts


def judge(proposal: Proposal, samples: list[list[int]], counts: list[int], seconds: float) -> Verdict:
    proposed = drafted = first_passed = rejected = 0
    for draft, count in zip(proposal.drafts, counts, strict=True):
        if length := len(draft.tokens):
            proposed += length
            drafted += 1
            first_passed += count > 1
            rejected += count <= length
    accepted = sum(counts) - len(counts)
    return Verdict(proposal, samples, counts, seconds, proposed, accepted, drafted, first_passed, rejected)
