"""Chooses each round's width, fan-out and waiting by the tokens a second that they promise."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from spectre.target.policy import tuning
from spectre.target.policy.base import Policy
from spectre.target.policy.contexts import Contexts
from spectre.target.policy.costs import bucket
from spectre.target.policy.planner import Plan, Planner, first_feeds
from spectre.target.round import Draft, Proposal, Verdict


class Auto(Policy):
    chooses_context = True
    # A trial is one verify at a rival's width. It gains nothing but the measurement.
    # At width 1 only the rounds with probes can hold one, so it waits for its turn.
    _trial: tuple[int, int, float] | None = None  # the next one's batch size, width and waste
    _wasted = 0.0  # in rounds, by all that were run

    def __init__(self, widths: Iterable[int]) -> None:
        super().__init__(widths)
        self._contexts = Contexts(self.verify, self.plain_steps)

    def choose_plan(self, planner: Planner) -> Plan:
        widest = self.widest_asked(self.widest_known())

        def merit(plan: Plan) -> float:
            if plan.width == 1:
                return plan.rate * tuning.STICKINESS * (tuning.LEAST_GAIN if self.current.width > 1 else 1.0)
            stickiness = tuning.STICKINESS if plan.width == self.current.width else 1.0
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
            plain = self.verify.seconds(self.batch, 1) + self.exposed
            seconds += max(self.verify.seconds(self.batch, plan.width) - plain, 0.0)
        return rolled_back * self.acceptance.worth(plan.width, plan.fanout) > seconds * plan.rate

    def choose_width(self, drafts: Collection[Draft]) -> int:
        has_copies, rate = any(draft.gains for draft in drafts), self.current.rate
        if not has_copies:
            trial, self._trial = self._trial, None
            if trial and trial[0] == bucket(self.batch) and trial[1] in self.widths:
                self._wasted += trial[2]
                return trial[1]
        widest = max([len(draft.gains) for draft in drafts]) if has_copies else super().choose_width(drafts)
        if widest == 1:
            return 1
        gains = [0.0, *self.confidence.reach(list(drafts), widest - 1).sum(axis=0).cumsum().tolist()]
        if has_copies:
            copied = list(map(sum, zip(*[draft.gains for draft in drafts if draft.gains], strict=True)))
            alone = self.price_copies(copied)[0] * self.batch / self.verify.seconds(self.batch, 1)
            rate = max(alone, rate) if self.current.width > 1 else alone
        seconds = self._hope if has_copies else partial(self.verify.seconds, self.batch)
        gains[0] -= rate * self.exposed
        return max((w for w in self.widths if w <= widest), key=lambda w: gains[w - 1] - rate * seconds(w))

    def observe(self, verdict: Verdict) -> None:
        self.verify, self.plain_steps = self._contexts.follow(verdict.proposal.requests)
        super().observe(verdict)
        self.confidence.observe_verdict(verdict)

    def observe_guesses(self, right: bytes, wrong: bytes, width: int) -> None:
        self.confidence.observe(right + wrong, wrong)
        if width == 1:
            self.confidence.remember(right + wrong)

    def price_copies(self, gains: Sequence[float]) -> tuple[float, int]:
        """The best speed-up over plain decoding that copies alone promise, and its width."""
        if not self.verify:
            return 1.0, 1
        plain, widest = self.verify.seconds(self.batch, 1), min(self.widest_known(), len(gains))
        speeds = {
            w: (1 + gains[w - 1] / self.batch) * plain / self._hope(w) for w in self.widths if w <= widest
        }
        best = max(speeds, key=speeds.__getitem__)
        return speeds[best], best

    def _hope(self, width: int) -> float:
        """A verify's seconds. Copies have no trials, so now and then a width's first runs are doubted."""
        verify, batch = self.verify, self.batch
        seconds = verify.seconds(batch, width)
        if (
            self.rounds % tuning.TRIAL_PERIOD
            or verify.is_settled(batch, width)
            or not verify.is_measured(batch, width)
        ):
            return seconds
        return min(seconds, verify.seconds(batch, 1) * width**tuning.GROWTH_PRIOR)

    def choose_fanout(self, proposal: Proposal, drafted: int) -> int:
        """A verify narrower than planned is over sooner, and a wider one has more drafts to feed again."""
        fanout, depth, width = self.current.fanout, self.current.width, proposal.width
        if width != depth:
            seconds = self.verify.seconds(self.batch, width) / tuning.LOOKAHEAD_MARGIN
            while fanout > 1 and self.latency(drafted, fanout, depth, first_feeds(width, fanout)) > seconds:
                fanout = int(fanout * tuning.FANOUT_STEP)
        return fanout

    def widest_asked(self, widest: int) -> int:
        return min(widest, max(tuning.SHARED_WIDTH, self.widths[:2][-1])) if self.is_shared else widest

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
        waste = max(min(seconds(self.batch, width) / seconds(self.batch, plan.width), width) - tokens, 0.0)
        # A stall would price its own second look out of reach, so that one is paid for afterwards.
        is_second_look = self.verify.samples(self.batch, width) == 1
        if self._wasted + (0.0 if is_second_look else waste) <= tuning.TRIAL_BUDGET * self.rounds:
            self._trial = bucket(self.batch), width, waste

    def _is_due(self, plan: Plan, rival: Plan, turn: int) -> bool:
        is_close = rival.rate > tuning.TRIAL_REACH * plan.rate
        if self.verify.is_settled(self.batch, rival.width):
            return is_close and turn % tuning.SETTLED_TURNS == 0
        # A stall in a width's first run must not rule it out for good.
        return is_close or self.verify.is_measured(self.batch, rival.width)
