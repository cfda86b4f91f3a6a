"""Replays how a real drafter ranked each token that its target chose.

A token here is its index in the trace times `_SPAN`, plus 0 for the target's token or more for a wrong
one. So the last token alone tells a step what comes next, and whether the chain is still right.
"""

from __future__ import annotations

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

from spectre.sim.script import TOP

FORMAT_VERSION = 1
DATASETS = ("gsm8k", "sharegpt")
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

    def next_token(self, token: int, position: int = 0) -> int:
        return (token + _SPAN) % self.vocab_size

    def guesses(self, token: int, position: int, top: int) -> tuple[list[int], list[float]]:
        return self.ranked(token, top), self.odds(token)[:top]

    def ranked(self, token: int, top: int) -> list[int]:
        """The drafter's likeliest tokens after `token`. After a wrong one, none is right."""
        index = (token // _SPAN + 1) % len(self.ranks)
        rank = TOP if token % _SPAN else self.ranks[index]
        return [index * _SPAN + (0 if place == rank else place + 1) for place in range(top)]

    def odds(self, token: int) -> list[float]:
        """The chances that the drafter gave those."""
        return self.chances[(token // _SPAN + 1) % len(self.ranks)]
