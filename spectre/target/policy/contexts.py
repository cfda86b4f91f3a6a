"""Verify costs for each length of context.

A long context adds the same KV to read at any width. That is no common factor, so one table cannot follow it.
"""

import copy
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
        self._rounds, self._place = 0, 0.0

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
        last, left, self._place = self._place, self.band, math.log2(max(tokens, 1) / least) + 1
        if not left - tuning.BAND_MARGIN < self._place < left + 1 + tuning.BAND_MARGIN:
            self.band = max(int(self._place), 0)
        if self.band in self._known:
            return
        if 0 < self._place - last < tuning.BAND_MARGIN:
            # The batch has grown into it, so what was learned still holds, and nothing need be tried again.
            verify, _ = self._known[self.band] = copy.deepcopy(self._known[left])
            verify.blame_context()
        else:
            self._known[self.band] = (verify := CostTable()), PlainSteps(verify)
