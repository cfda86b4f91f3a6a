"""What every policy learns, and what it must decide. A new one is a subclass, and an entry in `POLICIES`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from spectre.target import causes
from spectre.target.policy import tuning
from spectre.target.policy.confidence import Confidence
from spectre.target.policy.costs import CostTable, Speed, bucket
from spectre.target.policy.plain_steps import PlainSteps
from spectre.target.policy.planner import PLAIN, Acceptance, Plan, Planner
from spectre.target.policy.probes import Probes
from spectre.target.requests import Request
from spectre.target.round import Draft, Proposal, Verdict, fit


class DrafterView(Protocol):
    speed: Speed
    is_shared: bool
    sequences: dict[int, Any]
    prefilling: set[int]


class View(NamedTuple):
    batch: int
    widest: int  # that the host can verify at this batch
    drafted: int  # requests that can have drafts
    drafters: Sequence[DrafterView]


class Policy(ABC):
    looks_ahead = True
    chooses_context = False  # whether it may compress long prompts unasked

    def __init__(self, widths: Iterable[int]) -> None:
        self.widths = self._all_widths = sorted({1, *widths})
        self.acceptance, self.confidence, self.verify = Acceptance(), Confidence(), CostTable()
        self.plain_steps = PlainSteps(self.verify)
        self.current, self.batch = Plan(self.least_width()), 1
        self.step = 0.0  # T_D, with the link's delay spread over a chain
        self.terms = 1.0, self.step, 0.0, 1  # L, T_D, T_T and γ
        self.is_measured = self.is_shared = self._only_copied = False
        # Speed-ups over plain decoding: the plan's, and the best there could be if drafts took no time.
        self.gain = self.gain_with_free_drafts = 1.0
        self._drafters: list[DrafterView] = []
        self._planned_for: tuple[object, ...] | None = None
        self._bands: list[int] = []
        self.rounds, self._probes = 0, Probes()
        self._exposed: dict[int, float] = {}  # by the batch's bucket

    @abstractmethod
    def choose_plan(self, planner: Planner) -> Plan:
        """One of the planner's plans, for the next few rounds."""

    @abstractmethod
    def waits_for_lookahead(self, late: int, hopeful: float, remaining: float) -> bool:
        """A look-ahead for `late` requests is `remaining` seconds away and should save `hopeful`."""

    @abstractmethod
    def waits_for_repair(self, rolled_back: float, drafted: int) -> bool:
        """Of `drafted` requests, `rolled_back` have no drafts unless the verify waits for new ones."""

    def least_width(self) -> int:
        """The narrowest of `widths` that it plans, and so its plan while nothing is measured."""
        return 1

    def choose_width(self, drafts: Collection[Draft]) -> int:
        """The verify's width, given the drafts at hand."""
        longest = min(max([len(draft.tokens) for draft in drafts]), self.current.width - 1)
        return next(width for width in self.widths if width > longest)

    def allot(self, requests: list[Request], offers: dict[Request, Draft]) -> tuple[int, list[Draft]]:
        """The verify's width, and what it tests of each request's draft."""
        width = self.choose_width(offers.values())
        return width, fit(requests, offers, width)

    def choose_repair(self, rolled_back: int, drafted: int) -> int:
        """The depth of the repair to wait for, or 0."""
        return self.current.width - 1 if self.waits_for_repair(rolled_back, drafted) else 0

    def choose_fanout(self, proposal: Proposal, drafted: int) -> int:
        return self.current.fanout

    def replan(self, planner: Planner) -> None:
        self.current, plain_rate = self.choose_plan(planner), planner.rate_with_free_drafts(1)
        self.gain = self.current.rate / plain_rate
        self.gain_with_free_drafts = max(map(planner.rate_with_free_drafts, self.widths)) / plain_rate

    def is_learning(self) -> bool:
        """Whether the plan rests on a cost that may still change much."""
        return not self.verify.is_settled(self.batch, self.current.width)

    def planned_gain(self) -> float:
        """The tokens that a drafter's drafts should add for a request."""
        return self.acceptance.length(self.current.width) - 1

    def planned_seconds(self) -> float:
        return self.verify.seconds(self.batch, self.current.width)

    def seconds_of(self, proposal: Proposal) -> float:
        return self.verify.seconds(len(proposal.drafts), proposal.width)

    def plan(self, view: View) -> Plan:
        self._take_view(view)
        if self.is_measured:
            self._review_plan(view.drafted)
        else:
            self._planned_for, self.current = None, Plan(self.least_width())
        if self.plain_steps.take_turn(view.batch):
            return PLAIN
        if (width := self.current.width) > 1:
            return self.current._replace(depth=width if self.looks_ahead else 0)
        # A lone guess of the next token tracks acceptance, at no cost to the target.
        is_probing = not self.is_measured or self._probes.is_due
        return self.current._replace(depth=int(is_probing))

    def probe_soon(self) -> None:
        """What was learned from other requests may not hold for these."""
        self._probes.restart()

    def observe(self, verdict: Verdict) -> None:
        self._only_copied = verdict.copied.drafted == len(verdict.counts) and self.current.width > 1
        self.observe_acceptance(verdict)
        self.plain_steps.observe(verdict)
        self.observe_cost(verdict)
        if verdict.exposed:
            known = self._exposed.setdefault(size := bucket(len(verdict.counts)), verdict.exposed)
            # Noise only adds time, so it falls at once and rises slowly.
            self._exposed[size] = min(verdict.exposed, known * (1 + tuning.COST_GAIN))

    def observe_acceptance(self, verdict: Verdict) -> None:
        copied = verdict.copied
        drafted, first = verdict.drafted - copied.drafted, verdict.first_passed - copied.first_passed
        later, rejected = verdict.accepted - copied.accepted - first, verdict.rejected - copied.rejected
        self.acceptance.observe(first, drafted)
        self.acceptance.observe(later, later + rejected - (drafted - first), is_later=True)

    def observe_cost(self, verdict: Verdict) -> None:
        self.verify.observe(len(verdict.counts), verdict.proposal.width, verdict.seconds)

    def observe_guesses(self, right: bytes, wrong: bytes, width: int) -> None:
        """The stated chances of look-aheads' first tokens, after a verify of this width passed all drafts."""
        return None

    def observe_lookaheads(self, width: int, fanout: int, tried: int, survived: int, by_chain: int) -> None:
        if width == 1:
            self.acceptance.observe(by_chain, tried)
        self.acceptance.observe_survival(width, fanout, survived, tried)

    def latency(self, count: int, fanout: int, depth: int, first: int = 1, prefills: bool = True) -> float:
        """Seconds until the slowest drafter has answered for its share of `count` requests."""
        placed = sum(len(drafter.sequences) for drafter in self._drafters)
        slowest = 0.0
        for drafter in self._drafters:
            share = max(1, round(count * len(drafter.sequences) / max(placed, 1)))
            delay = drafter.speed.prefill_delay if prefills else 0.0
            slowest = max(slowest, delay + drafter.speed.latency(share * fanout, depth, share * first))
        return slowest

    @property
    def exposed(self) -> float:
        """Host seconds that a round pays once it has waited for the last one's tokens, even at width 1."""
        return self._exposed.get(bucket(self.batch), 0.0)

    @property
    def limit(self) -> str:
        """What keeps the gain from being higher."""
        if not self.is_measured:
            return causes.UNMEASURED
        if self.acceptance.first < tuning.POOR_ACCEPTANCE:
            return causes.LOW_ACCEPTANCE
        if self.gain_with_free_drafts >= tuning.WORTHWHILE_GAIN * max(self.gain, 1.0):
            return causes.TOO_SLOW
        if self.gain >= tuning.WORTHWHILE_GAIN or not self.verify.is_measured(self.batch, 1):
            return causes.UNMEASURED
        return causes.BATCH_TOO_LARGE if self.batch > 1 and self._pays_alone() else causes.VERIFY_TOO_COSTLY

    def _pays_alone(self) -> bool:
        """False if wider verifies were measured at batch 1, and do not pay there either."""
        verify, length = self.verify, self.acceptance.length
        rates = [length(w) / verify.seconds(1, w) for w in self.widths[1:] if verify.is_measured(1, w)]
        is_known = rates and verify.is_measured(1, 1)
        return not is_known or max(rates) * verify.seconds(1, 1) >= tuning.WORTHWHILE_GAIN

    def _take_view(self, view: View) -> None:
        if (widths := [width for width in self._all_widths if width <= view.widest]) != self.widths:
            self.widths, self._planned_for = widths, None
            if not self.least_width() <= self.current.width <= view.widest:
                self.current = Plan(widths[-1])
        self.rounds += 1
        is_plain, exposed = self.current.width == 1, self.exposed
        self._probes.pass_round(exposed / self.verify.seconds(self.batch) if is_plain and exposed else 0.0)
        bands = [drafter.speed.band for drafter in view.drafters]
        if bands != self._bands or not any(len(d.sequences) > len(d.prefilling) for d in view.drafters):
            self.probe_soon()
        # Copies alone show nothing of a drafter, and its record would fade to the hopeful prior.
        if not self._only_copied:
            least = tuning.PUT_OFF_EVIDENCE if self._probes.is_put_off else 0.0
            self.acceptance.age(is_plain, least)
            self.confidence.age(is_plain, least)
        self._drafters = [drafter for drafter in view.drafters if drafter.speed.steps and drafter.sequences]
        self.batch, self._bands = view.batch, bands
        self.is_shared = any(drafter.is_shared for drafter in self._drafters)
        self.is_measured = bool(self._drafters and self.verify and view.drafted)

    def _review_plan(self, drafted: int) -> None:
        batch, planned = self.batch, self.current.width
        width = planned if planned > 1 else self.widths[-1]
        depth = max(width - 1, 1)
        self.step = self.latency(drafted, 1, depth, prefills=False) / depth
        self.terms = self.acceptance.length(width), self.step, self.verify.seconds(batch, width), width
        delayed = any(drafter.speed.prefill_delay for drafter in self._drafters)
        shape = bucket(batch), bucket(drafted), self.is_shared, delayed, self._bands, self.verify
        learning = self.is_learning() or (planned == 1 and self._probes.has_ended)
        if shape != self._planned_for or learning or self.rounds % tuning.REPLAN_ROUNDS == 0:
            self._planned_for = shape
            self.replan(Planner(batch, drafted, self.acceptance, self.verify, self.latency))
