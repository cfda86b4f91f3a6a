"""Decides each round's width, fan-out and waiting. The fixed modes are settings of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from spectre.target import causes
from spectre.target.acceptance import Acceptance
from spectre.target.costs import CostTable, bucket
from spectre.target.drafter import Drafter
from spectre.target.planner import LOOKAHEAD_MARGIN, Plan, Planner, first_feeds, rollback_threshold
from spectre.target.trials import Trials

_REPLAN_ROUNDS = 8
_STICKINESS = 1.02  # A new plan must beat the present one by this much.
_BRANCH_COST = 0.001  # of the rate per branch, so that idle capacity is spent only where it helps
_PROBE_PERIOD = 32
_PROBE_ROUNDS = 6
# The drafter's own users wait out every draft step, so while it has any they get the paper's short chains.
_SHARED_WIDTH = 4


class Waiting(Enum):
    ALWAYS = auto()
    NEVER = auto()
    ABOVE_THRESHOLD = auto()
    WHEN_IT_PAYS = auto()


@dataclass(frozen=True)
class Policy:
    waiting: Waiting
    lookahead: bool = True
    adaptive: bool = False


POLICIES = {
    "serial": Policy(Waiting.ALWAYS, lookahead=False),
    "ordinary": Policy(Waiting.ALWAYS),
    "parallel": Policy(Waiting.NEVER),
    "hybrid": Policy(Waiting.ABOVE_THRESHOLD),
    "auto": Policy(Waiting.WHEN_IT_PAYS, adaptive=True),
}


class Controller:
    def __init__(self, mode: str, widths: Sequence[int]) -> None:
        self.mode = mode
        self.policy = POLICIES[mode]
        self.widths = self._all_widths = sorted({1, *widths})
        self.acceptance = Acceptance()
        self.verify = CostTable()
        self.plan = Plan(1 if self.policy.adaptive else self.widths[-1])
        self.batch = 1
        self.rollback_ratio = 0.0
        self.threshold = 0.0
        self.step_seconds = 0.0
        # Speed-ups over plain decoding: the plan's, and the best there could be if drafts took no time.
        self.gain = 1.0
        self.gain_with_free_drafts = 1.0
        self._drafters: Sequence[Drafter] = ()
        self._rounds = 0
        self._planned_for: tuple[object, ...] | None = None
        self._bands: list[int] = []
        self._probe_phase = 0
        self._measured = False
        self._trials = Trials(self.verify, self.acceptance)

    @property
    def lookahead_depth(self) -> int:
        """At width 1 a lone guess of the next token tracks acceptance, at no cost to the target."""
        if self.plan.width > 1:
            return self.plan.width if self.policy.lookahead else 0
        return int(not self._measured or self._probe_phase < _PROBE_ROUNDS)

    @property
    def limit(self) -> str:
        """What keeps the gain from being higher."""
        if not self._measured:
            return causes.UNMEASURED
        if self.acceptance.first < causes.POOR_ACCEPTANCE:
            return causes.LOW_ACCEPTANCE
        if self.gain_with_free_drafts >= causes.WORTHWHILE_GAIN * max(self.gain, 1.0):
            return causes.TOO_SLOW
        if self.gain >= causes.WORTHWHILE_GAIN:
            return causes.UNMEASURED
        return (
            causes.BATCH_TOO_LARGE if self.batch > 1 and self._may_pay_alone() else causes.VERIFY_TOO_COSTLY
        )

    def probe_soon(self) -> None:
        """What was learned from other requests may not hold for these."""
        self._probe_phase = 0

    def limit_width(self, widest: int) -> None:
        widths = [width for width in self._all_widths if width <= widest]
        if widths != self.widths:
            self.widths, self._planned_for = widths, None
            if not self.policy.adaptive or self.plan.width > widest:
                self.plan = Plan(widths[-1])

    def begin_round(self, batch: int, drafted: int, drafters: Sequence[Drafter]) -> None:
        self._rounds += 1
        self._trials.pass_round()
        self.batch = batch
        self._drafters = [drafter for drafter in drafters if drafter.speed.steps and drafter.sequences]
        self._pass_probe_round(drafters)
        self.acceptance.age(is_probing=self.plan.width == 1)
        self._measured = bool(self._drafters and self.verify and drafted)
        if not self._measured:
            self._planned_for = None
            if self.policy.adaptive:
                self.plan = Plan(1)
            return
        width = self.plan.width if self.plan.width > 1 else self.widths[-1]
        verify = self.verify.seconds(batch, width)
        # T_D, with the link's delay spread over a chain.
        self.step_seconds = self.latency(drafted, 1, width - 1, with_prefills=False) / (width - 1)
        self.threshold = rollback_threshold(self.acceptance.length(width), self.step_seconds, verify, width)
        shared = any(drafter.is_shared for drafter in self._drafters)
        delayed = any(drafter.speed.prefill_delay for drafter in self._drafters)
        shape = bucket(batch), bucket(drafted), shared, delayed, self._bands
        learning = not self.verify.is_settled(batch, self.plan.width)
        # Both the last probe's reply and its verdict are in by now.
        learning |= self.plan.width == 1 and self._probe_phase == _PROBE_ROUNDS
        if shape != self._planned_for or learning or self._rounds % _REPLAN_ROUNDS == 0:
            self._planned_for = shape
            self._replan(Planner(batch, drafted, self.acceptance, self.verify, self.latency), shared)

    def latency(
        self, sequences: int, fanout: int, depth: int, first: int = 1, with_prefills: bool = True
    ) -> float:
        """Seconds until the slowest drafter has answered for its share of `sequences`."""
        placed = sum(len(drafter.sequences) for drafter in self._drafters)
        slowest = 0.0
        for drafter in self._drafters:
            share = max(1, round(sequences * len(drafter.sequences) / max(placed, 1)))
            delay = drafter.speed.prefill_delay if with_prefills else 0.0
            slowest = max(slowest, delay + drafter.speed.latency(share * fanout, depth, share * first))
        return slowest

    def waits_for_lookahead(self, late: int, hopeful: float, remaining: float) -> bool:
        """A look-ahead for `late` sequences is `remaining` seconds away and should save `hopeful`."""
        if self.policy.waiting is Waiting.WHEN_IT_PAYS:
            gain = hopeful * self.acceptance.worth(self.plan.width, self.plan.fanout)
            repair = self.latency(late, 1, max(self.plan.width - 1, 1)) + self.step_seconds / 2
            return remaining < repair * hopeful / late and remaining * self.plan.rate < gain
        # A repair continues the same chain from where it stands, so only a round without one waits here.
        return hopeful > 0 and not self.waits_for_repair(late - hopeful, late)

    def waits_for_repair(self, rolled_back: float, drafted: int) -> bool:
        waiting, width = self.policy.waiting, self.plan.width
        if waiting is Waiting.ABOVE_THRESHOLD:
            return rolled_back / drafted > self.threshold or not self._measured
        if waiting is not Waiting.WHEN_IT_PAYS:
            return waiting is Waiting.ALWAYS
        if width == 1 or not rolled_back:
            return False
        seconds = self.latency(round(rolled_back), 1, width - 1)
        if rolled_back == drafted:
            seconds += self.verify.seconds(self.batch, width) - self.verify.seconds(self.batch, 1)
        return rolled_back * self.acceptance.worth(width, self.plan.fanout) > seconds * self.plan.rate

    def choose_width(self, longest: int, with_drafts: int) -> int:
        """The verify width, given the longest candidate and how many sequences have one."""
        if trial := self._trials.take():
            return trial
        covering = next(width for width in self.widths if width > min(longest, self.plan.width - 1))
        if not self.policy.adaptive or covering == 1:
            return covering

        def surplus(width: int) -> float:
            gain = with_drafts * (self.acceptance.length(min(width, longest + 1)) - 1)
            return gain - self.plan.rate * self.verify.seconds(self.batch, width)

        return max((width for width in self.widths if width <= covering), key=surplus)

    def choose_fanout(self, width: int, drafted: int) -> int:
        """A verify narrower than planned is over sooner, and the look-ahead must still arrive in time."""
        fanout, depth = self.plan.fanout, self.plan.width
        if width < depth:
            seconds = self.verify.seconds(self.batch, width) / LOOKAHEAD_MARGIN
            while fanout > 1 and self.latency(drafted, fanout, depth, first_feeds(width, fanout)) > seconds:
                fanout = fanout * 3 // 4
        return fanout

    def _pass_probe_round(self, drafters: Sequence[Drafter]) -> None:
        self._probe_phase = (self._probe_phase + 1) % _PROBE_PERIOD
        bands = [drafter.speed.band for drafter in drafters]
        can_guess = any(len(drafter.sequences) > len(drafter.prefilling) for drafter in drafters)
        if bands != self._bands or not can_guess:
            self._bands = bands
            self.probe_soon()

    def _may_pay_alone(self) -> bool:
        """False if wider verifies were measured at batch 1, and do not pay there either."""
        verify, length = self.verify, self.acceptance.length
        if not verify.is_measured(1, 1):
            return True
        rates = [length(w) / verify.seconds(1, w) for w in self.widths[1:] if verify.is_measured(1, w)]
        return not rates or max(rates) * verify.seconds(1, 1) >= causes.WORTHWHILE_GAIN

    def _replan(self, planner: Planner, shared: bool) -> None:
        plain_rate = next(planner.plans(1, False)).rate
        self.gain_with_free_drafts = max(map(planner.rate_with_free_drafts, self.widths)) / plain_rate
        if not self.policy.adaptive:
            self.gain = next(planner.plans(self.plan.width, False)).rate / plain_rate
            return
        widest = self._trials.widest(planner.batch, self.widths)
        if shared:
            widest = min(widest, max(_SHARED_WIDTH, self.widths[:2][-1]))

        def merit(plan: Plan) -> float:
            stickiness = _STICKINESS if plan.width in (1, self.plan.width) else 1.0
            return plan.rate * stickiness * (1 - _BRANCH_COST * plan.fanout)

        best = [max(planner.plans(w, not shared), key=merit) for w in self.widths if w <= widest]
        self.plan = max(best, key=merit)
        self.gain = self.plan.rate / plain_rate
        self._trials.consider(planner.batch, self.plan, best)
