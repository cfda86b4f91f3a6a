"""The values that a round hands forward. Nobody changes one, or a list in it."""

import itertools
import operator
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from spectre.policy.cost import Shape
from spectre.policy.values import PLAIN, Draft, Guesses, Plan
from spectre.target.requests import Request

REMOTE, LOOKUP = "remote", "lookup"


class BatchStats(Struct, frozen=True):
    """A batch's sizes, and its traffic by what stands between each request and its drafts."""

    served: int = 0  # requests that could have drafts, if the policy wants them
    held_back: Counter[str] = Counter()  # the other requests, by cause
    warm_ups: tuple[int, ...] = ()  # where the batch has what is not traffic
    # With no drafter up. That speaks for itself while it lasts, and is no cause once it has passed.
    is_outage: bool = False
    # These are the policy's, as in its `State`.
    kv_tokens: int = 0
    eligible: int = 0
    lengths: Sequence[tuple[int, int]] = ()


class Proposal(Struct, frozen=True):
    """`drafts[i]` is for `requests[i]`, and is shorter than `width`."""

    requests: list[Request]
    drafts: list[Draft]
    width: int = 1
    shape: Shape = Shape(0)
    plan: Plan = PLAIN
    batch: BatchStats = BatchStats()
    guesses: Guesses = Guesses()  # that the last round's tokens proved right or wrong
    waited: float = 0.0  # for the drafts, in seconds
    drafter_seconds: float = 0.0  # of work that should run beside the verify
    is_tree: bool = False  # The width is one of the host's for trees. Only then may a draft have `parents`.


class Counts(Struct, frozen=True):
    proposed: int = 0  # tokens, as is `accepted`
    accepted: int = 0
    drafted: int = 0  # requests, as are the next two
    first_passed: int = 0
    rejected: int = 0


class VerifyResult(Struct, frozen=True):
    """Request i gains `counts[i]` tokens. `seconds` is T_T."""

    proposal: Proposal
    counts: list[int]
    seconds: float
    exposed: float  # host time beyond `seconds`, which plain decoding would have hidden
    total: Counts
    by_source: dict[str | None, Counts]
    paths: Sequence[list[int]] = ()  # after a verify of trees, each request's `Draft.path`

    def of(self, source: str) -> Counts:
        return self.by_source.get(source, _NONE)


_NONE = Counts()


def result_of(proposal: Proposal, counts: list[int], seconds: float, exposed: float = 0.0) -> VerifyResult:
    if proposal.width == 1:
        return VerifyResult(proposal, counts, seconds, exposed, _NONE, {})
    lengths, sources = [len(d.tokens) for d in proposal.drafts], [d.source for d in proposal.drafts]
    total, names = _count(lengths, counts), set(sources) - {None}
    by_source = dict.fromkeys(names, total)
    for name in names if len(names) > 1 else ():
        own = [source == name for source in sources]
        by_source[name] = _count(*(list(itertools.compress(each, own)) for each in (lengths, counts)))
    return VerifyResult(proposal, counts, seconds, exposed, total, by_source)


def _count(lengths: Sequence[int], counts: Sequence[int]) -> Counts:
    """A request that gained nothing took no part."""
    if 0 in counts:
        lengths, counts = list(itertools.compress(lengths, counts)), list(filter(None, counts))
    batch, rejected = len(counts), sum(map(operator.le, counts, lengths))
    return Counts(
        sum(lengths), sum(counts) - batch, batch - lengths.count(0), batch - counts.count(1), rejected
    )
