"""The rival: the small model on the target's own card, as SGLang's STANDALONE runs it.

It drafts and verifies in turn, and both models' KV shares one memory. All else is in its favour: it has the
best chain or tree in hindsight, no host time and no padding, and a tree costs no more than its rows.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.simulation.cards import Cards
from benchmarks.simulation.loads import Run
from benchmarks.simulation.traces import WITH_LOOKUP, Trace, tempered

_BRANCHES = (1, 2, 4, 8)
_MOST_STEPS = 15
_WIDTHS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)


class Setting(NamedTuple):
    """SGLang's --speculative-num-steps, --speculative-eagle-topk and --speculative-num-draft-tokens."""

    steps: int
    branches: int
    width: int

    def __str__(self) -> str:
        return "/".join(map(str, self))


class Rival(NamedTuple):
    rate: float  # tokens a second
    batch: int
    setting: Setting


def best(cards: Cards, run: Run) -> Rival | None:
    """None if no request fits."""
    batch, context = run.fitting(cards.shared_kv_tokens), run.mean_context
    if batch < 1:
        return None

    def seconds(setting: Setting) -> float:
        # The first step also feeds the accepted tokens, which is not charged.
        first, later = (cards.guest.forward(batch, rows, context) for rows in (1, setting.branches))
        return first + (setting.steps - 1) * later + cards.target.forward(batch, setting.width, context)

    trace = Trace.load(run.load.dataset.removesuffix(WITH_LOOKUP), run.load.temperature)  # It has no lookup.
    rivals = (Rival(batch * length / seconds(at), batch, at) for at, length in accepted_lengths(trace))
    return max(rivals, key=lambda rival: rival.rate)


@functools.cache
def accepted_lengths(trace: Trace) -> list[tuple[Setting, float]]:
    """Its drafter sees the whole context."""
    trace = trace.redrawn()
    lengths = [length for branches in _BRANCHES for length in _trees(trace, branches)]
    if trace.temperature:
        # A chain may use rejection sampling. A draft then passes as often as the two distributions overlap.
        overlaps = np.minimum(tempered(np.array(trace.chances), trace.temperature), trace.draws).sum(axis=1)
        passes = np.random.default_rng(0).random(len(overlaps)) < overlaps
        reached = np.cumprod([np.roll(passes, -step) for step in range(_MOST_STEPS)], axis=0)
        for steps in range(1, _MOST_STEPS + 1):
            lengths.append((Setting(steps, 1, steps + 1), _mean_round(reached[:steps].sum(axis=0))))
    return lengths


def _trees(trace: Trace, branches: int) -> Iterator[tuple[Setting, float]]:
    """From every step of the trace at once. Each level expands the likeliest nodes of the one before.

    Off the target's text the drafter is as confident as on it, as in `Trace.guesses`.
    """
    chances, ranks = np.array(trace.chances)[:, :branches] + 1e-4, np.array(trace.ranks)
    count, starts = len(ranks), np.arange(len(ranks))
    # The right node comes first. Once it is lost, its score is 0.
    right, wrong = np.ones(count), np.zeros((count, branches))
    rights, nodes = np.zeros((count, 0)), np.zeros((count, 0))
    for step in range(_MOST_STEPS):
        here = (starts + step) % count
        own, is_right = right[:, None] * chances[here], np.arange(branches) == ranks[here, None]
        others = wrong[:, :, None] * chances[here, None]
        wrong = np.sort(np.hstack([own * ~is_right, others.reshape(count, -1)]))[:, ::-1]
        right = (own * is_right).sum(axis=1)
        rights = np.column_stack([rights, right])
        nodes = np.sort(np.column_stack([nodes, wrong, right]))[:, ::-1][:, : _WIDTHS[-1]]
        is_kept = right > wrong[:, branches - 1]
        right, wrong = right * is_kept, wrong[:, :branches].copy()
        wrong[is_kept, -1] = 0
        whole = 1 + branches + step * branches**2
        for width in {min(width, whole) for width in _WIDTHS} if branches > 1 else [whole]:
            accepted = ((rights >= nodes[:, width - 2, None]) & (rights > 0)).sum(axis=1)
            yield Setting(step + 1, branches, width), _mean_round(accepted)


def _mean_round(accepted: np.ndarray) -> float:
    """Tokens a round over the whole trace, given the drafts that pass in a round that starts at each step."""
    counts, place, rounds = accepted.tolist(), 0, 0
    while place < len(counts):
        place, rounds = place + 1 + counts[place], rounds + 1
    return place / rounds
