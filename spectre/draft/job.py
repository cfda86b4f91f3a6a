"""One ask being worked off, a column of tokens at a time."""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np

from spectre.draft import tuning
from spectre.draft.cache import DraftCache, Holding, Sequence
from spectre.draft.engine import Feeds, Step
from spectre.draft.outcomes import first_ranked, likeliest, other_outcomes
from spectre.link.protocol import MAX_BRANCHES, Ask, Reply
from spectre.settings import MAX_WIDTH


class _Plan:
    """The columns of a job's sequences as they stood at one time. `cursor` of the `feeds` are done."""

    def __init__(self, starts: dict[Sequence, int], depth: int, ranked_from: list[int] | None) -> None:
        self.sequences: list[Sequence] = []  # that need more drafts than they have
        self.last_feeds: list[int] = []  # of each in the first column
        self.feeds = self.first_feeds = Feeds([], [], [])
        self.cursor = 0
        self.columns: list[list[int]] = []
        self._chances: list[list[float]] = []  # of the columns
        self._taken: tuple[list[int], list[float]] = [], []  # of the present column
        self.columns_left = 0
        self.is_fresh = True  # No sequence had drafts past its start, so the columns are the whole reply.
        rows, positions, tokens = self.feeds
        for lane, (sequence, start) in enumerate(starts.items()):
            known, computed = sequence.tokens, sequence.computed
            # Running the drafts under test again yields the distribution at each, in the same step.
            length = start if ranked_from else len(known)
            if length != start:
                self.is_fresh = False
                if length >= start + depth:
                    continue
            latest = (ranked_from[lane] if ranked_from else length) - 1
            if (first := computed if computed < latest else latest) == length - 1:
                rows.append(sequence.row)
                positions.append(first)
                tokens.append(known[first])
            else:
                rows += [sequence.row] * (length - first)
                positions += range(first, length)
                tokens += known[first:length]
            self.sequences.append(sequence)
            self.last_feeds.append(len(rows) - 1)
        if self.sequences:
            ahead = 0 if self.is_fresh else min([len(s.tokens) - starts[s] for s in self.sequences])
            self.columns_left = depth - ahead

    def take(self, best: list[int], chances: list[float]) -> None:
        column, probs = self._taken
        column += best
        probs += chances
        self.cursor += len(best)
        rows, positions, _ = self.feeds
        if self.cursor < len(rows):
            return
        self._taken, self.cursor = ([], []), 0
        if not self.columns and len(rows) > len(self.last_feeds):
            rows, positions, column = ([of[i] for i in self.last_feeds] for of in (rows, positions, column))
            probs = [probs[i] for i in self.last_feeds]
        self.columns.append(column)
        self._chances.append(probs)
        self.columns_left -= 1
        self.feeds = Feeds(rows, [position + 1 for position in positions], column)

    def add_lanes(self, lanes: Feeds) -> None:
        self.feeds = Feeds(*(old + new for old, new in zip(self.feeds, lanes, strict=True)))
        self.columns[-1] = self.feeds.tokens
        # A branch is used only if its guess was right.
        self._chances[-1] += [1.0] * len(lanes.rows)

    def keep_progress(self, cache: DraftCache) -> tuple[list[list[int]], bytes]:
        """Returns the tokens and the chances, lane after lane. Branches come after the sequences."""
        lanes, chances = list(map(list, zip(*self.columns, strict=True))), _pack(self._chances)
        cache.extend(self.sequences, lanes, chances)
        if self.cursor and not self.columns:
            # A long catch-up takes several steps, and would never end if each new ask restarted it.
            for sequence, last in zip(self.sequences, self.last_feeds, strict=True):
                cache.advance(sequence, self.feeds.positions[min(last, self.cursor)])
                if last >= self.cursor:
                    break
        return lanes, chances


class Job:
    """A lane is a sequence's own chain, or a branch that bets on another outcome of the verify."""

    def __init__(
        self, cache: DraftCache, held: Holding, ask: Ask, starts: dict[Sequence, int], fanout: int
    ) -> None:
        self._cache = cache
        self._held = held
        self._round = ask.round
        self._depth = ask.depth
        self._starts = starts  # where each chain's drafts begin
        self._fanout = fanout
        self._planned: _Plan | None = None
        self._outcomes: list[tuple[int, int, int]] = []  # (lane, position, guess), the likeliest first
        self._branches: list[tuple[Sequence, int]] = []  # (parent, position)
        self._timings: list[tuple[int, int, float]] = []

    @property
    def _plan(self) -> _Plan:
        """Made when first needed, so that any number of drops in a row cost one."""
        if self._planned is None:
            rows = min(self._cache.limits.step_rows, MAX_BRANCHES)
            ranked_from = first_ranked(self._starts, rows) if self._fanout > 1 else None
            self._planned = _Plan(self._starts, self._depth, ranked_from)
        return self._planned

    @property
    def is_done(self) -> bool:
        return self._plan.columns_left <= 0

    @property
    def demand(self) -> int:
        """The rows that the present column still needs."""
        return 0 if self.is_done else len(self._plan.feeds.rows) - self._plan.cursor

    @property
    def top(self) -> int:
        return min(self._fanout, tuning.TOP_TOKENS) if self._fanout > 1 and not self._plan.columns else 0

    @property
    def longest_chain(self) -> int:
        """The steps that can run before the job needs the host."""
        return 1 if self.top or self._plan.cursor else self._plan.columns_left

    @property
    def behind(self) -> list[Sequence]:
        """Those that need several feeds in the first column. Call `replan` after computing them elsewhere."""
        plan = self._plan
        return [] if plan.columns else [s for s in plan.sequences if s.computed < len(s.tokens) - 1]

    def replan(self) -> None:
        self._unplan()

    def add_feeds(self, feeds: Feeds, count: int) -> list[int]:
        """Appends its next `count` feeds. Returns the indices of those that a chain would continue."""
        plan, offset = self._plan, len(feeds.rows)
        for whole, own in zip(feeds, plan.feeds, strict=True):
            whole += own[plan.cursor : plan.cursor + count]
        catches_up = not plan.columns and count == len(plan.feeds.rows)
        return [offset + index for index in (plan.last_feeds if catches_up else range(count))]

    def take(self, step: Step, mine: slice, seconds: float) -> None:
        self._record_timing(len(step.best), seconds)
        is_ranking = self.top > 0
        self._plan.take(step.best[mine], step.chances[mine])
        if is_ranking:
            self._rank_outcomes(step.top_tokens[mine], step.top_chances[mine])

    def branch(self, spare_rows: int) -> int:
        """Once the outcomes are ranked, forks for the likeliest that there is room for. Returns how many."""
        if not self._outcomes:
            return 0
        plan, wanted, self._outcomes = self._plan, self._outcomes, []
        count = self._cache.affordable_forks([at for _, at, _ in wanted[:spare_rows]], self._depth)
        # Branches of one sequence stay together, so that a backend can read their shared prefix once.
        chosen = sorted(wanted[:count])
        forks = [(plan.sequences[lane], at) for lane, at, _ in chosen]
        rows = self._cache.fork(self._held, forks, self._depth)
        if len(rows) < len(wanted):
            self._fanout = 1 + -(-len(rows) // len(plan.sequences))
        if rows:
            self._branches = forks
            plan.add_lanes(Feeds(rows, [at for _, at in forks], [guess for _, _, guess in chosen]))
        return len(rows)

    def drop(self, sequence: Sequence) -> None:
        """The sequence is about to change or go, so it must leave the feeds."""
        if self._starts.pop(sequence, None) is not None:
            self._unplan()

    def drop_branches(self) -> None:
        if self._fanout > 1:
            self._unplan()

    def finish(self, shared: bool) -> Reply:
        """Ends the job. If it is not done, its progress stays in the sequences for the next one."""
        is_done, plan, branches, fanout = self.is_done, self._plan, self._branches, self._fanout
        lanes, chances = self._unplan()
        if not is_done:
            return Reply(self._round, [], self._timings, superseded=True, shared=shared)
        depth, places = self._depth, [*self._starts.items(), *branches]
        if not plan.is_fresh:  # and so it has no branches
            lanes = [sequence.tokens[at : at + depth] for sequence, at in places]
            chances = b"".join([sequence.chances_of(at, at + depth) for sequence, at in places])
        drafts = [(sequence.number, at, lane) for (sequence, at), lane in zip(places, lanes, strict=True)]
        return Reply(self._round, drafts, self._timings, fanout, shared=shared, chances=chances)

    def _unplan(self) -> tuple[list[list[int]], bytes]:
        """Returns what its lanes drafted."""
        planned, self._planned, self._branches, self._fanout = self._planned, None, [], 1
        if planned is None:
            return [], b""
        drafted = planned.keep_progress(self._cache)
        self._cache.release_branches(self._held)
        return drafted

    def _record_timing(self, rows: int, seconds: float) -> None:
        if self._timings and self._timings[-1][0] == rows:
            _, steps, total = self._timings[-1]
            self._timings[-1] = rows, steps + 1, total + seconds
        elif len(self._timings) < MAX_WIDTH:
            self._timings.append((rows, 1, seconds))

    def _rank_outcomes(self, tokens: list[list[int]], chances: list[list[float]]) -> None:
        """The first column has been taken, so each chain's guess at the bonus token is known."""
        plan = self._plan
        feeds, lasts = plan.first_feeds, np.array(plan.last_feeds)
        lanes = np.repeat(np.arange(len(lasts)), np.diff(lasts, prepend=-1))
        positions, expected = np.array(feeds.positions) + 1, np.array([*feeds.tokens[1:], 0])
        expected[lasts] = plan.columns[0]
        ranked = np.flatnonzero(positions >= np.array([s.committed for s in plan.sequences])[lanes])
        lanes, guesses = lanes[ranked], _table(tokens, np.int64)[ranked]
        firsts = np.searchsorted(lanes, lanes)
        probs = other_outcomes(expected[ranked], firsts, guesses, _table(chances, np.float64)[ranked])
        rows, places = likeliest(probs, len(lasts) * (self._fanout - 1))
        parts = lanes[rows], positions[ranked[rows]], guesses[rows, places]
        self._outcomes = list(zip(*(part.tolist() for part in parts), strict=True))
        # Older drafts past the start make way for the new chain.
        for sequence, start in self._starts.items():
            if len(sequence.tokens) > start:
                self._cache.rewind(sequence, start)


def _pack(columns: list[list[float]]) -> bytes:
    """In 255ths, rounded up, and lane after lane."""
    if not columns:
        return b""
    return np.fmin(np.ceil(_table(columns, np.float32).T * 255), 255).astype(np.uint8).tobytes()


def _table(rows: list[list[Any]], kind: type) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), kind, len(rows) * len(rows[0])).reshape(len(rows), -1)
