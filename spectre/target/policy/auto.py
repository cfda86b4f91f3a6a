"""Chooses each round's width, fan-out and waiting by the tokens a second that they promise."""

from spectre.target.policy import tuning
from spectre.target.policy.base import Policy
from spectre.target.policy.costs import bucket
from spectre.target.policy.planner import Plan, Planner, first_feeds


class Auto(Policy):
    chooses_context = True
    # A trial is one verify at a rival's width. It gains nothing but the measurement.
    _trial = (-1, 0, 0.0)  # the latest one's round, width and waste
    _wasted = 0.0  # in rounds, by all that were run

    def choose_plan(self, planner: Planner) -> Plan:
        widest = self.widest_known()
        if self.is_shared:
            widest = min(widest, max(tuning.SHARED_WIDTH, self.widths[:2][-1]))

        def merit(plan: Plan) -> float:
            stickiness = tuning.STICKINESS if plan.width in (1, self.current.width) else 1.0
            return plan.rate * stickiness * (1 - tuning.BRANCH_COST * plan.fanout)

        rivals = [max(planner.plans(w, not self.is_shared), key=merit) for w in self.widths if w <= widest]
        best = max(rivals, key=merit)
        self.consider_trial(best, rivals)
        return best

    def waits_for_lookahead(self, late: int, hopeful: float, remaining: float) -> bool:
        plan = self.current
        gain = hopeful * self.acceptance.worth(plan.width, plan.fanout)
        repair = self.latency(late, 1, max(plan.width - 1, 1)) + self.step / 2
        return remaining < repair * hopeful / late and remaining * plan.rate < gain

    def waits_for_repair(self, rolled_back: float, drafted: int) -> bool:
        plan = self.current
        if plan.width == 1 or not rolled_back:
            return False
        seconds = self.latency(round(rolled_back), 1, plan.width - 1)
        if rolled_back == drafted:
            seconds += self.verify.seconds(self.batch, plan.width) - self.verify.seconds(self.batch, 1)
        return rolled_back * self.acceptance.worth(plan.width, plan.fanout) > seconds * plan.rate

    def choose_width(self, lengths: list[int]) -> int:
        round_, width, waste = self._trial
        if round_ == self.rounds:
            self._wasted += waste
            return width
        covering = super().choose_width(lengths)
        longest, drafted = max(lengths), len(lengths) - lengths.count(0)

        def surplus(width: int) -> float:
            gain = drafted * (self.acceptance.length(min(width, longest + 1)) - 1)
            return gain - self.current.rate * self.verify.seconds(self.batch, width)

        return max((width for width in self.widths if width <= covering), key=surplus)

    def choose_fanout(self, width: int, drafted: int) -> int:
        """A verify narrower than planned is over sooner, and the look-ahead must still arrive in time."""
        fanout, depth = self.current.fanout, self.current.width
        if width < depth:
            seconds = self.verify.seconds(self.batch, width) / tuning.LOOKAHEAD_MARGIN
            while fanout > 1 and self.latency(drafted, fanout, depth, first_feeds(width, fanout)) > seconds:
                fanout = int(fanout * tuning.FANOUT_STEP)
        return fanout

    def widest_known(self) -> int:
        """Unknown costs are guessed hopefully, so a plan may only double the rows seen, or add one width."""
        rows, seen = bucket(self.batch), self.verify.most_rows()
        return max(2 * seen // rows, next((w for w in self.widths if rows * w > seen), self.widths[-1]))

    def consider_trial(self, plan: Plan, rivals: list[Plan]) -> None:
        turn, phase = divmod(self.rounds, tuning.TRIAL_PERIOD)
        if phase or not (due := [r for r in rivals if r.width != plan.width and self._is_due(plan, r, turn)]):
            return
        width = due[(turn + turn // tuning.SETTLED_TURNS) % len(due)].width
        # It has only the plan's drafts: a wider trial pads them, and a narrower one drops some.
        length, seconds = self.acceptance.length, self.verify.seconds
        tokens = length(min(width, plan.width)) / length(plan.width)
        waste = max(seconds(self.batch, width) / seconds(self.batch, plan.width) - tokens, 0.0)
        if self._wasted + waste <= tuning.TRIAL_BUDGET * self.rounds:
            self._trial = self.rounds, width, waste

    def _is_due(self, plan: Plan, rival: Plan, turn: int) -> bool:
        is_close = rival.rate > tuning.TRIAL_REACH * plan.rate
        if self.verify.is_settled(self.batch, rival.width):
            return is_close and turn % tuning.SETTLED_TURNS == 0
        # A stall in a width's first run must not rule it out for good.
        return is_close or self.verify.is_measured(self.batch, rival.width)
