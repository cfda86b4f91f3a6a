"""Drafts from a request's own text: what followed the last time that it ended as it does now."""

from spectre import _lookup
from spectre.target.policy import tuning
from spectre.target.policy.auto import Auto
from spectre.target.policy.planner import Plan
from spectre.target.requests import Request
from spectre.target.round import Draft, Proposal, Verdict
from spectre.target.sources import Offers, Source

NAME = "lookup"


class Lookup(Source):
    """Every round scans the batch once, whether or not it may wait for the last round's tokens."""

    def __init__(self, policy: Auto) -> None:
        self._policy, self._matcher = policy, _lookup.Matcher()
        self._text_of: dict[Request, _lookup.Text] = {}
        self._batch: list[Request] = []
        self._texts: list[_lookup.Text | None] = []
        self._gains = [0.0, 0.0]  # of the last scan
        self._plan, self._is_scanned, self._alert_rounds = Plan(1), False, 0

    def begin(self, plan: Plan) -> bool:
        self._plan, self._is_scanned = plan, False
        if plan.is_plain:
            return False
        self._alert_rounds -= 1
        return plan.width > 1 or self._alert_rounds >= 0 or self._is_promising()

    def offer(self, requests: list[Request], rivals: Offers) -> Offers:
        """Only drafts that should gain more than a drafter's would."""
        self._scan(requests)
        planned = self._plan.width
        width = max(planned, self._policy.price_copies(self._gains)[1])
        least = max(self._policy.planned_gain(), tuning.LEAST_COPY_GAIN)
        found = self._matcher.draft(self._texts, width - 1, least) if width > 1 else []
        return {requests[place]: Draft(tokens, gains[1], NAME, gains) for place, tokens, gains in found}

    def anticipate(self, proposal: Proposal) -> None:
        if not self._is_scanned:
            self._scan(proposal.requests)

    def observe(self, verdict: Verdict) -> None:
        if verdict.copied.accepted >= tuning.ALERT_GAIN * len(verdict.counts):
            self._alert_rounds = tuning.ALERT_ROUNDS

    def close(self, request: Request) -> None:
        if self._text_of.pop(request, None) is not None:
            self._batch, self._texts = [], []

    def _is_promising(self) -> bool:
        """The scan is a round old by now, so a match counts only for what it promises past its next token."""
        ahead = [gain - self._gains[1] for gain in self._gains[1:]]
        if ahead[-1] < (tuning.WORTH_A_WAIT - 1) * self._policy.batch:
            return False
        return self._policy.price_copies(ahead)[0] >= tuning.WORTH_A_WAIT

    def _scan(self, requests: list[Request]) -> None:
        # Most rounds have the batch of the last one, and then nobody is looked at.
        if requests != self._batch:
            self._batch = list(requests)
            self._texts = [self._text_of.get(request) or self._open(request) for request in requests]
        self._gains = self._matcher.scan(self._texts, self._policy.widths[-1], tuning.INDEXED_A_ROUND)
        self._is_scanned = True

    def _open(self, request: Request) -> _lookup.Text | None:
        if not request.max_length:
            return None
        text = self._text_of[request] = _lookup.Text(request.tokens, request.max_length)
        return text
