"""A drafter's engine with no model: its guesses come from a script, and its forwards only take their time."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from spectre.draft.engine import Feeds, Pool, Step
from spectre.sim.drafter import DrafterNode
from spectre.sim.machine import Curve
from spectre.sim.script import Script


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

    def set_sampling(self, row: int, sampling: object) -> None:
        """A script has no logits to apply them to."""

    def grow_row(self, row: int, length: int) -> bool:
        return True

    def roll_back_row(self, row: int, length: int, settled: int) -> int:
        """As if a recurrent model had kept a state for every token."""
        return length

    def fork_rows(self, forks: list[tuple[int, int]], own: int) -> list[int] | None:
        return [next(self._rows) for _ in forks]

    def free_rows(self, rows: list[int]) -> None:
        """Rows hold nothing here."""

    def batch(self) -> AbstractContextManager[None]:
        return nullcontext()


class ScriptedEngine:
    def __init__(self, node: DrafterNode, script: Script, step: Curve, prefill: Curve) -> None:
        self._node, self._script, self._step, self._prefill = node, script, step, prefill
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
        seconds, fed = self._time_step(feeds), zip(feeds.tokens, feeds.positions, strict=True)
        guesses = [self._script.guesses(token, position, top or 1) for token, position in fed]
        ranked, odds = [row for row, _ in guesses], [row for _, row in guesses]
        tops = (ranked, odds) if top else ([], [])
        return Step([row[0] for row in ranked], [row[0] for row in odds], *tops, seconds)
