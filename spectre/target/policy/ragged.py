"""`auto` on a host that verifies no padding: a round's rows go to the drafts likeliest to be accepted."""

from collections.abc import Iterable, Sequence

import numpy as np

from spectre.target.policy import tuning
from spectre.target.policy.auto import Auto
from spectre.target.policy.costs import bucket
from spectre.target.policy.planner import Plan, Planner
from spectre.target.policy.row_costs import RowCosts
from spectre.target.policy.row_planner import RowPlanner
from spectre.target.requests import Request
from spectre.target.round import Draft, Proposal, Verdict, fit, shorten


class Ragged(Auto):
    """A plan's width bounds a drafter's chains. Costs are learned by the mean width that was really run."""

    def __init__(self, widths: Iterable[int]) -> None:
        super().__init__(widths)
        self._planner: RowPlanner | None = None
        self._costs: RowCosts | None = None
        self._priced_for: tuple[object, ...] = ()
        self._is_learning = False
        self._repairs: dict[tuple[int, int, bool], int] = {}

    @property
    def costs(self) -> RowCosts:
        """Made again only when it may have changed much, since that costs host time."""
        shape, turn = (self.verify, self.batch, self.widths[-1]), self.rounds // tuning.REPLAN_ROUNDS
        if self._costs is None or (shape, turn) != self._priced_for:
            self._costs, self._priced_for = RowCosts(*shape, self.exposed, turn % 2 > 0), (shape, turn)
        return self._costs

    def replan(self, planner: Planner) -> None:
        was, plain = self.current, Plan(1, 1, self.batch / self.verify.seconds(self.batch, 1))
        self._is_learning, self.current, self.gain, self.gain_with_free_drafts = False, plain, 1.0, 1.0
        self._repairs.clear()
        if self.widths[-1] == 1:
            return
        reach = self.confidence.likely_reach(self.widths[-1] - 1)
        rows = self._planner = RowPlanner(planner, self.costs, reach, round(1 + was.drafts))

        def merit(widths: np.ndarray, fanouts: np.ndarray) -> np.ndarray:
            return (1 - tuning.BRANCH_COST * fanouts) * (1 - tuning.DEPTH_COST * widths)

        best = rows.best_plan(self.widest_asked(self.widths[-1]), not self.is_shared, merit)
        if best.rate > plain.rate * (tuning.LEAST_GAIN if was.width > 1 else tuning.RESUMING_GAIN):
            self.current, self.gain = best, best.rate / plain.rate
        self.gain_with_free_drafts = rows.rate_with_free_drafts() / plain.rate

    def is_learning(self) -> bool:
        return self._is_learning

    def choose_repair(self, rolled_back: int, drafted: int) -> int:
        if self._planner is None or self.current.width == 1 or not rolled_back or not self.current.rate:
            return 0
        # A large batch has about the same share rolled back in every round of a plan.
        key = round(tuning.REPAIR_SHARES * rolled_back / drafted), bucket(drafted), rolled_back == drafted
        if key not in self._repairs:
            self._repairs[key] = self._planner.best_repair(self.current, rolled_back, drafted - rolled_back)
        return self._repairs[key]

    def allot(self, requests: list[Request], offers: dict[Request, Draft]) -> tuple[int, list[Draft]]:
        drafts = fit(requests, offers, self.widths[-1])
        self.confidence.remember(b"".join([draft.chances for draft in drafts]))
        if not (depth := max([len(draft.tokens) for draft in drafts])) or not self.verify:
            return 1, fit(requests, offers, 1)
        # By depth first and sorted stably, so that no draft gets a row before the one that it follows.
        reach = self.confidence.reach(drafts, depth).T.ravel()
        seconds = self.costs.seconds[: np.count_nonzero(reach) + 1]
        order = np.argsort(-reach, kind="stable")[: len(seconds) - 1]
        gains = np.concatenate(([0.0], reach[order].cumsum()))
        if self.current.width > 1 and not any(draft.gains for draft in drafts):
            rate = self.current.rate
        else:  # Copies come and go, so no plan knows of them.
            rate = max(self.current.rate, ((len(drafts) + gains) / seconds).max())
        count = self._choose_count(gains - rate * seconds, rate * seconds[0])
        lengths = np.bincount(order[:count] % len(drafts), minlength=len(drafts)).tolist()
        longest = max(lengths)
        return next(width for width in self.widths if width > longest), shorten(drafts, lengths)

    def _choose_count(self, worth: np.ndarray, round_worth: float) -> int:
        """The best number of drafts. Now and then it is a trial: only a change of rows shows their cost."""
        best, (turn, phase) = int(worth.argmax()), divmod(self.rounds, tuning.RUNG_TRIAL_PERIOD)
        if phase or (trial := self.costs.neighbour(best, is_above=turn % 2 > 0)) >= len(worth):
            return best
        wasted = self._wasted + (worth[best] - worth[trial]) / round_worth
        if wasted > tuning.TRIAL_BUDGET * self.rounds:
            return best
        self._wasted = wasted
        return trial

    def price_copies(self, gains: Sequence[float]) -> tuple[float, int]:
        """Only a copy takes rows, and about one for each token that it should gain."""
        if not self.verify:
            return 1.0, 1
        seconds, depth = self.costs.seconds, min(len(gains), self.widths[-1]) - 1
        drafts = np.arange(min(round(gains[depth] / tuning.COPY_CHANCE) + 1, len(seconds)))
        speeds = (
            (1 + drafts * tuning.COPY_CHANCE / self.batch) * self.verify.seconds(self.batch) / seconds[drafts]
        )
        return float(speeds.max()), self.widths[-1]

    def planned_gain(self) -> float:
        return self.current.gain

    def planned_seconds(self) -> float:
        return self._seconds(self.batch, 1 + self.current.drafts) if self.verify else 0.0

    def seconds_of(self, proposal: Proposal) -> float:
        return self._seconds(len(proposal.drafts), proposal.mean_width)

    def choose_fanout(self, proposal: Proposal, drafted: int) -> int:
        """Rounds differ in their rows, and a short one hides fewer branches."""
        fanout, depth = self.current.fanout, self.current.width
        if fanout > 1:
            seconds = self.seconds_of(proposal) / tuning.LOOKAHEAD_MARGIN
            feeds = round(proposal.mean_width)
            while fanout > 1 and self.latency(drafted, fanout, depth, feeds) > seconds:
                fanout = int(fanout * tuning.FANOUT_STEP)
        return fanout

    def observe_acceptance(self, verdict: Verdict) -> None:
        """With the guesses at bonus tokens, this counts every committed token once, whatever got rows."""
        passed = verdict.accepted - verdict.copied.accepted
        self.acceptance.observe(passed, passed + verdict.rejected - verdict.copied.rejected)

    def observe_lookaheads(self, width: int, fanout: int, tried: int, survived: int, by_chain: int) -> None:
        if width == 1:
            self.acceptance.observe(by_chain, tried)
        if tried:
            self.acceptance.observe_spread(fanout, survived, tried, by_chain / tried)

    def observe_guesses(self, right: bytes, wrong: bytes, width: int) -> None:
        super().observe_guesses(right, wrong, width)
        if width > 1:
            self.acceptance.observe(len(right), len(right) + len(wrong))

    def observe_cost(self, verdict: Verdict) -> None:
        batch, width = len(verdict.counts), verdict.proposal.mean_width
        rung, ratio = self._costs_at(batch).nearest(width) if width > 1 else (1.0, 1.0)
        if not self.verify.is_settled(batch, rung):
            self._is_learning, self._costs = True, None
        self.verify.observe(batch, rung, verdict.seconds * ratio)
        if self.rounds % (tuning.DOUBT_PERIOD * -(-batch // tuning.DOUBT_BATCH)) == 0:
            self.verify.doubt_unused(batch)

    def _seconds(self, batch: int, width: float) -> float:
        if width == 1:
            return self.verify.seconds(batch, 1)
        rung, ratio = self._costs_at(batch).nearest(width)
        return self.verify.seconds(batch, rung) / ratio

    def _costs_at(self, batch: int) -> RowCosts:
        """Under overlap a verdict comes when the next round, perhaps of another batch, has been planned."""
        if bucket(batch) == bucket(self.batch):
            return self.costs
        return RowCosts(self.verify, batch, self._all_widths[-1], self.exposed)
