"""A drafter's engine with no model: its guesses come from a script, and its forwards only take their time."""

from __future__ import annotations

import itertools
import sys
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from spectre.draft.engine import Chunk, Feeds, Pool, Step
from spectre.sim.drafter import DrafterNode, SimulatedEngine
from spectre.sim.machine import Curve
from spectre.sim.script import Script


class _EndlessPool:
    def __init__(self) -> None:
        self._rows = itertools.count(1)

    def spare_rows(self) -> int:
        return 1024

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

    def set_guide(self, number: int, guide: object) -> None:
        """A script has no logits to apply it to."""

    def grow_row(self, row: int, length: int) -> bool:
        return True

    def roll_back_row(self, row: int, length: int, settled: int) -> int:
        """As if a recurrent model had kept a state for every token."""
        return length

    def grow_branches(self, rows: int, cells: int) -> list[int] | None:
        return [next(self._rows) for _ in range(rows)]

    def free_branches(self) -> None:
        """Cells hold nothing here."""

    def copy_cells(self, moves: list[tuple[int, int, int]]) -> None:
        """Cells hold nothing here."""

    def free_rows(self, rows: list[int]) -> None:
        """Rows hold nothing here."""

    def batch(self) -> AbstractContextManager[None]:
        return nullcontext()


class ScriptedEngine(SimulatedEngine):
    def __init__(self, node: DrafterNode, script: Script, step: Curve, prefill: Curve) -> None:
        super().__init__(node)
        self._script, self._step, self._prefill = script, step, prefill
        self.pool: Pool = _EndlessPool()

    def prefill(self, chunks: list[Chunk]) -> float:
        seconds = self._time_prefill(chunks)
        self.node.now += seconds
        return seconds

    def _time_prefill(self, chunks: list[Chunk]) -> float:
        return self._prefill(sum(len(tokens) for _, _, tokens in chunks))

    def _time_step(self, feeds: Feeds) -> float:
        return self._step(len(feeds.rows))

    def _forward(self, feeds: Feeds, top: int) -> Step:
        guesses = map(self._script.guesses, feeds.tokens, feeds.positions, itertools.repeat(top))
        tokens, probabilities = zip(*guesses, strict=True)
        return Step(list(tokens), np.array(probabilities), self._time_step(feeds))
