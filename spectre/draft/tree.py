"""A sequence's drafts: a tree that outlasts rounds, and is rooted at its last committed token.

The KV of one path, the trunk, lies in the sequence's own row. Each node off the trunk has a cell of KV.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from spectre.draft import tuning


class Node(Struct, eq=False, gc=False):
    """Until the step before it is read, its `token` is a negative stand-in, as in `Feeds`."""

    token: int
    position: int
    chance: float = 1.0  # that the target chooses it after its parent
    # The cells from the trunk to it, its own included. It is empty on the trunk, and None before it has run.
    cells: tuple[int, ...] | None = None
    guesses: Sequence[int] = ()  # at the next token, the likeliest first
    chances: Sequence[int] = ()  # of those, in 255ths
    children: dict[int, Node] = {}
    # These hold for one ask.
    depth: int = 0  # past the tokens under test, which have 0
    reach: float = 1.0  # the chance that the text goes through it
    within: float = 1.0  # the same, once its draft is the one that the target takes

    def graft(self, token: int) -> Node:
        """The child for a token under test, which may be none of its guesses."""
        if (child := self.children.get(token)) is None:
            known = token in self.guesses
            chance = self.chances[self.guesses.index(token)] / 255 if known else tuning.FOREIGN_CHANCE
            child = self.children[token] = Node(token, self.position + 1, chance)
        return child


def chances_to_pass(probabilities: np.ndarray) -> list[list[int]]:
    """From the drafter's probabilities for each row's top tokens, the target's for them, in 255ths."""
    best = probabilities[:, :1]
    first = tuning.CEILING * best**tuning.CONFIDENCE
    chances = probabilities * ((1 - first) / np.maximum(1 - best, 1e-4))
    chances[:, :1] = first
    return np.ceil(255 * chances).clip(1, 255).astype(np.int64).tolist()


def chain_after(node: Node | None, depth: int) -> tuple[list[int], list[int], list[int]]:
    """The likeliest tokens one after the other, their chances, and no parents."""
    tokens, chances = [], []
    while node and node.guesses and depth > 0:
        tokens.append(token := node.guesses[0])
        chances.append(node.chances[0])
        node, depth = node.children.get(token), depth - 1
    return tokens, chances, []


def tree_after(node: Node | None, depth: int, size: int, floor: float) -> tuple[list[int], ...]:
    """The likeliest `size` tokens, their chances and their parents. Each one's first child comes next."""
    found: list[tuple[int, int, int, float]] = []
    if node and depth > 0:
        _collect(node, 0, 1.0, depth, 0.0, floor, found)
        if len(found) > size:
            floor, found = sorted([each[3] for each in found])[-size], []
            _collect(node, 0, 1.0, depth, floor, floor, found)
    return tuple(map(list, zip(*found[:size], strict=True)))[:3] or ([], [], [])


def _collect(
    node: Node, column: int, reach: float, depth: int, for_first: float, floor: float, found: list[Any]
) -> None:
    """Appends (token, chance, parent, reach) for those that clear their floor. A first child has its own."""
    least, children = for_first, node.children
    for token, chance in zip(node.guesses, node.chances, strict=True):
        if (own := reach * chance / 255) < least:
            return
        found.append((token, chance, column, own))
        least = floor
        if token in children and depth > 1:
            _collect(children[token], len(found), own, depth - 1, for_first, floor, found)
