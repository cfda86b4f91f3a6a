"""Drafts from the fleet: look-aheads that are made during a verify, repairs of failed ones, and probes."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import chain, repeat

from spectre.link.protocol import MAX_ROWS, MAX_TREES, Ask, Reply
from spectre.policy.values import NO_DRAFT, PLACE, Draft, Growth, Guesses, Late, Plan
from spectre.settings import MAX_WIDTH
from spectre.target import tuning
from spectre.target.drafter import Drafter, Pending, Placement
from spectre.target.fleet import Fleet
from spectre.target.placements import Work, choose_probed, split_by_lag
from spectre.target.requests import Request
from spectre.target.round import REMOTE, VerifyResult
from spectre.target.sources import Offers

Asked = dict[Drafter, Pending]
_NO_DRAFTS = Growth(depth=0)


class Remote:
    """No round waits for a request that is `spared`, since another source has drafted for it."""

    def __init__(self, fleet: Fleet, most_placed: int) -> None:
        self._fleet, self._placements, self._most_placed = fleet, fleet.placements, most_placed
        self._clock, self._totals = fleet.clock, fleet.totals
        self.waited = 0.0  # in this round
        self._lookaheads: Asked = {}
        self._fanout = 1  # that they were asked for
        self._has_copies = False  # among the drafts that they look past
        self._last: VerifyResult | None = None  # of the verify that they look past
        self._exits: dict[Request, int] = {}  # if that was of trees, the column that each text left from
        self._untold = 0  # rounds in a row that told the drafters of only some requests, or of none
        self._probes: Asked = {}
        # By request and position, a probe's token and its stated probability.
        self._guesses: dict[tuple[Request, int], tuple[int, int]] = {}

    def introduce(self, requests: list[Request]) -> None:
        """Sends prompts ahead, so that the drafter prefills while the target does."""
        self._ask(zip(self._place(requests), repeat(NO_DRAFT)), _NO_DRAFTS)

    def observe(self, result: VerifyResult, paths: list[list[int]]) -> None:
        self._last = result
        self._exits = {
            request: path[-1] for request, path in zip(result.proposal.requests, paths, strict=False)
        }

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
        for drafter, pending in self._lookaheads.items():
            if (reply := pending.reply) is None:
                self._totals.late_lookaheads += max(drafter.count_ready() - self._ready(spared)[drafter], 0)
                continue
            fanout, held, answered = reply.fanout, drafter.sequences, []
            for (number, position, tokens), stated, parents in _drafts_in(reply):
                if not tokens or (placement := held.get(number)) is None:
                    continue
                request = placement.request
                is_reached = len(request.tokens) - placement.skip == position + 1
                if is_reached and parents:
                    is_reached = self._exits.get(request, parents[0]) == parents[0]
                if is_right := is_reached and tokens[0] == request.tokens[-1]:
                    draft = _checked(
                        tokens[1:], stated[1:], parents[1:], pending.growth.depth - 1, pending.growth.nodes
                    )
                    if draft.tokens:
                        survivors[request] = draft
                if request not in chains:  # A trunk comes before its branches.
                    chains[request] = request in survivors
                    answered.append(placement)
                    if is_reached:
                        (right if is_right else wrong).append(stated[0] if stated else 0)
            self._placements.mark(answered, ready=True)
        self._lookaheads = {}
        self._totals.lookaheads += len(chains)
        self._totals.rollbacks += len(chains) - len(survivors)
        if (last := self._last) is None:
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
            for (number, position, tokens), stated, parents in _drafts_in(reply):
                placement = drafter.sequences.get(number)
                if placement and position == len(placement.request.tokens) - placement.skip:
                    repaired[placement] = _checked(tokens, stated, parents, growth.depth, growth.nodes)
        self._placements.mark(repaired, ready=True)
        return {placement.request: draft for placement, draft in repaired.items()}

    def look_ahead(self, requests: list[Request], drafts: list[Draft], growth: Growth) -> None:
        placements = list(map(self._placements.of.get, requests))
        trees = {p: draft for p, draft in zip(placements, drafts, strict=True) if draft.parents and p}
        trunks = [draft.first(draft.trunk) for draft in drafts] if trees else drafts
        self._has_copies = any([draft.expected for draft in drafts])
        self._lookaheads = self._ask(zip(placements, trunks, strict=True), growth, ahead=True, trees=trees)
        self._fanout = growth.fanout

    def probe(self, requests: list[Request], plan: Plan, is_eager: bool) -> Guesses:
        """Asks a few short requests' drafters for a token, and returns how earlier such guesses have fared.

        They are compared with the text whenever that is known, so a probe costs no round its overlap.
        """
        self._lookaheads, guesses = {}, self._score_probes()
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
                for (number, position, tokens), stated, _ in _drafts_in(reply):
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
                feeds = len(entries)
                if self._untold or (ahead and self._has_copies):
                    feeds += min(
                        sum([len(entry[2]) + len(entry[3]) for entry in entries]), tuning.CATCH_UP_ROWS
                    )
                rows = max(rows, len(entries))
                asked[drafter] = drafter.record_ask(
                    number, self._clock(), growth, (max(feeds, rows), rows), is_probe
                )
        return asked


def _drafts_in(reply: Reply) -> Iterable[tuple[tuple[int, int, list[int]], bytes, bytes]]:
    """Each with its chances and parents, where the drafter gave any."""
    return zip(
        reply.drafts, chain(reply.chances, repeat(b"")), chain(reply.parents, repeat(b"")), strict=False
    )


def _checked(tokens: list[int], stated: bytes, parents: bytes, depth: int, nodes: int) -> Draft:
    """No verify gets more than was asked for, or a tree that is not one. Its trunk is always a draft."""
    if not parents and len(stated) == len(tokens) <= depth:
        return Draft(tokens, REMOTE, stated)
    count = len(tokens)
    draft = Draft(tokens, REMOTE, stated[:count].ljust(count, b"\0"), (), parents[:count])
    if draft.trunk < count == len(draft.parents) == len(set(zip(parents, tokens, strict=False))) <= nodes:
        depths = [0]
        for parent in draft.parents:
            depths.append(depths[parent] + 1 if parent < len(depths) else MAX_WIDTH)
        if max(depths) <= depth:
            return draft
    count = min(draft.trunk, depth)
    return Draft(tokens[:count], REMOTE, draft.stated[:count])
