"""Replays how a real drafter ranked each token that its target chose.

A token here is its index in the trace times `_SPAN`, plus 0 for the target's token or more for a wrong
one. So the last token alone tells a step what comes next, and whether the chain is still right.
"""

from __future__ import annotations

import itertools
import json
import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from spectre.draft.engine import Feeds, Pool, Step
from spectre.sim.drafter import DrafterNode

FORMAT_VERSION = 1
DATASETS = ("gsm8k", "sharegpt")
TOP = 8
_SPAN = 16
TRACES = Path(__file__).parents[1] / "results" / "traces.json"


@dataclass(frozen=True)
class Trace:
    ranks: list[int]  # of the target's token among the drafter's first TOP, or TOP
    chances: list[list[float]]
    starts: list[int]  # of each reply

    @classmethod
    def load(cls, dataset: str, path: Path = TRACES) -> Trace:
        document = json.loads(path.read_text())
        if document.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"{path} does not hold traces of format version {FORMAT_VERSION}")
        replies = document["datasets"][dataset]
        steps = [step for reply in replies for step in reply]
        starts = list(itertools.accumulate(map(len, replies[:-1]), initial=0))
        return cls(
            [step[0] for step in steps], [[part / 1000 for part in step[1:]] for step in steps], starts
        )

    @property
    def vocab_size(self) -> int:
        return _SPAN * len(self.ranks)

    def serial_length(self, width: int) -> float:
        """The tokens that a round commits when it always has `width` - 1 fresh drafts."""
        rounds = accepted = 0
        for rank in self.ranks:
            accepted = accepted + 1 if rank == 0 and accepted < width - 1 else 0
            rounds += accepted == 0
        return len(self.ranks) / rounds

    def improved_to(self, length: float, width: int) -> Trace:
        """A better drafter's: random misses become hits until `serial_length` is reached."""
        draws, better = random.Random(0), Trace(list(self.ranks), list(self.chances), self.starts)
        hits = [index for index, rank in enumerate(self.ranks) if rank == 0]
        misses = [index for index, rank in enumerate(self.ranks) if rank]
        draws.shuffle(misses)
        while misses and better.serial_length(width) < length:
            index = misses.pop()
            better.ranks[index], better.chances[index] = 0, self.chances[draws.choice(hits)]
        return better

    def prompt(self, start: int, length: int) -> list[int]:
        """A prompt whose reply begins at `start`."""
        return [(start - 1) * _SPAN % self.vocab_size] * length

    def next_token(self, context: list[int]) -> int:
        return (context[-1] + _SPAN) % self.vocab_size

    def ranked(self, token: int, top: int) -> list[int]:
        """The drafter's likeliest tokens after `token`. After a wrong one, none is right."""
        index = (token // _SPAN + 1) % len(self.ranks)
        rank = TOP if token % _SPAN else self.ranks[index]
        return [index * _SPAN + (0 if place == rank else place + 1) for place in range(top)]

    def odds(self, token: int) -> list[float]:
        """The chances that the drafter gave those."""
        return self.chances[(token // _SPAN + 1) % len(self.ranks)]


class _EndlessPool:
    def __init__(self) -> None:
        self._rows = itertools.count(1)

    def spare_rows(self) -> int:
        return 256

    def spare_slots(self) -> int:
        return sys.maxsize

    def make_blocks(self, row: int, count: int) -> list[int]:
        return [0] * count

    def share_blocks(self, row: int, blocks: list[int]) -> None:
        """Blocks hold nothing here."""

    def free_blocks(self, blocks: list[int]) -> None:
        """Blocks hold nothing here."""

    def open_row(self) -> int | None:
        return next(self._rows)

    def grow_row(self, row: int, length: int) -> bool:
        return True

    def fork_rows(self, forks: list[tuple[int, int]], own: int) -> list[int] | None:
        return [next(self._rows) for _ in forks]

    def free_rows(self, rows: list[int]) -> None:
        """Rows hold nothing here."""

    def batch(self) -> AbstractContextManager[None]:
        return nullcontext()


class TraceEngine:
    def __init__(
        self, node: DrafterNode, trace: Trace, step: Callable[[int], float], prefill: Callable[[int], float]
    ) -> None:
        self._node, self._trace, self._step, self._prefill = node, trace, step, prefill
        self.pool: Pool = _EndlessPool()

    def prefill(self, chunks: list[tuple[int, int, list[int]]]) -> float:
        seconds = self._time_prefill(chunks)
        self._node.now += seconds
        return seconds

    def decode(self, feeds: Feeds, top: int, lanes: list[int], goes_on: Callable[[int], bool]) -> list[Step]:
        return self._node.run_chain(self._forward, feeds, top, lanes, goes_on)

    def _time_prefill(self, chunks: list[tuple[int, int, list[int]]]) -> float:
        return self._prefill(sum(len(tokens) for _, _, tokens in chunks))

    def _time_step(self, feeds: Feeds) -> float:
        return self._step(len(feeds.rows))

    def _forward(self, feeds: Feeds, top: int) -> Step:
        tokens, seconds = feeds.tokens, self._time_step(feeds)
        ranked = [self._trace.ranked(token, top or 1) for token in tokens]
        best = [row[0] for row in ranked]
        odds = [self._trace.odds(token) for token in tokens]
        tops = (ranked, [row[:top] for row in odds]) if top else ([], [])
        return Step(best, [row[0] for row in odds], *tops, seconds)
