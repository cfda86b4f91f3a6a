"""Replays how a real drafter ranked each token that its target chose.

A token here is its index in the trace times `_SPAN`, plus 0 for the target's token or more for a wrong
one. So the last token alone tells a step what comes next, and whether the chain is still right.
"""

from __future__ import annotations

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spectre.sim.script import TOP

FORMAT_VERSION = 1
DATASETS = ("gsm8k", "sharegpt")
SAMPLED_DATASETS = ("sharegpt",)
_SPAN = 16
TRACES = Path(__file__).parents[1] / "results" / "traces.json"


@dataclass(frozen=True)
class Trace:
    ranks: list[int]  # of the target's token among the drafter's first TOP, or TOP
    chances: list[list[float]]
    starts: list[int]  # of each reply
    draws: np.ndarray  # by step, the target's chance of each rank
    temperature: float = 0.0

    @classmethod
    def load(cls, dataset: str, temperature: float = 0.0, path: Path = TRACES) -> Trace:
        document = json.loads(path.read_text())
        if document.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"{path} does not hold traces of format version {FORMAT_VERSION}")
        if not 0 <= temperature <= 1:
            raise ValueError(f"the traces serve temperatures from 0 to 1, not {temperature}")
        if temperature and dataset not in (sampled := document.get("sampled", {})):
            raise ValueError(f"{dataset} has no sampled trace; choose from {', '.join(sampled)}")
        replies = document["sampled" if temperature else "datasets"][dataset]
        steps = np.array([step for reply in replies for step in reply])
        starts = list(itertools.accumulate(map(len, replies[:-1]), initial=0))
        if not temperature:
            return cls(
                steps[:, 0].tolist(), (steps[:, 1:] / 1000).tolist(), starts, np.eye(TOP + 1)[steps[:, 0]]
            )
        stated, own, places = np.split(steps, 3, axis=1)
        draws, chances = np.zeros((len(steps), TOP + 1)), tempered(own / 1000, temperature)
        np.add.at(
            draws, (np.arange(len(steps))[:, None], np.column_stack([places, [TOP] * len(steps)])), chances
        )
        ranks = np.random.default_rng(0).multinomial(1, draws.clip(max=1)).argmax(axis=1)
        return cls(ranks.tolist(), (stated / 1000).tolist(), starts, draws, temperature)

    @property
    def vocab_size(self) -> int:
        return _SPAN * len(self.ranks)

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


def tempered(chances: np.ndarray, temperature: float) -> np.ndarray:
    """From the top tokens' chances at temperature 1: theirs at this one, and then all other tokens' together.

    The others are taken to be as few as they can be, each as likely as the last that was recorded.
    """
    top = np.maximum(chances.max(axis=1, keepdims=True), 1e-3)
    rest = np.maximum(1 - chances.sum(axis=1, keepdims=True), 0) / top
    weights = np.hstack(
        [(chances / top) ** (1 / temperature), rest * (chances[:, -1:] / top) ** (1 / temperature - 1)]
    )
    return weights / weights.sum(axis=1, keepdims=True)
