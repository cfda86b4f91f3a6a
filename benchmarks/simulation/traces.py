"""Replays how a real drafter ranked each token that its target chose.

A token here is its index in the trace times `_SPAN`, plus 0 for the target's token or more for a wrong
one. So the last token alone tells a step what comes next, and whether the chain is still right.
"""

from __future__ import annotations

import functools
import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spectre.link.protocol import Sampling
from spectre.sim.script import TOP

FORMAT_VERSION = 1
DATASETS = ("gsm8k", "sharegpt")
SAMPLED_DATASETS = ("sharegpt",)
# Recorded under several budgets for the drafter's context. In some, lookup's guesses count as the drafter's.
WITH_LOOKUP = " with lookup"
LONG_DATASETS = tuple(name + kind for name in ("documents", "mrcr") for kind in (WITH_LOOKUP, ""))
_LONGEST_PROMPT = 8000  # of those
VOCAB_SIZE = 256  # of an emulated model
_SPAN = 16
_REDRAWS = 8  # of a sampled trace, so that its figures hang little on luck
RESULTS = Path(__file__).parents[1] / "results"
TRACES, BUDGETS = RESULTS / "traces.json", RESULTS / "budgets.json"


@dataclass(frozen=True, eq=False)
class Trace:
    ranks: list[int]  # of the target's token among the drafter's first TOP, or TOP
    chances: list[list[float]]
    starts: list[int]  # of each reply
    draws: np.ndarray  # by step, the target's chance of each rank
    temperature: float = 0.0
    # A drafter that sees fewer tokens than one of these numbers guesses as in the first such trace.
    cuts: tuple[tuple[int, Trace], ...] = ()

    @classmethod
    def load(cls, dataset: str, temperature: float = 0.0, prompt: int = _LONGEST_PROMPT) -> Trace:
        """A drafter that sees as many tokens as the `prompt` has counts as seeing all."""
        if not 0 <= temperature <= 1:
            raise ValueError(f"the traces serve temperatures from 0 to 1, not {temperature}")
        if temperature and dataset not in SAMPLED_DATASETS:
            raise ValueError(f"{dataset} has no sampled trace; choose from {', '.join(SAMPLED_DATASETS)}")
        if dataset in LONG_DATASETS:
            return _with_cuts(dataset, min(prompt, _LONGEST_PROMPT))
        return _recorded(dataset, temperature)

    @classmethod
    def of(cls, replies: list[list[list[int]]], temperature: float = 0.0) -> Trace:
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
        return cls(_sample(draws), (stated / 1000).tolist(), starts, draws, temperature)

    @property
    def context_keep(self) -> float | None:
        """Unless the trace tells what a cut costs, a drafter must see all, or cuts would be free."""
        return None if self.cuts else 1.0

    def stated_logits(self, vocab_size: int) -> np.ndarray:
        """The drafter's, by rank. The last two are of any token that it did not rank."""
        stated = np.array(self.chances) + 1e-4
        rest = np.clip((1 - stated.sum(axis=1)) / (vocab_size - TOP), 1e-30, stated[:, -1])
        # Chances were rounded, so the rank breaks their ties.
        return np.log(np.column_stack([stated, rest, rest])) - 1e-3 * np.arange(TOP + 2)

    def redrawn(self) -> Trace:
        """If sampled, it is repeated with other draws."""
        if not self.temperature:
            return self
        draws = np.tile(self.draws, (_REDRAWS, 1))
        return replace(self, ranks=_sample(draws), chances=self.chances * _REDRAWS, draws=draws)

    def with_shared_noise(self) -> Trace:
        """Redrawn as on the card: with the servers' own noise, which the drafter's own code adds."""
        if not self.temperature:
            return self
        import torch

        from spectre.plugin import noise
        from spectre.plugin.draft.sampling import DraftSampling

        trace, key = self.redrawn(), 1
        logits = torch.tensor(
            np.pad(trace.stated_logits(VOCAB_SIZE), ((0, 0), (0, VOCAB_SIZE - TOP - 2)), "edge")
        )
        sampling, steps, logits = DraftSampling(torch.zeros(1), 0), torch.arange(len(logits)), logits.float()
        sampling.add(0, Sampling(0, 0, 1, 0, self.temperature, key))
        sampling.apply(logits, [0] * len(steps), [0] * len(steps), steps.tolist())
        chances, guesses = logits.softmax(dim=1).topk(TOP)
        race = noise.exponential(torch.full_like(steps, key), steps, VOCAB_SIZE)[:, : TOP + 1]
        is_right = guesses == (torch.tensor(trace.draws) / race).argmax(dim=1, keepdim=True)
        ranks = np.column_stack([is_right, np.ones(len(steps))]).argmax(axis=1)
        return replace(trace, ranks=ranks.tolist(), chances=chances.tolist())

    @property
    def vocab_size(self) -> int:
        return _SPAN * len(self.ranks)

    def prompt(self, start: int, length: int) -> list[int]:
        """A prompt whose reply begins at `start`."""
        return [(start - 1) * _SPAN % self.vocab_size] * length

    def next_token(self, token: int, position: int = 0) -> int:
        return (token + _SPAN) % self.vocab_size

    def guesses(self, token: int, position: int, top: int) -> tuple[list[int], list[float]]:
        """After a wrong token none is right, and they are as confident as after the right one."""
        index = (token // _SPAN + 1) % len(self.ranks)
        seen = next((cut for limit, cut in self.cuts if position + 1 < limit), self) if self.cuts else self
        rank = TOP if token % _SPAN else seen.ranks[index]
        tokens = [index * _SPAN + (0 if place == rank else place + 1) for place in range(top)]
        return tokens, seen.chances[index][:top]


def _sample(draws: np.ndarray) -> list[int]:
    return np.random.default_rng(0).multinomial(1, draws.clip(max=1)).argmax(axis=1).tolist()


@functools.cache
def _recorded(dataset: str, temperature: float) -> Trace:
    document = json.loads(TRACES.read_text())
    return Trace.of(document["sampled" if temperature else "datasets"][dataset], temperature)


@functools.cache
def _with_cuts(dataset: str, whole: int) -> Trace:
    """A view takes the trace of the least budget that holds it. One beyond all takes the largest's."""
    replies = json.loads(BUDGETS.read_text())["traces"][dataset]
    budgets = sorted(int(name) for name in replies if name.isdigit() and int(name) < whole)
    limits = [*(budget + 1 for budget in budgets[:-1]), whole]
    cuts = zip(limits, (Trace.of(replies[str(budget)]) for budget in budgets), strict=False)
    return replace(Trace.of(replies["whole"]), cuts=tuple(cuts))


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
