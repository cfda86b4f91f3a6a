"""The prompt tokens of one forward."""

from __future__ import annotations

from spectre.draft import tuning
from spectre.draft.admission import Target
from spectre.draft.cache import DraftCache
from spectre.draft.chain import fair_shares
from spectre.draft.prefixes import Block


class Chunk:
    """Its tokens count as fed from the start, so it must run before anything else does."""

    def __init__(self, cache: DraftCache, targets: list[Target], most_tokens: int) -> None:
        self.parts: list[tuple[int, int, list[int]]] = []  # (row, start, tokens)
        self.ready: dict[Target, list[int]] = {}  # the sequences that it completes
        shares = fair_shares([target.prefilling.tokens for target in targets], most_tokens)
        for target, share in zip(targets, shares, strict=True):
            counts, held = _take(cache, target, share), target.held.sequences
            self.parts += [cache.feed(held[n], held[n].fed + count) for n, count in counts.items() if count]
            if numbers := [number for number in counts if number not in target.prefilling.waiting]:
                self.ready[target] = numbers
        self.tokens = sum(len(tokens) for _, _, tokens in self.parts)
        # Its time is about in proportion: each token reads the weights, and all the KV before it.
        self.work = sum(len(tokens) * (tuning.WEIGHTS_AS_CONTEXT + at) for _, at, tokens in self.parts)


def _take(cache: DraftCache, target: Target, tokens: int) -> dict[int, int]:
    """One sequence fills a shared block. Not every backend lets others read it in that forward."""
    claimed: set[Block] = set()

    def claim(number: int) -> int | None:
        sequence = target.held.sequences[number]
        if block := cache.catch_up(sequence):
            if block in claimed:
                return None
            claimed.add(block)
        return cache.unfed(sequence)

    return target.prefilling.take(tokens, claim)
