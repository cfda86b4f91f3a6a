"""Where drafts come from. A new source is a subclass, and an entry in `Coordinator.sources`."""

from spectre.target.policy.planner import Plan
from spectre.target.requests import Request
from spectre.target.round import Draft, Proposal, Verdict


class Source:
    """It reads requests and never writes them. Only `offer` is required."""

    def introduce(self, requests: list[Request]) -> None:
        """Their prefill is about to start."""

    def begin(self, plan: Plan) -> bool:
        """Whether to call `offer` in this round, which first waits for the last round's tokens."""
        return plan.width > 1

    def offer(self, requests: list[Request]) -> dict[Request, Draft]:
        """Drafts of any length, for those of the requests that it serves."""
        raise NotImplementedError

    def anticipate(self, proposal: Proposal) -> None:
        """The verify is about to start, and can hide work for the next round."""

    def observe(self, verdict: Verdict) -> None:
        """The verdict's tokens have been committed."""

    def close(self, request: Request) -> None:
        """It has ended, though it may be in one more batch."""


def most_confident(best: dict[Request, Draft], offer: dict[Request, Draft]) -> dict[Request, Draft]:
    pairs = [(request, (draft, offer[request])) for request, draft in best.items() if request in offer]
    return best | offer | {r: max(pair, key=lambda d: d.confidence * bool(d.tokens)) for r, pair in pairs}
