"""`auto`: every choice is the one that promises the most committed tokens a second.

It explores while its bucket has credit. Costs then count as low as their doubt allows, and a drafter that
is at rest gets probes.
"""

import math

import numpy as np

from spectre.link.protocol import MAX_ASK_SECONDS, MAX_ROWS
from spectre.policy import tuning
from spectre.policy.allocate import VerifyCosts, allocate
from spectre.policy.base import Policy
from spectre.policy.cost import Shape
from spectre.policy.planner import Drafters, Planner
from spectre.policy.values import (
    GUESS,
    NO_DRAFT,
    PLACE,
    Draft,
    Growth,
    Late,
    Layout,
    Outcome,
    Plan,
    Price,
    State,
)
from spectre.settings import MAX_WIDTH


class Auto(Policy):
    chooses_context = True

    def __init__(self, layout: Layout, keep: float | None = None) -> None:
        super().__init__(layout, keep)
        self._costs: VerifyCosts | None = None
        self._tree_costs: VerifyCosts | None = None
        self._planner: Planner | None = None
        self._repairs: dict[tuple[int, bool], int] = {}  # It lasts as long as a plan.
        # What drafting has really saved lately, in rounds. It stops at 0, whatever the models say.
        self._savings, self._is_losing = tuning.EXPLORATION_BURST, False
        self._prefilling = 0.0  # the share of rounds with drafts in which a drafter prefills
        # What the last prompt and its guesses cost. The next one waits for that credit, or for half a bucket.
        self._prompt_cost = 0.0
        self._drafters = self._guesses_owed = self._copy_rounds = 0

    def plan(self, state: State) -> Plan:
        if len(state.drafters) > self._drafters:  # What was learned may not hold for a new one.
            self.credit = tuning.EXPLORATION_BURST
        self._drafters, self._copy_rounds = len(state.drafters), self._copy_rounds - 1
        plan = super().plan(state)
        if self._costs is None or self._costs.batch != state.batch:
            self._price_verifies()
        if plan.width > 1 or plan.is_plain or self.widths[-1] == 1:
            return plan
        # Rounds without a probe show what one costs.
        probes = 0 if self._is_losing or self._rounds % 2 else PLACE
        if not self.is_measured:
            probes = PLACE
        elif probes and self.credit <= min(self._prompt_cost, tuning.EXPLORATION_BURST / 2):
            probes = (
                GUESS if self.credit > 0 or self._guesses_owed > 0 or self.acceptance.may_have_risen else 0
            )
        looks_up = self._copy_rounds >= 0 or self._copies_pay()
        return Plan(probes=probes, copies=looks_up * self._deepest)

    def choose_plan(self, drafters: Drafters | None) -> Plan:
        costs = self._price_verifies()
        self._planner, self._repairs = None, {}
        if not (drafters and costs and self.widths[-1] > 1):
            return Plan()
        planner = self._planner = self._make_planner(costs, drafters)
        plan, plain_rate = self._best(planner), costs.batch / costs.plain

        def rate_with(others: Drafters, scale: float) -> float:
            return max(self._best(self._make_planner(costs, others, scale)).rate, plain_rate)

        self.context.review(self.state, self._rounds, drafters, self.acceptance, rate_with)
        if plan.rate * tuning.WORTHWHILE_GAIN < plain_rate:  # The models have explained any loss.
            self._savings = max(self._savings, tuning.EXPLORATION_BURST)
        self._is_losing = self._savings < (1 if self._is_losing else 0)
        extra = min(self._shape_of(plan).tokens - costs.batch, len(costs.mean) - 1)
        rate = plan.rate * costs.optimistic[extra] / costs.mean[extra]
        # It starts on a hope of a clear gain, and goes on while the likely one is any gain at all.
        # Each round that an earlier hope has lost, and that time has not made good, asks for a clearer one.
        is_drafting, lost = self.current.width > 1, max(tuning.EXPLORATION_BURST - self._savings, 0.0)
        least = tuning.WORTHWHILE_GAIN ** (1 if is_drafting else 1 + lost)
        pays = plan.rate > least * plain_rate or (is_drafting and rate > plain_rate)
        if not pays or self._is_losing:
            self.forecast = self._forecast(planner, self.widths[-1], plain_rate)
            return Plan()
        self.forecast = self._forecast(planner, plan.width, float(rate))
        return plan._replace(rate=float(max(rate, plain_rate)), copies=self._deepest)

    def waits_for_lookahead(self, late: Late) -> bool:
        """If that is sooner than the repair that it may save, and its drafts are worth the time."""
        assert self._planner
        plan, drafters, survival = self.current, self._planner.drafters, self.acceptance.survival
        chance = survival(late.width, late.fanout) if late.fanout > 1 else late.passed * self.acceptance.rate
        repair = drafters.latency(late.requests, plan.width - 1) + self.forecast.step / 2
        # Without drafts, the next look-ahead survives more often.
        worth = self.forecast.length - 1
        worth /= 1 + survival(1, plan.fanout) - survival(plan.width, plan.fanout)
        return late.seconds < chance * min(repair, late.requests * worth / plan.rate)

    def repair_depth(self, rolled_back: int, drafted: int) -> int:
        if not (self._planner and rolled_back):
            return 0
        # A large batch has about the same share rolled back in every round of a plan.
        key = round(8 * rolled_back / drafted), rolled_back == drafted
        if key not in self._repairs:
            self._repairs[key] = self._planner.repair_depth(self.current, rolled_back, drafted - rolled_back)
        return self._repairs[key]

    def allocate(self, drafts: list[Draft], lengths: list[int]) -> list[Draft]:
        self.acceptance.remember(b"".join([draft.stated[: draft.trunk] for draft in drafts]))
        if self._costs is None:
            return [NO_DRAFT] * len(drafts)
        # The plan's rate knows nothing of copies, and counts the time that a busy drafter adds.
        rate = self.current.rate * math.exp(self._costs.slowdown * self.current.busy)
        is_floor = not rate or any([draft.expected for draft in drafts])
        chains = allocate(self.acceptance.cumulative(drafts, lengths), self._costs, rate, is_floor)
        if self._tree_costs and (size := max([len(draft.tokens) for draft in drafts])) > min(lengths):
            chances = np.zeros((len(drafts), size))
            for row, draft in zip(chances, drafts, strict=True):
                row[: len(draft.tokens)] = (
                    self.acceptance.of_tree(draft, self.siblings) if draft.tokens else ()
                )
            places = np.argsort(-chances, kind="stable")  # So a parent comes before its children.
            trees = allocate(np.take_along_axis(chances, places, 1), self._tree_costs, chains.rate, is_floor)
            if trees[:2] > chains[:2]:
                self._explore(trees.waste)
                chosen = zip(drafts, places.tolist(), trees.lengths, strict=True)
                most = self._tree_costs.layout.widths[-1] - 1
                return [
                    draft.only(sorted(own[: min(n, len(draft.tokens), most)])) for draft, own, n in chosen
                ]
        self._explore(chains.waste)
        return list(map(Draft.first, drafts, map(min, chains.lengths, lengths)))

    def lookahead(self, shape: Shape) -> Growth:
        """A drafter that disturbs nobody may take up to twice the planned time, if this verify hides that."""
        assert self._planner
        plan, drafters = self.current, self._planner.drafters
        window, planned = (
            self.verify.seconds(each._replace(busy=plan.busy)) * tuning.WINDOW - drafters.delay
            for each in (shape, self._shape_of(plan))
        )
        is_slowed = self.verify.slowdown > tuning.WORTHWHILE_GAIN - 1
        is_sparing = is_slowed or drafters.is_shared
        work = plan.work * (1 + 1 / (2 * plan.width))  # Half a step more, or noise would cost it the last.
        seconds = work if plan.work > planned else min(window, work if is_sparing else 2 * work)
        if is_slowed and self.verify.least_slowdown < self.verify.slowdown * 2 / 3 and self._rounds % 2:
            seconds /= 2  # Only rounds that differ in this can show whether the drafter is the cause.
        growth = self.repair(1)._replace(
            fanout=plan.fanout, seconds=float(min(max(seconds, 0), MAX_ASK_SECONDS))
        )
        return growth._replace(depth=growth.depth + 1)

    def repair(self, depth: int) -> Growth:
        plan, trees = self.current, self._tree_costs
        floor = plan.floor / 2  # The drafter's chances are not calibrated, as the plan's are.
        if not trees:
            return Growth(self._deepest if self.layout.is_ragged else plan.width - 1, depth, 1, floor=floor)
        nodes = trees.layout.widths[-1] - 1
        floor = max(floor * trees.layout.is_ragged, 1 / (nodes + 1))
        return Growth(self._deepest, depth, plan.fanout, 0.0, nodes, floor)

    def observe(self, outcome: Outcome) -> Price:
        price, plan, batch = super().observe(outcome), outcome.plan, len(outcome.counts)
        plain_seconds = sum(outcome.counts) / batch * price.plain
        if outcome.copied >= 2 * batch and plain_seconds > tuning.COPY_GAIN * price.seconds:
            self._copy_rounds = tuning.COPY_ROUNDS
        elif outcome.copied and plan.width == 1:  # Optimism may have been why, and there is less of it now.
            self._price_verifies()
        is_prefilling, savings = math.isinf(outcome.drafter_seconds), tuning.EXPLORATION_RATE
        if plan.width > 1:
            saved = plain_seconds - price.seconds - outcome.waited
            savings += saved * plan.rate / (batch * (1 + plan.accepted))
            self._prefilling += (1 - tuning.ACCEPTANCE_MEMORY) * (is_prefilling - self._prefilling)
        elif is_prefilling:  # A prompt's work is wasted unless some guesses follow.
            self._prompt_cost *= self._guesses_owed > 0
            self._guesses_owed = tuning.GUESSES_A_PROMPT
        if self.forecast.gain <= 1 and outcome.drafter_seconds:
            busy = min(outcome.drafter_seconds / price.seconds, 1.0)
            cost = busy * (tuning.DRAFTER_WORTH + self.verify.slowdown) + 1 - self.forecast.gain
            self.credit -= max(cost, tuning.DRAFTER_WORTH / 2) * self.is_measured
            self._prompt_cost += cost * (self._guesses_owed > 0)
        self._guesses_owed -= len(outcome.guesses.right + outcome.guesses.wrong)
        most = tuning.EXPLORATION_BURST * min(max(self.forecast.gain, 1), 2)
        self._savings = min(max(self._savings + savings, -1.0), most)
        if self._savings < 0 and not self._is_losing:
            self._planned_for = None
        return price

    @property
    def _deepest(self) -> int:
        return min(max(self.widths[-1], *self.state.trees, 0), MAX_WIDTH) - 1

    def _explore(self, waste: float) -> None:
        """A dear trial is not repeated on the same plan, which knows nothing of its result."""
        self.credit -= waste
        if waste > tuning.WORTHWHILE_GAIN - 1:
            self._planned_for = None

    def _price_verifies(self) -> VerifyCosts | None:
        """Optimistically, while there is credit."""

        def price(layout: Layout) -> VerifyCosts:
            return VerifyCosts(self.verify, self._shape_of(self.current), layout, explores, True)

        # To start drafting on a hope takes a round's credit, and no loss that the models have not explained.
        may_start = self.credit > 1 and self._savings >= tuning.EXPLORATION_BURST
        explores = self.credit > 0 if self.current.width > 1 else may_start
        trees, is_known = self.state.trees, self.verify.most_tokens
        self._costs = price(self.layout._replace(widths=self.widths)) if is_known else None
        self._tree_costs = price(self.layout.for_trees(trees)) if is_known and trees else None
        return self._costs

    def _best(self, planner: Planner) -> Plan:
        # As with verifies, unknown costs are optimistic.
        most = min(3 * sum([drafter.steps.most_tokens for drafter in planner.drafters.states]), MAX_ROWS)
        widest, count = self.widths[-1], self.state.eligible
        fanouts = [fanout for fanout in tuning.FANOUTS if fanout == 1 or count * fanout <= most]
        if planner.drafters.is_shared:
            widest, fanouts = min(widest, max(tuning.SHARED_WIDTH, self.widths[1])), [1]
        return planner.best(range(2, widest + 1), fanouts, self._prefilling)

    def _copies_pay(self) -> bool:
        """Whether lookup is worth the overlap. Its matches are a round old, so their next token is spent."""
        copies, costs = self.state.copies[: self.widths[-1] + 1], self._costs
        if not (costs and self.state.has_copies):
            return False
        gains = np.array(copies[1:]) - copies[1]
        seconds = costs.at(np.arange(1, len(gains) + 1), np.ceil(gains))
        return bool(((1 + gains / costs.batch) * costs.plain / seconds).max() >= tuning.COPY_GAIN)
