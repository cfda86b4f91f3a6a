"""What every policy learns, and what it must decide. A new one is a subclass, and an entry in `POLICIES`."""

import math
from abc import ABC, abstractmethod
from itertools import count

from spectre.policy import tuning
from spectre.policy.acceptance import Acceptance
from spectre.policy.allocate import VerifyCosts
from spectre.policy.baseline import Baseline
from spectre.policy.context import Context
from spectre.policy.cost import CostModel, Shape
from spectre.policy.planner import Drafters, Planner
from spectre.policy.values import PLAIN, Draft, Forecast, Growth, Late, Layout, Outcome, Plan, Price, State


def _rounded(size: int) -> int:
    """Small counts exactly, and larger ones up to steps of an eighth to a quarter."""
    step = 1 << max(0, size.bit_length() - 3) if size > 16 else 1
    return -(-size // step) * step


def _tried_in_trees(outcome: Outcome) -> list[tuple[bytes, bytes]]:
    """What was stated for the first children that were reached and that passed, and then for the others."""
    tried, passed = (bytearray(), bytearray()), (bytearray(), bytearray())
    for draft, path in zip(outcome.drafts, outcome.paths, strict=True):
        for place, (parent, stated) in enumerate(zip(draft.parents or count(), draft.stated, strict=False)):
            if parent in path:
                tried[parent != place].append(stated)
                if place + 1 in path:
                    passed[parent != place].append(stated)
    return list(zip(map(bytes, tried), map(bytes, passed), strict=True))


class Policy(ABC):
    """All that a plan would not choose is paid from `credit`, a token bucket that counts in rounds."""

    chooses_context = False

    def __init__(self, layout: Layout, keep: float | None = None) -> None:
        self.layout, self.widths = layout, layout.widths  # The latter are those that this batch may have.
        self.context = Context(keep, self.chooses_context)
        self.acceptance, self.verify = Acceptance(), CostModel.prior(kv_tokens=200_000)
        self.siblings = Acceptance()  # of the tokens in a tree that are not their parent's first guess
        self.state, self.current, self.forecast = State(1, 0, 1), Plan(), Forecast()
        self.is_measured = False
        self.credit = tuning.EXPLORATION_BURST
        self._rounds, self._planned_acceptance, self._planned_latency = 0, 0.0, 0.0
        self._planned_for: tuple[object, ...] | None = None
        # Each wide round adds its urgency to the need for a plain step, which a gain is measured against.
        self._urgency: float | None = None
        self._need_of_plain, self._has_timed, self._is_certain = 0.0, False, False
        self._baseline, self.is_timing = Baseline(), False

    @abstractmethod
    def choose_plan(self, drafters: Drafters | None) -> Plan:
        """For the next few rounds. Until verifies and some drafter are measured, there are no `drafters`."""

    @abstractmethod
    def waits_for_lookahead(self, late: Late) -> bool: ...

    @abstractmethod
    def repair_depth(self, rolled_back: int, drafted: int) -> int:
        """Of `drafted` requests, `rolled_back` have no drafts. With 0, the verify waits for none."""

    def allocate(self, drafts: list[Draft], lengths: list[int]) -> list[Draft]:
        """What to verify of each draft. `lengths` are the most that a verify of chains could take."""
        self.acceptance.remember(b"".join([draft.stated for draft in drafts]))
        return list(map(Draft.first, drafts, lengths))

    def lookahead(self, shape: Shape) -> Growth:
        """For the drafters, behind a verify of that shape."""
        return Growth(self.current.width)

    def repair(self, depth: int) -> Growth:
        return Growth(depth)

    @property
    def wants_prompts(self) -> bool:
        return self.current.width > 1 or not self.is_measured

    @property
    def planned_seconds(self) -> float:
        return self.verify.seconds(self._shape_of(self.current))

    def review(self, state: State) -> None:
        """Plans anew if much has changed."""
        self.state = state
        measured = [drafter for drafter in state.drafters if drafter.steps.most_tokens]
        is_shared = any([drafter.is_shared for drafter in measured])
        load = (
            _rounded(state.batch),
            _rounded(state.eligible),
            state.widest,
            state.trees,
            len(measured),
            is_shared,
        )
        latency = sum([drafter.delay + drafter.step(1, 0) for drafter in measured])
        if load != self._planned_for or latency > 2 * self._planned_latency:
            self._planned_latency = latency
            self._planned_for, self._planned_acceptance, self._urgency = load, self.acceptance.rate, None
            self.widths = [width for width in self.layout.widths if width <= state.widest]
            self.is_measured = bool(measured and self.verify.most_tokens and state.eligible)
            self.forecast = Forecast()
            drafters = Drafters(measured, self.context.mean_length(state)) if self.is_measured else None
            self.current = self.choose_plan(drafters)

    def plan(self, state: State) -> Plan:
        self._rounds += 1
        if self._rounds % tuning.REPLAN_ROUNDS == 0:
            self._planned_for = None
        self.review(state)
        # A plain step forgoes its own drafts, and the look-ahead that it would have hidden.
        price = 2 * (1 - 1 / max(self.forecast.gain, tuning.WORTHWHILE_GAIN))
        if self.is_timing:
            self._need_of_plain, self.credit = 0.0, self.credit - price / 2
        elif self._need_of_plain >= tuning.PLAIN_PATIENCE and self.credit >= price * self._is_certain:
            self._need_of_plain, self.credit = 0.0, self.credit - price
            self.is_timing = True
        return PLAIN if self.is_timing else self.current

    def begin_plain_step(self, shape: Shape, drafter_seconds: float) -> None:
        """If it is timed, another follows while it is cold or a look-ahead is still running beside it."""
        is_disturbed = tuning.AT_REST * self.verify.seconds(shape) < drafter_seconds < math.inf
        self.is_timing &= is_disturbed or not self._baseline.is_warm(shape.requests)

    def observe(self, outcome: Outcome) -> Price:
        self.credit = min(self.credit + tuning.EXPLORATION_RATE, tuning.EXPLORATION_BURST)
        self._observe_drafts(outcome)
        shape, expected = outcome.shape, self.verify.seconds(outcome.shape)
        if outcome.drafter_seconds:
            busy = min(outcome.drafter_seconds / (expected or outcome.seconds or 1), 1.0)
            shape, expected = Shape(*shape[:-1], busy), expected * math.exp(self.verify.slowdown * busy)
        verify = self.verify = self.verify.after(shape, outcome.seconds)
        seconds, mean = verify.seconds(shape), math.exp(verify.noise / 2)  # The model's times are medians.
        if not 1 / tuning.WORTHWHILE_GAIN < expected / seconds < tuning.WORTHWHILE_GAIN:
            self._planned_for = None
        is_plain_step = shape.tokens == shape.requests and shape.busy < tuning.AT_REST
        baseline = self._observe_plain_cost(shape, outcome, is_plain_step)
        return Price(seconds * mean, verify.seconds(shape.plain) * mean, baseline, is_plain_step)

    def _observe_plain_cost(self, shape: Shape, outcome: Outcome, is_plain_step: bool) -> float | None:
        """Returns the round's baseline, and adds to the need for a timed step."""
        is_wide, is_timed = shape.tokens > shape.requests, outcome.plan.is_plain
        if is_timed or (is_plain_step and not shape.is_synchronous):
            self._baseline.add(shape, outcome.seconds, self.verify)
        if is_timed:
            self._urgency, self._has_timed = None, True
        if is_plain_step:
            return None
        if self._urgency is None:
            self._baseline.review(shape.plain, self.verify)
        # The first rounds may have been plain, but they were also the coldest.
        is_known = self._has_timed or not is_wide
        baseline = self._baseline.seconds(shape.plain, self.verify) if is_known else None
        if is_wide or (baseline is None and outcome.plan.width > 1):
            if self._urgency is None:
                self._urgency = self._review_plain_cost(shape)
            self._need_of_plain += self._urgency
        return baseline

    def _review_plain_cost(self, wide: Shape) -> float:
        """Notes whether the gain over a plain step is known, and returns the urgency of timing one."""
        doubt, noise = self.verify.doubt(wide.plain, wide), math.sqrt(self.verify.noise)
        is_timed = self._has_timed and self._baseline.is_current
        self._is_certain = is_timed and doubt < 2 * max(tuning.PLAIN_DOUBT, noise)
        # The nearer the gain is to 1, the more a plain step can change, and the less it costs.
        allowed = max(min(abs(self.forecast.gain - 1) / 4, tuning.PLAIN_DOUBT), noise / 2, tuning.LEAST_NOISE)
        urgency = max((doubt / allowed) ** 2 - 1, not self._baseline.is_settled)
        return min(urgency, 4) if self._has_timed else 4

    def _observe_drafts(self, outcome: Outcome) -> None:
        guesses, acceptance = outcome.guesses, self.acceptance
        tried, passed = guesses.right + guesses.wrong, guesses.right
        if tried and guesses.width == 1:
            acceptance.remember(tried)
        if outcome.paths:
            first, others = _tried_in_trees(outcome)
            tried, passed = tried + first[0], passed + first[1]
            if others[0]:
                self.siblings.observe(*others)
        elif outcome.shape.tokens > outcome.shape.requests:
            # The draft that was rejected, if one was, is the last that the verify reached.
            pairs = [(d.stated, n) for d, n in zip(outcome.drafts, outcome.counts, strict=True) if d.stated]
            tried += b"".join([stated[:count] for stated, count in pairs])
            passed += b"".join([stated[: count - 1] for stated, count in pairs])
        if tried:
            acceptance.observe(tried, passed)
            acceptance.observe_branches(guesses, 1 + outcome.plan.accepted)
            is_young = acceptance.evidence < 2 * tuning.PRIOR_DRAFTS
            if is_young or abs(acceptance.rate - self._planned_acceptance) > tuning.WORTHWHILE_GAIN - 1:
                self._planned_for = None

    def _shape_of(self, plan: Plan) -> Shape:
        batch = self.state.batch
        width = next(width for width in self.layout.widths if width >= plan.width)
        tokens = self.layout.tokens(batch, width, round(batch * plan.drafts))
        return Shape(tokens, batch, self.state.kv_tokens, plan.width > 1, plan.busy)

    def _make_planner(self, costs: VerifyCosts, drafters: Drafters, scale: float = 1.0) -> Planner:
        """With `scale`, every draft passes that much more often."""
        chances = self.acceptance.typical(self.widths[-1] - 1, scale)
        return Planner(costs, drafters, self.state.eligible, chances, self.acceptance.spread)

    def _forecast(self, planner: Planner, width: int, rate: float) -> Forecast:
        batch, kv_tokens, seconds = self.state.batch, self.state.kv_tokens, self.verify.seconds
        lengths, plain_rate = 1 + planner.gains[:, -1], batch / planner.costs.plain
        gain, alone = rate / plain_rate, Shape(1, 1, kv_tokens // batch)
        pays_alone = gain >= tuning.WORTHWHILE_GAIN or any(
            lengths[w - 1] * seconds(alone) >= tuning.WORTHWHILE_GAIN * seconds(alone._replace(tokens=w))
            for w in self.widths
        )
        delay = max(drafter.delay for drafter in planner.drafters.states)
        step = planner.drafters.step(self.state.eligible, 1) + delay / (width - 1)
        verify = seconds(Shape(batch * width, batch, kv_tokens, True, self.current.busy))
        free = max(planner.rate_with_free_drafts() / plain_rate, 1.0)
        return Forecast(gain, free, pays_alone, float(lengths[width - 1]), step, verify, width)
