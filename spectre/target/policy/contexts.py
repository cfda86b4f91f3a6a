"""Verify costs for each length of context.

A long context adds the same KV to read at any width. That is no common factor, so one table cannot follow it.
"""

import math

from spectre.target.policy import tuning
from spectre.target.policy.costs import CostTable
from spectre.target.policy.plain_steps import PlainSteps
from spectre.target.requests import Request


class Contexts:
    """A band is a doubling of the mean context. Each has its own costs, and times its own plain steps."""

    def __init__(self, verify: CostTable, plain_steps: PlainSteps) -> None:
        self.band, self._known = 0, {0: (verify, plain_steps)}
        self._batch: list[Request] = []
        self._rounds = 0

    def follow(self, requests: list[Request]) -> tuple[CostTable, PlainSteps]:
        # Most rounds have the batch of the last one, and contexts grow slowly.
        self._rounds += 1
        if requests != self._batch or self._rounds % tuning.SURVEY_ROUNDS == 0:
            self._batch = requests
            self._survey(requests)
        return self._known[self.band]

    def _survey(self, requests: list[Request]) -> None:
        tokens = sum([len(request.tokens) for request in requests])
        least = max(tuning.SHORT_CONTEXT * len(requests), tuning.LITTLE_KV)
        place = math.log2(max(tokens, 1) / least) + 1
        if not self.band - tuning.BAND_MARGIN < place < self.band + 1 + tuning.BAND_MARGIN:
            self.band = max(int(place), 0)
        if self.band not in self._known:
            self._known[self.band] = (verify := CostTable()), PlainSteps(verify)
