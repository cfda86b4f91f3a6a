"""One ask being worked off, a column of tokens at a time."""

from __future__ import annotations

import heapq

from spectre.draft.engine import Engine, Logits
from spectre.draft.outcomes import other_outcomes
from spectre.draft.sequences import Sequence
from spectre.protocol import Draft, Reply
from spectre.settings import MAX_WIDTH

_TOP_TOKENS = 8


class Job:
    """A lane is a sequence's own chain, or a branch that bets on another outcome of the verify.

    `rows`, `positions` and `tokens` are the feeds of the present column, and `cursor` of them are done.
    """

    def __init__(self, engine: Engine, round_: int, depth: int, fanout: int) -> None:
        self._engine = engine
        self._round = round_
        self._depth = depth
        self.fanout = fanout
        self._starts: dict[Sequence, int] = {}  # where each chain's drafts begin
        self._lanes: list[Sequence] = []
        self._last_feeds: list[int] = []
        self._branches: list[tuple[Sequence, int, int]] = []  # (parent, position, guess)
        self._fork_rows: list[int] = []
        self._columns: list[list[int]] = []
        self._columns_needed = 0
        self._output = Logits([], [], [])
        self._timings: list[tuple[int, int, float]] = []
        self.rows: list[int] = []
        self.positions: list[int] = []
        self.tokens: list[int] = []
        self.cursor = 0

    def add(self, sequence: Sequence, start: int) -> None:
        """Drafts `depth` tokens from position `start`, keeping any that the sequence already has."""
        tokens = sequence.tokens
        self._starts[sequence] = start
        if self.fanout > 1:
            # Feeding the drafts under test again yields the distribution at each, in the same step.
            del tokens[start:]
            sequence.fed = min(sequence.fed, sequence.committed - 1)
        length = len(tokens)
        needed = start + self._depth - length
        if needed <= 0:
            return
        if needed > self._columns_needed:
            self._columns_needed = needed
        if sequence.fed >= length - 1:
            self.rows.append(sequence.row)
            self.positions.append(length - 1)
            self.tokens.append(tokens[-1])
        else:
            self.rows += [sequence.row] * (length - sequence.fed)
            self.positions += range(sequence.fed, length)
            self.tokens += tokens[sequence.fed :]
        self._lanes.append(sequence)
        self._last_feeds.append(len(self.rows) - 1)

    @property
    def is_done(self) -> bool:
        return not self._lanes or len(self._columns) >= self._columns_needed

    @property
    def top(self) -> int:
        return min(self.fanout, _TOP_TOKENS) if self.fanout > 1 and not self._columns else 0

    def take(self, logits: Logits, offset: int, count: int, seconds: float) -> None:
        """Takes this job's `count` rows of a step."""
        step_rows = len(logits.best)
        if self._timings and self._timings[-1][0] == step_rows:
            _, steps, total = self._timings[-1]
            self._timings[-1] = step_rows, steps + 1, total + seconds
        elif len(self._timings) < MAX_WIDTH:
            self._timings.append((step_rows, 1, seconds))
        if count == step_rows == len(self.rows):
            self._finish_column(logits)
            return
        mine = slice(offset, offset + count)
        self._output.best.extend(logits.best[mine])
        self._output.top_tokens.extend(logits.top_tokens[mine])
        self._output.top_chances.extend(logits.top_chances[mine])
        self.cursor += count
        if self.cursor == len(self.rows):
            output, self._output, self.cursor = self._output, Logits([], [], []), 0
            self._finish_column(output)

    def drop(self, sequence: Sequence) -> None:
        """The sequence's row is about to be freed, so it must leave the feeds."""
        if self._starts.pop(sequence, None) is None or sequence not in self._lanes:
            return
        self.drop_branches()
        self._keep_progress()
        starts = self._starts
        self._starts, self._lanes, self._last_feeds, self._columns = {}, [], [], []
        self.rows, self.positions, self.tokens = [], [], []
        self._columns_needed, self.cursor, self._output, self.fanout = 0, 0, Logits([], [], []), 1
        for other, start in starts.items():
            self.add(other, start)

    def drop_branches(self) -> bool:
        if not self._branches:
            return False
        self._free_forks()
        lanes = len(self._lanes)
        self.rows, self.positions, self.tokens = (
            self.rows[:lanes],
            self.positions[:lanes],
            self.tokens[:lanes],
        )
        self._columns = [column[:lanes] for column in self._columns]
        self._branches, self.fanout, self.cursor, self._output = [], 1, 0, Logits([], [], [])
        return True

    def finish(self, shared: bool) -> Reply:
        """Ends the job. If it is not done, its progress stays in the sequences for the next one."""
        self._keep_progress()
        self._free_forks()
        if not self.is_done:
            return Reply(self._round, [], self._timings, superseded=True, shared=shared)
        depth = self._depth
        drafts: list[Draft] = [(s.number, at, s.tokens[at : at + depth]) for s, at in self._starts.items()]
        for lane, (parent, position, _) in enumerate(self._branches, len(self._lanes)):
            drafts.append((parent.number, position, [column[lane] for column in self._columns]))
        return Reply(self._round, drafts, self._timings, self.fanout, shared=shared)

    def _finish_column(self, output: Logits) -> None:
        if self._columns:
            self.tokens = output.best
            self.positions = [position + 1 for position in self.positions]
        else:
            self.tokens = [output.best[feed] for feed in self._last_feeds]
            self.rows = [sequence.row for sequence in self._lanes]
            self.positions = [len(sequence.tokens) for sequence in self._lanes]
            if self.fanout > 1:
                self._branch(output)
        self._columns.append(self.tokens)

    def _branch(self, output: Logits) -> None:
        ranked = []
        for lane, (sequence, last) in enumerate(zip(self._lanes, self._last_feeds, strict=True)):
            tested = sequence.tokens[sequence.committed :]
            feeds = slice(last - len(tested), last + 1)
            for chance, accepted, guess in other_outcomes(
                tested, output.top_tokens[feeds], output.top_chances[feeds]
            ):
                ranked.append((chance, lane, sequence.committed + accepted, guess))
        chosen = heapq.nlargest(len(self._lanes) * (self.fanout - 1), ranked)
        # Branches of one sequence stay together, so that a backend can read their shared prefix once.
        branches = [(self._lanes[lane], at, guess) for lane, at, guess in sorted(c[1:] for c in chosen)]
        rows = self._engine.fork_rows([(parent.row, at) for parent, at, _ in branches], self._depth)
        if not rows:
            self.fanout = 1
            return
        self._branches, self._fork_rows = branches, rows
        self.rows += rows
        self.positions += [position for _, position, _ in branches]
        self.tokens += [guess for _, _, guess in branches]

    def _keep_progress(self) -> None:
        if not self._columns:
            # A long catch-up takes several steps, and would never end if each new ask restarted it.
            for sequence, last in zip(self._lanes, self._last_feeds, strict=True):
                if last < self.cursor:
                    sequence.fed = len(sequence.tokens) - 1
        # Columns go on past the lanes when there are branches.
        for sequence, drafted in zip(self._lanes, zip(*self._columns, strict=True), strict=False):
            tokens = sequence.tokens
            tokens += drafted
            sequence.fed = len(tokens) - 1

    def _free_forks(self) -> None:
        if self._fork_rows:
            self._engine.free_rows(self._fork_rows)
            self._fork_rows = []
