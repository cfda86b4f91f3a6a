"""How a target's tokens and a drafter's correspond: by their bytes."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from spectre.link.vocabulary import Vocabulary

FILLER = 0  # stands for a token that the other side cannot spell, which costs at most wrong guesses
LEAST_SHARE = 0.1  # Of the smaller vocabulary. GPT-2 and XLM-R, for 100 languages, share a third.
# These bound the work and the room that one token can take. A longer one keeps its end.
MOST_PIECES, _LONGEST_SPLIT, _LONGEST_PIECE = 16, 64, 24


class Speller:
    """A drafter's tokens by their bytes. It is slow to make, and serves any number of translations."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int | None = None) -> None:
        """It uses no token that is beyond the model's embedding."""
        tokens, start = vocabulary.tokens[:vocab_size], vocabulary.start
        self.size, self.start = len(tokens), start if (start or 0) < len(tokens) else None
        self.ids = {text: token for token, text in reversed(list(enumerate(tokens))) if text}
        # The longest other token that each begins with. Item `size` stands for none.
        self.prefixes = np.array([*map(self._prefix, range(self.size), tokens), self.size])

    def spell(self, text: bytes) -> list[int]:
        """The longest token each time. A byte that begins none is left out."""
        text, pieces, start, find = text[-_LONGEST_SPLIT:], [], 0, self.ids.get
        while start < len(text):
            for end in range(min(start + _LONGEST_PIECE, len(text)), start, -1):
                if (piece := find(text[start:end])) is not None:
                    pieces.append(piece)
                    break
            start = end
        return pieces[-MOST_PIECES:] or [FILLER]

    def _prefix(self, token: int, text: bytes) -> int:
        for end in range(len(text), 0, -1):
            if (found := self.ids.get(text[:end], token)) != token:
                return found
        return self.size


class Translation:
    """It is told the target's `size` tokens a few at a time, and can be used once it `wants` no more."""

    def __init__(self, speller: Speller, size: int) -> None:
        self._speller, self.size = speller, size
        self._pieces, self._ends = array("i"), array("i", [0])  # of all the target's tokens, in order
        self._spelled = 0  # of those, the ones that have any bytes
        self.share = 0.0  # of the smaller vocabulary, that both have
        # For each of the drafter's tokens, the longest that it begins with and that both have: by the
        # drafter's id and by the target's. Both are -1 if there is none.
        self.heads = np.empty(0, dtype=np.int64)
        self.target_ids = np.full(speller.size + 1, -1)

    @classmethod
    def between(cls, target: Vocabulary, drafter: Vocabulary) -> Translation:
        translation = cls(Speller(drafter), len(target.tokens))
        translation.add(target.tokens)
        return translation

    @property
    def wants(self) -> int | None:
        """The first of the target's tokens that it has not been told."""
        return known if (known := len(self._ends) - 1) < self.size else None

    @property
    def shares_enough(self) -> bool:
        return self.share >= LEAST_SHARE

    def add(self, texts: Sequence[bytes]) -> None:
        if (first := self.wants) is None:
            return
        for token, text in enumerate(texts[: self.size - first], first):
            self._spelled += bool(text)
            if (same := self._speller.ids.get(text)) is None:
                self._pieces.extend(self._speller.spell(text))
            else:
                self._pieces.append(same)
                if self.target_ids[same] < 0:
                    self.target_ids[same] = token
            self._ends.append(len(self._pieces))
        if self.wants is None:
            self._find_heads()

    def to_drafter(self, tokens: Iterable[int], is_start: bool = False) -> tuple[list[int], list[int]]:
        """Their pieces, and how many of those there are up to the end of each token. Each has one at least.

        At a text's start, the first is the token that the drafter's own texts begin with, if there is one.
        """
        pieces, ends, known, size = array("i"), [], self._ends, len(self._ends) - 1
        for token in tokens:
            if token < size:
                pieces += self._pieces[known[token] : known[token + 1]]
            else:  # the padding of an embedding
                pieces.append(FILLER)
            ends.append(len(pieces))
        if is_start and pieces and (start := self._speller.start) is not None and pieces[0] != start:
            return [start, *pieces], [end + 1 for end in ends]
        return pieces.tolist(), ends

    def to_target(self, tokens: Iterable[int]) -> list[int]:
        """A token that the target lacks is a guess at the longest that it begins with."""
        ids, size = self.target_ids.item, self._speller.size
        return [max(ids(token), FILLER) if token < size else FILLER for token in tokens]

    def _find_heads(self) -> None:
        speller, is_shared = self._speller, self.target_ids >= 0
        self.share = int(is_shared.sum()) / max(min(self._spelled, len(speller.ids)), 1)
        heads, is_shared[-1] = np.arange(speller.size + 1), True
        pending = np.flatnonzero(~is_shared)
        while len(pending):
            heads[pending] = speller.prefixes[heads[pending]]
            pending = pending[~is_shared[heads[pending]]]
        heads = heads[:-1]
        self.target_ids, self.heads = self.target_ids[heads], np.where(heads < speller.size, heads, -1)
