"""The target's side of a round: `propose`, the host's verify, then `advance` and `count`."""

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from spectre.policy import paper
from spectre.policy.auto import Auto
from spectre.policy.base import Policy
from spectre.policy.cost import Shape
from spectre.policy.values import NO_DRAFT, PLAIN, Draft, Guesses, Layout, Outcome, Plan, State
from spectre.settings import MAX_WIDTH, Settings
from spectre.target import causes
from spectre.target.fleet import Fleet
from spectre.target.requests import Request, Requests
from spectre.target.round import LOOKUP, BatchStats, Proposal, VerifyResult, result_of
from spectre.target.sources import Offers, Source
from spectre.target.sources.lookup import Lookup
from spectre.target.sources.remote import Remote
from spectre.target.stats import Recent, batch_stats, limit_of

POLICIES: dict[str, type[Policy]] = {**paper.MODES, "auto": Auto}


class Coordinator:
    def __init__(self, settings: Settings, layout: Layout, fleet: Fleet) -> None:
        self._most_placed = settings.max_batch_size
        self.requests, self.fleet, self.totals = Requests(), fleet, fleet.totals
        self.remote = Remote(fleet, settings.max_batch_size)
        self.rounds = dict.fromkeys(("plain", "serial", "ordinary", "parallel"), 0)
        self.is_on, self._widest, self._trees = True, MAX_WIDTH, tuple[int, ...]()
        self._launched = -math.inf  # when the last round was, if it was one of drafts
        self._expects_drafters = bool(settings.drafter_addresses)
        self.retune(settings, layout)

    @property
    def is_lookup_only(self) -> bool:
        """By the operator's choice, so no drafter is missing."""
        return self._has_lookup and not self._expects_drafters

    @property
    def outage(self) -> str | None:
        """Why the drafts that the operator expects cannot be had just now."""
        if not self.is_on:
            return causes.OFF
        return None if self.is_lookup_only else self.fleet.outage()

    def propose(
        self,
        requests: list[Request],
        catch_up: Callable[[int], None],
        widest: int,
        may_draft: bool = True,
        trees: tuple[int, ...] = (),
    ) -> Proposal:
        """A round, up to its verify. `catch_up(lag)` commits every earlier round but the latest `lag`.

        At this batch the host can verify chains up to `widest`, and trees at the widths in `trees`.
        """
        self.fleet.pass_round()
        batch, self._widest, self._trees = self._survey(requests), widest, trees
        plan = self.policy.plan(self._state(len(requests), batch))
        plan = plan if may_draft and self.is_on else PLAIN
        self.fleet.placements.show(self.policy.context.view)

        # Drafts follow the last token. A round that wants none leaves the one before it in flight.
        sources = [source for source in self.sources if source.is_wanted(plan)]
        is_drafting = plan.width > 1 and batch.eligible > 0 and bool(self.fleet.usable)
        is_synchronous = is_drafting or bool(sources)
        catch_up(0 if is_synchronous else 1)

        offers = self._local_drafts(requests, plan, sources)
        drafted, kind = 0, "plain"
        if is_drafting:
            offers, guesses, drafted, kind = self._add_remote_drafts(requests, plan, offers)
        else:
            guesses = self.remote.probe(requests, plan, is_eager=not self.policy.is_measured)

        drafts = self._allocate(requests, offers)
        width, is_tree, tokens = self._size_of(drafts) if offers else (1, False, len(requests))
        shape = Shape(tokens, len(requests), batch.kv_tokens, is_synchronous)
        if drafted and plan.looks_ahead:
            self.remote.look_ahead(requests, drafts, self.policy.lookahead(shape))
        self.rounds[kind] += 1
        waited, drafter_seconds = self.remote.end_round(is_drafting=drafted > 0)
        if plan.is_plain:
            # Under overlap it starts when the last verify ends, and a look-ahead may be over by then.
            queued = self._launched + self.policy.planned_seconds - self.fleet.clock()
            drafter_seconds = max(drafter_seconds - max(queued, 0.0), 0.0)
            self.policy.begin_plain_step(shape, drafter_seconds)
        self._launched = self.fleet.clock() if is_drafting else -math.inf
        return Proposal(
            requests, drafts, width, shape, plan, batch, guesses, waited, drafter_seconds, is_tree
        )

    def advance(
        self,
        proposal: Proposal,
        samples: list[list[int]],
        counts: list[int],
        seconds: float,
        exposed: float = 0.0,
    ) -> VerifyResult:
        """`exposed` is host time beyond `seconds`, which plain decoding would have hidden."""
        self.requests.commit(proposal.requests, samples, counts)
        result = result_of(proposal, counts, seconds, exposed)
        if proposal.is_tree:
            rows = zip(proposal.drafts, samples, counts, strict=True)
            result = replace(result, paths=[draft.path(own[: count - 1]) for draft, own, count in rows])
        self.remote.observe(result)
        return result

    def count(self, result: VerifyResult, delivered: list[int]) -> None:
        """Learns from a round. Under overlap the next verify is running by now, and hides that work.

        A reply gets fewer tokens than passed if it ends in the round, and none if it had ended before.
        """
        proposal = result.proposal
        drafts = proposal.drafts, result.counts, result.of(LOOKUP).accepted, proposal.guesses
        times = result.seconds + result.exposed, proposal.waited, proposal.drafter_seconds
        price = self.policy.observe(Outcome(proposal.plan, proposal.shape, *drafts, *times, result.paths))
        kept = result if delivered == result.counts else result_of(result.proposal, delivered, result.seconds)
        self.totals.observe(kept)
        self.recent.observe(result, kept, price, limit_of(self.policy, self.is_lookup_only))

    def count_prefill(self, seconds: float) -> None:
        """Every open request waits that long, with or without drafts."""
        self.recent.count_prefill(seconds * sum([r.is_traffic for r in self.requests.by_key.values()]))

    def introduce(self, requests: list[Request]) -> None:
        """Their prefill is about to start. Drafters get the prompts only if the batch will want drafts."""
        if not (requests and self.is_on):
            return
        self.fleet.poll()
        if self.fleet.usable:
            running = list(self.requests.by_key.values())
            self.policy.review(self._state(len(running), self._survey(running)))
            if self.policy.wants_prompts:
                self.remote.introduce(requests)
        if self.outage is None:
            # A short reply may end with its prefill, and be in no round.
            self.recent.count_skipped(r.skip_reason for r in requests if r.skip_reason and r.is_traffic)

    def close(self, *keys: Hashable) -> None:
        for request in self.requests.close(keys):
            self.fleet.placements.close(request)
            for source in self.sources:
                source.close(request)

    def switch(self, is_on: bool) -> None:
        """While it is off every round is plain, and drafters hold and hear nothing of any request."""
        if is_on == self.is_on:
            return
        self.is_on = is_on
        self.recent.clear()
        self._choose_sources()
        if not is_on:
            self.fleet.recall()

    def expect_drafters(self, expects: bool) -> None:
        """Whether the operator names any, even one that has no address yet."""
        if expects != self._expects_drafters:
            self._expects_drafters = expects
            self.recent.clear()

    def retune(self, settings: Settings, layout: Layout) -> None:
        """Forgets all that was learned."""
        self.mode = settings.mode
        self.policy = POLICIES[self.mode](layout, settings.context_keep)
        self.recent, self.rollback_ratio = Recent(self.fleet.clock), 0.0
        self._surveyed: tuple[object, ...] = ()
        self._has_lookup = settings.has_lookup
        self.fleet.forget_speeds()
        self.fleet.placements.show(self.policy.context.view)
        self._choose_sources()

    def _choose_sources(self) -> None:
        self._lookup = Lookup(MAX_WIDTH)
        self.sources: list[Source] = [self._lookup] if self._has_lookup and self.is_on else []

    def _survey(self, requests: list[Request]) -> BatchStats:
        """Most rounds have the batch of the last one, and then nobody is looked at."""
        placements, outage = self.fleet.placements, self.outage
        if (placements.epoch, outage, requests) != self._surveyed:
            self._surveyed = placements.epoch, outage, list(requests)
            self._batch = batch_stats(requests, placements, outage)
        return self._batch

    def _state(self, size: int, batch: BatchStats) -> State:
        drafters = [drafter.snapshot() for drafter in self.fleet.usable]
        eligible = min(batch.eligible, self._most_placed), batch.lengths
        return State(
            size, batch.kv_tokens, self._widest, *eligible, drafters, self._lookup.expected, self._trees
        )

    def _local_drafts(self, requests: list[Request], plan: Plan, wanted: list[Source]) -> Offers:
        offers: Offers = {}
        for source in self.sources:
            if source in wanted:
                offers = self._likeliest(offers, source.offer(requests, plan))
            else:
                source.follow(requests)
        return offers

    def _add_remote_drafts(
        self, requests: list[Request], plan: Plan, offers: Offers
    ) -> tuple[Offers, Guesses, int, str]:
        """Also returns the guesses, how many requests are on drafters, and the kind of round that it is."""
        remote, policy, is_on_time = self.remote, self.policy, True
        if (late := remote.late(offers)) and policy.waits_for_lookahead(late):
            is_on_time = remote.await_lookaheads(offers)
        drafts, guesses = remote.take_lookaheads(offers)
        if not (active := remote.place(requests)):
            return offers, guesses, 0, "plain"
        lacking = [p for p in active if p.request not in drafts and p.request not in offers]
        rolled_back, depth = len([placement for placement in lacking if placement.ready]), 0
        if ready := len(active) - len(lacking) + rolled_back:
            self.rollback_ratio, depth = rolled_back / ready, policy.repair_depth(rolled_back, ready)
        waits = is_on_time and depth > 0 and rolled_back > 0
        # Without a look-ahead, this ask is also the only way that unready requests reach the drafter.
        if waits or (lacking and not plan.looks_ahead):
            drafts |= remote.repair(lacking, policy.repair(depth or plan.width - 1), waits)
        kind = "serial" if not plan.looks_ahead else "ordinary" if depth else "parallel"
        return self._likeliest(offers, drafts), guesses, len(active), kind

    def _likeliest(self, ours: Offers, theirs: Offers) -> Offers:
        if not ours:
            return theirs
        better = self.policy.acceptance.better
        return ours | theirs | {r: better(draft, theirs[r]) for r, draft in ours.items() if r in theirs}

    def _allocate(self, requests: list[Request], offers: Offers) -> list[Draft]:
        """What the verify tests of each request's draft."""
        if not offers:
            return [NO_DRAFT] * len(requests)
        drafts, most = [offers.get(request, NO_DRAFT) for request in requests], self.policy.widths[-1] - 1
        # Under overlap, a request that has all its tokens can be in one more batch.
        if min(rooms := [r.max_length - len(r.tokens) - 1 for r in requests]) < MAX_WIDTH:
            for index, (draft, room) in enumerate(zip(drafts, rooms, strict=True)):
                if room < min(len(draft.tokens), MAX_WIDTH):
                    drafts[index] = draft.first(max(min(draft.trunk, room), 0))
        lengths = [draft.trunk if draft.parents else len(draft.tokens) for draft in drafts]
        if (longest := max(lengths)) > most:
            lengths = [min(length, most) for length in lengths]
        return self.policy.allocate(drafts, lengths) if longest and most else [NO_DRAFT] * len(requests)

    def _size_of(self, drafts: list[Draft]) -> tuple[int, bool, int]:
        """The width of their verify, whether it is one of trees, and the tokens that it computes."""
        lengths, layout, widths = [len(d.tokens) for d in drafts], self.policy.layout, self.policy.widths
        if is_tree := bool(self._trees) and (max(lengths) >= widths[-1] or any([d.parents for d in drafts])):
            widths = (layout := layout.for_trees(self._trees)).widths
        width = widths[bisect_right(widths, max(lengths))]
        return width, is_tree, layout.tokens(len(drafts), width, sum(lengths))
