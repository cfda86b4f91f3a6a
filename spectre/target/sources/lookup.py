"""Drafts from a request's own text: what followed the last time that it ended as it does now."""

from spectre import _lookup
from spectre.policy.values import Draft, Plan
from spectre.target import tuning
from spectre.target.requests import Request
from spectre.target.round import LOOKUP
from spectre.target.sources import Offers, Source


class Lookup(Source):
    """Every round scans the batch once, whether or not it may wait for the last round's tokens."""

    def __init__(self, widest: int) -> None:
        self._widest, self._matcher = widest, _lookup.Matcher()
        self._text_of: dict[Request, _lookup.Text] = {}
        self._batch: list[Request] = []
        self._texts: list[_lookup.Text | None] = []
        self.expected: list[float] = []  # By the last scan, item d is the tokens that d drafts should add.

    def is_wanted(self, plan: Plan) -> bool:
        return plan.copies > 0

    def offer(self, requests: list[Request], plan: Plan) -> Offers:
        """Only drafts that should add more than a drafter's would."""
        self.follow(requests)
        found = self._matcher.draft(self._texts, plan.copies, max(plan.accepted, tuning.LEAST_COPY_GAIN))
        return {requests[place]: Draft(tokens, LOOKUP, b"", expected) for place, tokens, expected in found}

    def follow(self, requests: list[Request]) -> None:
        # Most rounds have the batch of the last one, and then nobody is looked at.
        if requests != self._batch:
            self._batch = list(requests)
            self._texts = [self._text_of.get(request) or self._open(request) for request in requests]
        self.expected = self._matcher.scan(self._texts, self._widest, tuning.INDEXED_A_ROUND)

    def close(self, request: Request) -> None:
        if self._text_of.pop(request, None) is not None:
            self._batch, self._texts = [], []

    def _open(self, request: Request) -> _lookup.Text | None:
        if not request.max_length:
            return None
        text = self._text_of[request] = _lookup.Text(request.tokens, request.max_length)
        return text
