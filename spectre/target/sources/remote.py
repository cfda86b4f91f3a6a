"""Drafts from the fleet: look-aheads that are made during a verify, and repairs of those that failed."""

from collections import Counter
from collections.abc import Iterable
from itertools import repeat

from spectre.link.protocol import Reply
from spectre.target import causes
from spectre.target.drafter import Drafter, Pending, Placement
from spectre.target.fleet import Fleet
from spectre.target.ledger import Recent
from spectre.target.placements import Work, choose_probed, split_by_lag
from spectre.target.policy import tuning
from spectre.target.policy.base import Policy, View
from spectre.target.policy.compression import Compression
from spectre.target.policy.planner import Plan, first_feeds
from spectre.target.requests import Request
from spectre.target.round import NO_DRAFT, Census, Draft, Proposal, Verdict
from spectre.target.sources import Offers, Source

NAME = "remote"
Asked = dict[Drafter, Pending]


class Remote(Source):
    def __init__(self, fleet: Fleet, most_placed: int) -> None:
        self._fleet, self._placements, self._most_placed = fleet, fleet.placements, most_placed
        self._clock, self._totals = fleet.clock, fleet.totals
        self.rounds = dict.fromkeys(("plain", "serial", "ordinary", "parallel"), 0)
        # Of this round.
        self._plan, self._is_drafting, self._is_repairing, self.waited = Plan(1), False, False, 0.0
        self._active: list[Placement] = []
        self._probed: list[Placement] = []
        # Of the last one.
        self._previous, self.fanout = Proposal([], []), 1
        self._passed_share = 0.0  # of the requests that had no draft rejected
        self._are_behind = False  # It told the drafters of only some requests, or of none.

    def retune(self, policy: Policy, keep: float | None, recent: Recent) -> None:
        self._policy, self._recent, self.rollback_ratio = policy, recent, 0.0
        self.compression = Compression(keep, policy.chooses_context)
        self._lookaheads: Asked = {}
        self._surveyed: tuple[int, int] | None = None
        self._counted: tuple[object, ...] = ()
        self._census, self._has_takers = Census(), True
        self._fleet.forget_speeds()

    def introduce(self, requests: list[Request]) -> None:
        """Sends prompts ahead, so that the drafter prefills while the target does."""
        self._fleet.poll()
        if not self._fleet.usable:
            return
        if not self._fleet.placed:
            self._policy.probe_soon()
        self._ask(zip(self._place(requests), repeat(NO_DRAFT)), depth=0)
        # A short reply may end with its prefill, and be in no round.
        self._recent.count_excuses(r.excuse for r in requests if r.excuse and r.is_traffic)

    def view(self, batch: int, widest: int) -> View:
        self._fleet.pass_round()
        usable = self._fleet.usable
        if (epoch := self._placements.epoch) != self._surveyed:
            self._surveyed = epoch
            for drafter in usable:
                drafter.review_contexts()
        return View(batch, widest, min(batch, sum(len(drafter.sequences) for drafter in usable)), usable)

    def begin(self, plan: Plan) -> bool:
        self._plan, self._active, self.waited = plan, [], 0.0
        if plan.is_plain:
            self._lookaheads = {}  # Nobody needs them, so they are neither late nor wrong.
        has_work = any(self._has_takers or drafter.sequences for drafter in self._fleet.usable)
        self._is_drafting = has_work and (plan.width > 1 or plan.depth > 0)
        return self._is_drafting or bool(self._lookaheads)

    def offer(self, requests: list[Request], rivals: Offers) -> Offers:
        """No round waits for a request that has a rival's draft."""
        spared = self._count_ready(rivals)
        on_time = self._await_lookaheads(spared)
        drafts = self._take_lookaheads(spared)
        active = self._active = self._place(requests) if self._is_drafting else []
        if not active:
            return {}
        if self._are_behind and self._plan.width > 1:
            self._prefill(split_by_lag(active)[1])
        lacking = [p for p in active if p not in drafts and p.request not in rivals]
        drafts |= self._repair(lacking, may_wait=on_time)
        if self._plan.width == 1:
            self._probed, far = split_by_lag(choose_probed(active))
            # The others of `far` get their turn in the next rounds.
            self._prefill([placement for placement in far if placement.missed > tuning.CATCH_UP_ROWS])
        return {placement.request: drafts.get(placement, NO_DRAFT) for placement in active}

    def census(self, requests: list[Request], is_on: bool = True) -> Census:
        outage = self._fleet.outage() if is_on else causes.OFF
        # Most rounds have the batch of the last one, and then nobody is looked at.
        if (self._placements.epoch, outage, requests) != self._counted:
            self._counted = self._placements.epoch, outage, list(requests)
            traffic = {i: r for i, r in enumerate(requests) if r.is_traffic and (r.max_length or r.excuse)}
            bystanders = tuple(index for index in range(len(requests)) if index not in traffic)
            held_back = Counter(c for r in traffic.values() if (c := self._placements.obstacle(r, outage)))
            is_outage = outage not in (None, causes.OFF, *causes.WHILE_RESTING)
            self._census = Census(len(traffic) - held_back.total(), held_back, bystanders, is_outage)
            self._has_takers = any(request.max_length for request in requests)
        return self._census

    def anticipate(self, proposal: Proposal) -> None:
        plan, kind = self._plan, "plain"
        self.fanout = self._policy.choose_fanout(proposal, len(self._active)) if self._active else 1
        if self._active and plan.width == 1:
            self._lookaheads = self._ask(zip(self._probed, repeat(NO_DRAFT)), depth=1)
        elif self._active and plan.depth:
            work = zip(map(self._placements.of.get, proposal.requests), proposal.drafts, strict=True)
            # A drafter has KV for its own drafts under test, but must be fed any others.
            tested = round(proposal.mean_width)
            first = tested if proposal.copies else first_feeds(tested, self.fanout)
            self._lookaheads = self._ask(work, plan.depth, self.fanout, first)
            kind = "ordinary" if self._is_repairing else "parallel"
        elif self._active:
            kind = "serial"
        self.rounds[kind] += 1
        self._previous, self._are_behind = proposal, kind == "plain"

    def observe(self, verdict: Verdict) -> None:
        self._passed_share = 1 - verdict.rejected / len(verdict.counts)
        if self._fleet.usable and self.compression.automatic:
            for request in self.compression.review(verdict, self._policy):
                self._placements.withdraw(self._placements.of.get(request))

    def close(self, request: Request) -> None:
        self._placements.close(request)

    def _place(self, requests: list[Request]) -> list[Placement]:
        room = self._most_placed - self._fleet.placed
        return self._placements.place(requests, self._fleet.usable, room, self.compression.keep_for)

    def _prefill(self, placements: list[Placement]) -> None:
        """A drafter takes what comes without a depth in chunks, between its draft steps."""
        self._placements.mark(placements, ready=False)
        self._ask(zip(placements, repeat(NO_DRAFT)), depth=0)

    def _count_ready(self, requests: Iterable[Request]) -> Counter[Drafter | None]:
        return Counter([p.drafter for p in map(self._placements.of.get, requests) if p and p.ready])

    def _await_lookaheads(self, spared: Counter[Drafter | None]) -> bool:
        """Waits for the late ones, if the policy wants to. Returns false if that timed out."""
        late = {d: p for d, p in self._lookaheads.items() if d.awaited is p and not p.missed}
        late = {d: p for d, p in late.items() if not spared[d] or d.count_ready() > spared[d]}
        if not (count := sum(drafter.count_ready() - spared[drafter] for drafter in late)):
            return True
        acceptance = self._policy.acceptance
        chance = self._passed_share * acceptance.later
        if self.fanout > 1:
            chance = acceptance.survival(round(self._previous.mean_width), self.fanout)
        remaining = max(max(pending.expected for pending in late.values()) - self._clock(), 0.0)
        return not self._policy.waits_for_lookahead(count, count * chance, remaining) or self._await(late)

    def _take_lookaheads(self, spared: Counter[Drafter | None]) -> dict[Placement, Draft]:
        """What is left of those that guessed the last committed token."""
        survivors: dict[Placement, Draft] = {}
        for drafter, pending in self._lookaheads.items():
            if pending.reply is None:
                self._totals.late_lookaheads += max(drafter.count_ready() - spared[drafter], 0)
            else:
                survivors |= self._take_reply(drafter, pending.reply, pending.depth)
        self._lookaheads = {}
        return survivors

    def _take_reply(self, drafter: Drafter, reply: Reply, depth: int) -> dict[Placement, Draft]:
        survivors, held, odds = {}, drafter.sequences, self._policy.confidence.table()
        answered, survived, by_chain = set[Placement](), set(), set()
        chances, right, wrong = _chances_of(reply, depth), bytearray(), bytearray()
        # A probe guesses a round's first token, however many more a copy brought.
        reach = self._previous.width if depth == 1 else 1
        for at, (number, position, tokens) in zip(range(0, len(chances), depth), reply.drafts, strict=True):
            if not tokens or (placement := held.get(number)) is None:
                continue
            history = placement.request.tokens
            since = len(history) - placement.skip - position
            is_right = 0 < since <= reach and tokens[0] == history[-since]
            if placement not in answered:  # A chain comes before its branches.
                answered.add(placement)
                if is_right:
                    by_chain.add(placement)
                    right.append(chances[at])
                elif 0 < since <= reach:
                    wrong.append(chances[at])
            if is_right:
                survived.add(placement)
                if since == 1 and (rest := tokens[1:depth]):
                    own = chances[at + 1 : at + 1 + len(rest)]
                    survivors[placement] = Draft(rest, odds[own[0]], NAME, (), own)
        self._placements.mark(answered, ready=True)
        self._totals.lookaheads += len(answered)
        self._totals.rollbacks += len(answered) - len(survived)
        self._policy.observe_guesses(bytes(right), bytes(wrong), min(self._previous.width, depth))
        self._learn(depth, reply.fanout, answered, survived, by_chain)
        return survivors

    def _learn(self, depth: int, fanout: int, *outcomes: set[Placement]) -> None:
        """A look-ahead past a copy fails with the copy, which is no measure of the drafter."""
        previous = self._previous
        copying = [self._placements.of.get(previous.requests[i]) for i in previous.copies if depth > 1]
        tried, survived, by_chain = (len(placements.difference(copying)) for placements in outcomes)
        width = min(previous.width, depth)
        self._policy.observe_lookaheads(width, fanout, tried, survived, by_chain)
        if width == 1 and previous.census.served:
            self._recent.count_guesses(tried, by_chain)

    def _repair(self, lacking: list[Placement], may_wait: bool) -> dict[Placement, Draft]:
        """Fetches drafts for the requests that have none, if the policy wants to wait for them."""
        rolled_back = [placement for placement in lacking if placement.ready]
        if drafted := len(self._active) - len(lacking) + len(rolled_back):
            self.rollback_ratio = len(rolled_back) / drafted
        depth = self._policy.choose_repair(len(rolled_back), drafted) if drafted else 0
        self._is_repairing = depth > 0
        waiting = self._is_repairing and may_wait and bool(rolled_back)
        # Without a look-ahead, this ask is also the only way that unready requests reach the drafter.
        if self._plan.width == 1 or not (waiting or (lacking and not self._plan.depth)):
            return {}
        asked = self._ask(zip(lacking, repeat(NO_DRAFT)), depth or self._plan.width - 1)
        if waiting:
            holders = {placement.drafter for placement in rolled_back}
            self._await({drafter: pending for drafter, pending in asked.items() if drafter in holders})
        repaired: dict[Placement, Draft] = {}
        for drafter, pending in asked.items():
            if pending.reply is not None:
                repaired |= self._take_repairs(drafter, pending.reply, pending.depth)
        self._placements.mark(repaired, ready=True)
        return repaired

    def _take_repairs(self, drafter: Drafter, reply: Reply, depth: int) -> dict[Placement, Draft]:
        repaired, chances, odds = {}, _chances_of(reply, depth), self._policy.confidence.table()
        for at, (number, position, tokens) in zip(range(0, len(chances), depth), reply.drafts, strict=True):
            placement = drafter.sequences.get(number)
            if placement and position == len(placement.request.tokens) - placement.skip:
                tokens = tokens[:depth]
                repaired[placement] = Draft(
                    tokens, odds[chances[at]], NAME, (), chances[at : at + len(tokens)]
                )
        return repaired

    def _await(self, asked: Asked) -> bool:
        """Returns whether every reply came. A round's waits together never outlast one deadline."""
        started = now = self._clock()
        while waiting := [p for d, p in asked.items() if d.awaited is p]:
            deadline = max(pending.deadline for pending in waiting) - self.waited
            if now >= deadline:
                break
            self._fleet.poll(deadline - now)
            now = self._clock()
        self.waited += now - started
        self._totals.draft_wait_seconds += now - started
        self._totals.longest_wait_seconds = max(self._totals.longest_wait_seconds, self.waited)
        return not waiting

    def _ask(self, work: Work, depth: int, fanout: int = 1, first: int = 1) -> Asked:
        asked: Asked = {}
        for drafter, entries in self._placements.entries(work).items() if self._fleet.usable else ():
            number = self._fleet.ask(drafter, entries, depth, fanout)
            if depth:
                first_rows = len(entries) * first
                if self._are_behind:
                    first_rows += min(sum(len(entry[2]) - 1 for entry in entries), tuning.CATCH_UP_ROWS)
                shape = len(entries) * fanout, depth, first_rows
                asked[drafter] = drafter.record_ask(number, self._clock(), shape, self._plan.width == 1)
        return asked


def _chances_of(reply: Reply, depth: int) -> bytes:
    """`depth` bytes for each draft. Any other number of them says nothing."""
    size = depth * len(reply.drafts)
    return reply.chances if len(reply.chances) == size else bytes(size)
