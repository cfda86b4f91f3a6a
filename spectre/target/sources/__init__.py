"""Where drafts come from. A new source is a subclass, and an entry in `Coordinator.sources`."""

from spectre.target.policy.planner import Plan
from spectre.target.requests import Request
from spectre.target.round import Draft, Proposal, Verdict

Offers = dict[Request, Draft]


class Source:
    """It reads requests and never writes them. Only `offer` is required."""

    def introduce(self, requests: list[Request]) -> None:
        """Their prefill is about to start."""

    def begin(self, plan: Plan) -> bool:
        """Whether to call `offer` in this round, which first waits for the last round's tokens."""
        return plan.width > 1

    def offer(self, requests: list[Request], rivals: Offers) -> Offers:
        """Drafts of any length, for those of the requests that it serves. `rivals` are earlier sources'."""
        raise NotImplementedError

    def anticipate(self, proposal: Proposal) -> None:
        """The verify is about to start, and can hide work for the next round."""

    def observe(self, verdict: Verdict) -> None:
        """The verdict's tokens have been committed."""

    def close(self, request: Request) -> None:
        """It has ended, though it may be in one more batch."""


def most_confident(best: Offers, offer: Offers) -> Offers:
    return best | offer | {r: _better(draft, offer[r]) for r, draft in best.items() if r in offer}


def _better(one: Draft, other: Draft) -> Draft:
    """A draft that agrees with another and goes further cannot do worse."""
    short, long = (one, other) if len(one.tokens) < len(other.tokens) else (other, one)
    if len(short.tokens) < len(long.tokens) and long.tokens[: len(short.tokens)] == short.tokens:
        return long
    return one if one.confidence >= other.confidence else other
