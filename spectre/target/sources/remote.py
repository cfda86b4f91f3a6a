"""Drafts from the fleet: look-aheads that are made during a verify, repairs of failed ones, and probes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import repeat

from spectre.link.protocol import MAX_ROWS, MAX_TREES, Ask
from spectre.policy.values import NO_DRAFT, PLACE, Draft, Growth, Guesses, Late, Plan
from spectre.target import tuning
from spectre.target.drafter import Drafter, Pending, Placement
from spectre.target.fleet import Fleet
from spectre.target.placements import Work, choose_probed, split_by_lag
from spectre.target.requests import Request
from spectre.target.round import REMOTE, VerifyResult
from spectre.target.sources import Offers
from spectre.target.sources.replies import Outcomes, checked, drafts_in

Asked = dict[Drafter, Pending]
_NO_DRAFTS = Growth(depth=0)


class Remote:
    """No round waits for a request that is `spared`, since another source has drafted for it."""

    def __init__(self, fleet: Fleet, most_placed: int) -> None:
        self._fleet, self._placements, self._most_placed = fleet, fleet.placements, most_placed
        self._clock, self._totals = fleet.clock, fleet.totals
        self.waited = 0.0  # in this round
        self._lookaheads: Asked = {}
        self._indexed: dict[Drafter, Outcomes] = {}  # those of their replies that were read early
        self._fanout = 1  # that they were asked for
        self._copied = 0  # tokens, among the drafts that they look past
        self._last: VerifyResult | None = None  # of the verify that they look past
        self._untold = 0  # rounds in a row that told the drafters of only some requests, or of none
        self._probes: Asked = {}
        # By request and position, a probe's token and its stated probability.
        self._guesses: dict[tuple[Request, int], tuple[int, int]] = {}

    def introduce(self, requests: list[Request]) -> None:
        """Sends prompts ahead, so that the drafter prefills while the target does."""
        self._ask(zip(self._place(requests), repeat(NO_DRAFT)), _NO_DRAFTS)

    def observe(self, result: VerifyResult) -> None:
        self._last = result

    def read_early(self, is_verified: Callable[[], bool]) -> None:
        """Takes in the look-aheads that come while the device verifies, when the host's time is free."""
        while True:
            for drafter, pending in self._lookaheads.items():
                if pending.reply and drafter not in self._indexed:
                    self._indexed[drafter] = Outcomes(pending.reply, pending.growth)
            if is_verified() or not any(
                [d.awaited is p and not p.missed for d, p in self._lookaheads.items()]
            ):
                return
            self._fleet.poll(tuning.POLL_SECONDS)

    def late(self, spared: Offers) -> Late | None:
        ready = self._ready(spared)
        if not (late := self._late_lookaheads(ready)) or self._last is None:
            return None
        count, shape = (
            sum(drafter.count_ready() - ready[drafter] for drafter in late),
            self._last.proposal.shape,
        )
        seconds = max(max(pending.expected for pending in late.values()) - self._clock(), 0.0)
        passed = 1 - self._last.total.rejected / shape.requests
        return Late(count, seconds, self._fanout, 1 + self._last.total.proposed / shape.requests, passed)

    def await_lookaheads(self, spared: Offers) -> bool:
        """Returns false if that timed out."""
        return self._await(self._late_lookaheads(self._ready(spared)))

    def take_lookaheads(self, spared: Offers) -> tuple[Offers, Guesses]:
        """What is left of those that guessed the last committed token."""
        survivors: Offers = {}
        chains: dict[Request, bool] = {}  # whether each survived without its branches
        fanout, right, wrong = 1, bytearray(), bytearray()
        last = self._last
        exits = (
            {r: path[-1] for r, path in zip(last.proposal.requests, last.paths, strict=False)} if last else {}
        )
        for drafter, pending in self._lookaheads.items():
            if (reply := pending.reply) is None:
                self._totals.late_lookaheads += max(drafter.count_ready() - self._ready(spared)[drafter], 0)
                continue
            fanout, outcomes = reply.fanout, self._indexed.get(drafter) or Outcomes(reply, pending.growth)
            for placement in (answered := drafter.find(outcomes.trunks)):
                request, trunk = placement.request, outcomes.trunks[placement.number]
                position, token = len(request.tokens) - placement.skip - 1, request.tokens[-1]
                if draft := outcomes.after(placement.number, position, token, exits.get(request)):
                    survivors[request] = draft
                is_reached = trunk.position == position and trunk.column in (
                    None,
                    exits.get(request, trunk.column),
                )
                if is_reached:
                    (right if trunk.guess == token else wrong).append(trunk.stated)
                chains[request] = is_reached and trunk.guess == token and draft is not None
            self._placements.mark(answered, ready=True)
        self._lookaheads, self._indexed = {}, {}
        self._totals.lookaheads += len(chains)
        self._totals.rollbacks += len(chains) - len(survivors)
        if last is None:
            return survivors, Guesses()
        # A look-ahead past a copy fails with the copy, which is no measure of the drafter's branches.
        if last.by_source.keys() - {REMOTE}:
            copied = {
                r for r, d in zip(last.proposal.requests, last.proposal.drafts, strict=True) if d.expected
            }
            chains = {request: is_right for request, is_right in chains.items() if request not in copied}
        counts = len(chains), len(chains.keys() & survivors), sum(chains.values())
        return survivors, Guesses(bytes(right), bytes(wrong), last.proposal.width, fanout, *counts)

    def place(self, requests: list[Request]) -> list[Placement]:
        """Returns those that a usable drafter holds."""
        active, self._probes, self._guesses = self._place(requests), {}, {}
        if self._untold > 1:
            self._prefill(split_by_lag(active)[1])
        return active

    def repair(self, lacking: list[Placement], growth: Growth, waits: bool) -> Offers:
        """Asks for drafts, and returns those that are here once it has waited for any ready request."""
        holders = {placement.drafter for placement in lacking if placement.ready}
        asked = self._ask(zip(lacking, repeat(NO_DRAFT)), growth)
        if waits:
            self._await({drafter: pending for drafter, pending in asked.items() if drafter in holders})
        repaired = {}
        for drafter, pending in asked.items():
            if (reply := pending.reply) is None:
                continue
            for (number, position, tokens), stated, parents in drafts_in(reply):
                placement = drafter.sequences.get(number)
                if placement and position == len(placement.request.tokens) - placement.skip:
                    repaired[placement] = checked(tokens, stated, parents, growth.depth, growth.nodes)
        self._placements.mark(repaired, ready=True)
        return {placement.request: draft for placement, draft in repaired.items()}

    def look_ahead(self, requests: list[Request], drafts: list[Draft], growth: Growth) -> None:
        placements = list(map(self._placements.of.get, requests))
        trees = {p: draft for p, draft in zip(placements, drafts, strict=True) if draft.parents and p}
        trunks = [draft.first(draft.trunk) for draft in drafts] if trees else drafts
        self._copied = sum([len(draft.tokens) for draft in drafts if draft.expected])
        self._lookaheads = self._ask(zip(placements, trunks, strict=True), growth, ahead=True, trees=trees)
        self._fanout = growth.fanout

    def probe(self, requests: list[Request], plan: Plan, is_eager: bool) -> Guesses:
        """Asks a few short requests' drafters for a token, and returns how earlier such guesses have fared.

        They are compared with the text whenever that is known, so a probe costs no round its overlap.
        """
        self._lookaheads, self._indexed, guesses = {}, {}, self._score_probes()
        now = self._clock()
        # A new ask would supersede one that a slow drafter is still working on.
        if plan.probes and not any(
            now < min(2 * p.expected - p.sent, p.deadline) for p in self._probes.values()
        ):
            held = [p.request for drafter in self._fleet.usable for p in drafter.sequences.values()]
            if is_eager:
                held = requests
            elif plan.probes == PLACE and len(held) < tuning.PROBED_REQUESTS * len(self._fleet.usable):
                others = [r for r in requests if r.max_length - len(r.tokens) > 2 and r not in held]
                held += sorted(others, key=lambda request: len(request.tokens))[:1]
            near, far = split_by_lag(choose_probed(self._place(held)))
            # The others of `far` get their turn in the next rounds.
            self._prefill([placement for placement in far if placement.missed > tuning.CATCH_UP_ROWS])
            self._probes = self._ask(zip(near, repeat(NO_DRAFT)), Growth(depth=1), is_probe=True)
        return guesses

    def end_round(self, is_drafting: bool) -> tuple[float, float]:
        """Returns the seconds that it waited, and those for which some drafter should work from now on."""
        waited, self.waited, self._untold = self.waited, 0.0, 0 if is_drafting else self._untold + 1
        now, working = self._clock(), [0.0]
        for drafter in self._fleet.usable:
            if drafter.prefilling:
                return waited, math.inf
            if (pending := drafter.awaited) is not None:
                working.append(min(pending.sent + pending.work, pending.due) - now)
        return waited, max(working)

    def _score_probes(self) -> Guesses:
        for drafter, pending in list(self._probes.items()):
            if (reply := pending.reply) is not None:
                del self._probes[drafter]
                for (number, position, tokens), stated, _ in drafts_in(reply):
                    if tokens and (placement := drafter.sequences.get(number)) and position == placement.sent:
                        self._placements.mark([placement], ready=True)
                        self._guesses[placement.request, position + placement.skip] = (
                            tokens[0],
                            (stated or b"\0")[0],
                        )
        right, wrong = bytearray(), bytearray()
        for request, position in list(self._guesses):
            if position < len(request.tokens):
                token, chance = self._guesses.pop((request, position))
                (right if request.tokens[position] == token else wrong).append(chance)
            elif not request.max_length:
                del self._guesses[request, position]
        self._totals.lookaheads += len(right) + len(wrong)
        self._totals.rollbacks += len(wrong)
        return Guesses(bytes(right), bytes(wrong))

    def _place(self, requests: list[Request]) -> list[Placement]:
        return self._placements.place(requests, self._fleet.usable, self._most_placed - self._fleet.placed)

    def _prefill(self, placements: list[Placement]) -> None:
        """A drafter takes what comes without a depth in chunks, between its draft steps."""
        self._placements.mark(placements, ready=False)
        self._ask(zip(placements, repeat(NO_DRAFT)), _NO_DRAFTS)

    def _ready(self, requests: Iterable[Request]) -> Counter[Drafter | None]:
        return Counter([p.drafter for p in map(self._placements.of.get, requests) if p and p.ready])

    def _late_lookaheads(self, spared: Counter[Drafter | None]) -> Asked:
        asked = self._lookaheads.items()
        return {d: p for d, p in asked if d.awaited is p and not p.missed and d.count_ready() > spared[d]}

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

    def _ask(
        self,
        work: Work,
        growth: Growth,
        ahead: bool = False,
        is_probe: bool = False,
        trees: dict[Placement, Draft] | None = None,
    ) -> Asked:
        asked: Asked = {}
        for drafter, entries in self._placements.entries(work).items() if self._fleet.usable else ():
            branches = [
                (placement.number, tree.tokens[tree.trunk :], tree.parents[tree.trunk :])
                for placement, tree in (trees or {}).items()
                if placement.drafter is drafter
            ]
            rows = min(len(entries) * growth.fanout, MAX_ROWS)
            ask = Ask(
                0,
                entries,
                growth.depth,
                rows,
                ahead=ahead,
                branches=branches[:MAX_TREES],
                least=growth.least,
                seconds=growth.seconds,
                nodes=growth.nodes,
                floor=growth.floor,
            )
            number = self._fleet.ask(drafter, ask)
            if growth.depth:
                # A drafter has KV for its own drafts. It runs a copy, and what it has missed, a row a token.
                feeds = len(entries) + (self._copied if ahead else 0)
                if self._untold:
                    feeds += min(sum([max(len(entry[2]) - 1, 0) for entry in entries]), tuning.CATCH_UP_ROWS)
                rows = max(rows, len(entries))
                asked[drafter] = drafter.record_ask(
                    number, self._clock(), growth, (max(feeds, rows), rows), is_probe
                )
        return asked
