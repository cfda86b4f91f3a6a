"""Bounds what it costs to learn the verify times of widths that are not in use."""

from __future__ import annotations

from collections.abc import Sequence

from spectre.target.acceptance import Acceptance
from spectre.target.costs import CostTable, bucket
from spectre.target.planner import Plan

_PERIOD = 16
_SETTLED_TURNS = 8  # A width that is known well is tried this much less often.
_REACH = 0.9
_BUDGET = 0.005  # of all rounds


class Trials:
    """A trial is one verify at a rival's width. It gains nothing but the measurement."""

    def __init__(self, verify: CostTable, acceptance: Acceptance) -> None:
        self._verify = verify
        self._acceptance = acceptance
        self._rounds = 0
        self._width: int | None = None
        # Both in rounds.
        self._allowance = 0.0
        self._waste = 0.0

    def pass_round(self) -> None:
        self._rounds += 1
        self._allowance += _BUDGET
        self._width = None

    def widest(self, batch: int, widths: Sequence[int]) -> int:
        """Unknown costs are guessed hopefully, so a plan may only double the rows seen, or add one width."""
        rows, seen = bucket(batch), self._verify.most_rows
        return max(2 * seen // rows, next((width for width in widths if rows * width > seen), widths[-1]))

    def consider(self, batch: int, plan: Plan, rivals: Sequence[Plan]) -> None:
        turn, phase = divmod(self._rounds, _PERIOD)
        widths = [rival.width for rival in rivals if not phase and self._is_due(batch, plan, rival, turn)]
        if not widths:
            return
        width = widths[(turn + turn // _SETTLED_TURNS) % len(widths)]
        # It has only the plan's drafts: a wider trial pads them, and a narrower one drops some.
        length, seconds = self._acceptance.length, self._verify.seconds
        tokens = length(min(width, plan.width)) / length(plan.width)
        self._waste = max(seconds(batch, width) / seconds(batch, plan.width) - tokens, 0.0)
        if self._waste <= self._allowance:
            self._width = width

    def take(self) -> int | None:
        """The width to try in this round, if there is one."""
        if self._width is not None:
            self._allowance -= self._waste
        return self._width

    def _is_due(self, batch: int, plan: Plan, rival: Plan, turn: int) -> bool:
        if rival.width == plan.width:
            return False
        is_close = rival.rate > _REACH * plan.rate
        if self._verify.is_settled(batch, rival.width):
            return is_close and turn % _SETTLED_TURNS == 0
        # A stall in a width's first run must not rule it out for good.
        return is_close or self._verify.is_measured(batch, rival.width)
