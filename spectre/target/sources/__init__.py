"""Where drafts come from. A new one that needs no drafter is a `Source`, listed in `Coordinator.sources`."""

from spectre.policy.values import Draft, Plan
from spectre.target.requests import Request

Offers = dict[Request, Draft]


class Source:
    """It reads requests and never writes them. Only `offer` is required."""

    def is_wanted(self, plan: Plan) -> bool:
        """Whether to call `offer` in this round, which first waits for the last round's tokens."""
        return plan.width > 1

    def offer(self, requests: list[Request], plan: Plan) -> Offers:
        """Drafts of any length, each with what it is `expected` to add, for the requests that it serves."""
        raise NotImplementedError

    def follow(self, requests: list[Request]) -> None:
        """Takes the place of `offer` in a round that wants none."""

    def close(self, request: Request) -> None:
        """It has ended, though it may be in one more batch."""
