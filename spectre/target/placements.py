"""Which drafter holds each request, and what it has been sent. Only this file writes a `Placement`."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable

from spectre.link.protocol import DRAFT_HEADROOM, MAX_FEED_TOKENS, Entry, Notice
from spectre.policy.context import NO_BUDGET, View, cut_of
from spectre.policy.values import Draft
from spectre.target import causes, tuning
from spectre.target.affinity import STRIDE_TOKENS, marks_of
from spectre.target.drafter import Drafter, Placement
from spectre.target.requests import Request

SHORTEST_CONTEXT = DRAFT_HEADROOM + 16
_SHORT_DELTA = 20  # A frame has room for this much of every request, beside MAX_FEED_TOKENS.
LOAD_WEIGHT = 2  # A drafter's other work delays our steps, and its queue delays them again.
RETRY_ROUNDS = 32  # Between asking a full drafter for room, which costs it its branches.
SURVEY_ROUNDS = 16  # Contexts grow even while no request comes or goes.
MOVING_SHARE = 0.25  # Of the requests, that may lack drafts at once because they were cut again.

Work = Iterable[tuple[Placement | None, Draft]]  # each with its drafts under test


class Placements:
    def __init__(self) -> None:
        self.of: dict[Request, Placement] = {}
        self._rounds = self._changes = self._last_number = 0
        self._view, self._budget = View(), NO_BUDGET  # The latter is the one that every `due` was set by.
        self._moving: list[Placement] = []

    @property
    def epoch(self) -> tuple[int, int]:
        """It changes when a survey of the placements is due."""
        return self._changes, self._rounds // SURVEY_ROUNDS

    def pass_round(self) -> None:
        self._rounds += 1

    def show(self, view: View) -> None:
        """Drafters see what it says from now on. A new share applies at once, and a new budget by turns."""
        if view.keep != self._view.keep:
            for placement in self.of.values():
                self.withdraw(placement)
        self._view = view

    def place(self, requests: list[Request], usable: list[Drafter], room: int) -> list[Placement]:
        """Returns those that a usable drafter holds, after placing up to `room` more."""
        if self._budget != self._view.budget:
            self._budget = self._view.budget
            for placement in self.of.values():
                placement.due = 0
        active, self._moving = [], [p for p in self._moving if p.drafter and p.sent and not p.ready]
        for request in requests:
            if request.max_length - (length := len(request.tokens)) < 2:
                continue
            placement = self.of.get(request) or self.of.setdefault(request, Placement(request))
            if (drafter := placement.drafter) is None:
                if not usable or self._rounds < placement.retry_round:
                    continue
                if room <= 0:
                    placement.turned_away = causes.OVER_MAX_BATCH_SIZE
                    continue
                room -= 1
                self._assign(placement, _choose(usable, request, self._budget))
            elif length > placement.due:
                self._cut_again(placement, drafter)
            active.append(placement)
        return active if usable else []

    def _assign(self, placement: Placement, drafter: Drafter) -> None:
        self._open(placement, drafter)
        if placement.turned_away == causes.OVER_MAX_BATCH_SIZE:
            placement.turned_away = None
        placement.max_length = drafter.welcome.max_length
        cut(placement, self._view.keep, placement.max_length, self._budget)

    def _cut_again(self, placement: Placement, drafter: Drafter) -> None:
        """It lacks drafts until its new view is prefilled, so it waits its turn if the drafter has room."""
        may_wait = placement.ready and len(placement.request.tokens) <= placement.limit
        if may_wait and len(self._moving) >= MOVING_SHARE * len(self.of):
            return
        before = placement.skip and (placement.head, placement.skip)
        cut(placement, self._view.keep, placement.max_length, self._budget)
        if before != (placement.skip and (placement.head, placement.skip)):
            self._moving.append(placement)
            self.withdraw(placement)
            self._open(placement, drafter)

    def _open(self, placement: Placement, drafter: Drafter) -> None:
        self._changes += 1
        self._last_number += 1
        placement.drafter, placement.number, placement.sent = drafter, self._last_number, 0
        drafter.sequences[placement.number] = placement

    def withdraw(self, placement: Placement | None) -> None:
        if placement is not None and (drafter := placement.drafter) is not None:
            self._changes += 1
            drafter.release(placement)
            placement.drafter, placement.ready = None, False

    def close(self, request: Request) -> None:
        placement = self.of.pop(request, None)
        # A chat's next turn begins with this reply. A drafter that never had a rival needs no record.
        if placement and placement.drafter and placement.drafter.seen.is_kept:
            placement.drafter.seen.add(marks_of(request))
        self.withdraw(placement)

    def vacate(self, drafter: Drafter) -> None:
        for placement in list(drafter.sequences.values()):
            self.withdraw(placement)
        drafter.forget_asks()

    def mark(self, placements: Iterable[Placement], ready: bool) -> None:
        for placement in placements:
            placement.ready = ready

    def take_notice(self, drafter: Drafter, notice: Notice) -> int:
        """Returns how many requests it refused."""
        self._changes += 1
        drafter.start_prefills(notice.prefilling)
        drafter.end_prefills(notice.ready + [number for number, _ in notice.missing])
        for numbers, ready in ((notice.prefilling, False), (notice.ready, True)):
            for placement in drafter.find(numbers):
                placement.ready, placement.turned_away = ready, None
        for placement in drafter.find(notice.reserved):
            placement.needs_room, placement.turned_away = False, None
        for number, length in notice.missing:
            if short := drafter.sequences.get(number):
                short.ready, short.sent = False, min(short.sent, length)
                if not length:
                    # Under the old number, each ask that is still on its way would have it sent once more.
                    drafter.release(short)
                    self._open(short, drafter)
        for number, length in notice.overlong:
            if long := drafter.sequences.get(number):
                long.max_length = max(min(long.max_length, length), SHORTEST_CONTEXT)
                cut(long, self._view.keep, long.max_length, self._budget)
                self.withdraw(long)
                self._open(long, drafter)
        refused = drafter.find(dict.fromkeys(notice.refused))
        for placement in refused:
            placement.retry_round = self._rounds + RETRY_ROUNDS
            placement.needs_room, placement.turned_away = True, causes.DRAFTER_FULL
            if drafter.seen.is_kept:  # or it would be offered to the same full drafter for ever
                drafter.seen.remove(marks_of(placement.request))
            self.withdraw(placement)
        return len(refused)

    def entries(self, work: Work) -> dict[Drafter, list[Entry]]:
        """Groups what is new and the drafts under test by drafter, and marks the former as sent."""
        groups: dict[Drafter, list[Entry]] = defaultdict(list)
        budget = MAX_FEED_TOKENS
        for placement, tested in work:
            if placement is None or (drafter := placement.drafter) is None:
                continue
            sent, tokens = placement.sent, placement.request.tokens
            if sent > placement.head and len(tokens) - (start := sent + placement.skip) <= _SHORT_DELTA:
                delta = tokens[start:]
            elif placement.needs_room:
                delta = []
            elif budget:
                delta = placement.view(sent, budget)
                budget -= len(delta)
            else:
                continue
            placement.sent = sent + len(delta)
            groups[drafter].append((placement.number, sent, delta, tested.tokens))
        return groups

    def obstacle(self, request: Request, outage: str | None) -> str | None:
        """What keeps it from drafts. `outage` is why no drafter can be asked just now."""
        if request.skip_reason:
            return causes.UNDRAFTED + request.skip_reason
        if outage or (placement := self.of.get(request)) is None or placement.ready:
            return outage
        if placement.drafter is not None and placement.number in placement.drafter.prefilling:
            return causes.PREFILLING
        return placement.turned_away and causes.UNDRAFTED + placement.turned_away


def cut(placement: Placement, keep: float, drafter_length: int, budget: int = NO_BUDGET) -> None:
    """Chooses the drafter's view: the ends of the text, and never more than the drafter can hold."""
    request, room = placement.request, drafter_length - DRAFT_HEADROOM
    budget = min(budget, room)
    placement.head, placement.skip = cut_of(request.prompt_length, len(request.tokens), keep, budget)
    placement.limit, placement.due = room + placement.skip, budget + placement.skip


def _choose(usable: list[Drafter], request: Request, budget: int) -> Drafter:
    if len(usable) == 1:
        return usable[0]
    marks = marks_of(request)
    known = {drafter: drafter.seen.count(marks) for drafter in usable}
    most, longest = max(known.values()), budget // STRIDE_TOKENS  # No more would be prefilled again.
    chosen = _quickest({drafter: min(most - count, longest) for drafter, count in known.items()})
    chosen.seen.add(marks)
    return chosen


def _quickest(handicaps: dict[Drafter, int]) -> Drafter:
    """A handicap is the prefill that another drafter would be spared, counted in sequences."""
    # A drafter not yet measured borrows the best speed, so that it gets tried.
    best_step = min((_step_of(d) for d in handicaps if d.speed.is_measured), default=1.0)

    def delay(drafter: Drafter) -> float:
        step = _step_of(drafter) if drafter.speed.is_measured else best_step
        load = drafter.welcome.occupancy + drafter.welcome.native_load
        return step * (len(drafter.sequences) + 1 + handicaps[drafter]) * (1 + LOAD_WEIGHT * load)

    return min(handicaps, key=delay)


def _step_of(drafter: Drafter) -> float:
    return drafter.speed.delay + drafter.speed.step


def choose_probed(active: list[Placement]) -> list[Placement]:
    """Those that are least behind, so the same few serve until they finish."""
    held: dict[Drafter | None, list[Placement]] = defaultdict(list)
    for placement in active:
        held[placement.drafter].append(placement)
    return [p for group in held.values() for p in heapq.nsmallest(tuning.PROBED_REQUESTS, group, _distance)]


def _distance(placement: Placement) -> tuple[bool, bool, int]:
    return (missed := placement.missed) > tuning.CATCH_UP_ROWS, not placement.ready, missed


def split_by_lag(placements: list[Placement]) -> tuple[list[Placement], list[Placement]]:
    """Returns those that can catch up within one ask on the rounds that they missed, and the rest."""
    near, far, rows = [], [], Counter[Drafter | None]()
    for placement in placements:
        if (total := rows[placement.drafter] + placement.missed) <= tuning.CATCH_UP_ROWS:
            rows[placement.drafter] = total
            near.append(placement)
        else:
            far.append(placement)
    return near, far
