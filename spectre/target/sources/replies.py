"""Turns a drafter's reply into drafts, and trusts none of it."""

from collections.abc import Iterable
from itertools import chain, repeat
from typing import NamedTuple

from spectre.link.protocol import Reply
from spectre.policy.values import Draft, Growth
from spectre.settings import MAX_WIDTH
from spectre.target.round import REMOTE


class Trunk(NamedTuple):
    """A sequence's guess at the bonus token, if its whole chain under test passes."""

    position: int
    guess: int
    stated: int
    column: int | None  # of that chain's last token, if the drafter says


class Outcomes:
    """A look-ahead's drafts, by the outcome of the verify that each is for."""

    def __init__(self, reply: Reply, growth: Growth) -> None:
        self.trunks: dict[int, Trunk] = {}
        self._drafts: dict[tuple[int, int, int], list[tuple[list[int], bytes, bytes]]] = {}
        self._growth = growth
        for (number, position, tokens), stated, parents in drafts_in(reply):
            if tokens:
                self._drafts.setdefault((number, position, tokens[0]), []).append((tokens, stated, parents))
                if number not in self.trunks:
                    column = parents[0] if parents else None
                    self.trunks[number] = Trunk(position, tokens[0], stated[0] if stated else 0, column)

    def after(self, number: int, position: int, token: int, column: int | None) -> Draft | None:
        """For that bonus token. After a tree, it must also follow the right `column`."""
        for tokens, stated, parents in self._drafts.get((number, position, token), ()):
            if len(tokens) > 1 and (column is None or not parents or parents[0] == column):
                return checked(
                    tokens[1:], stated[1:], parents[1:], self._growth.depth - 1, self._growth.nodes
                )
        return None


def drafts_in(reply: Reply) -> Iterable[tuple[tuple[int, int, list[int]], bytes, bytes]]:
    """Each with its chances and parents, where the drafter gave any."""
    return zip(
        reply.drafts, chain(reply.chances, repeat(b"")), chain(reply.parents, repeat(b"")), strict=False
    )


def checked(tokens: list[int], stated: bytes, parents: bytes, depth: int, nodes: int) -> Draft:
    """No verify gets more than was asked for, or a tree that is not one. Its trunk is always a draft."""
    if not parents and len(stated) == len(tokens) <= depth:
        return Draft(tokens, REMOTE, stated)
    count = len(tokens)
    draft = Draft(tokens, REMOTE, stated[:count].ljust(count, b"\0"), (), parents[:count])
    if draft.trunk < count == len(draft.parents) == len(set(zip(parents, tokens, strict=False))) <= nodes:
        depths = [0]
        for parent in draft.parents:
            depths.append(depths[parent] + 1 if parent < len(depths) else MAX_WIDTH)
        if max(depths) <= depth:
            return draft
    count = min(draft.trunk, depth)
    return Draft(tokens[:count], REMOTE, draft.stated[:count])
