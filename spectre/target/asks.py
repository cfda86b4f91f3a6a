"""Builds the one message that each drafter gets per ask, from deltas at absolute positions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from spectre.link.protocol import MAX_FEED_TOKENS, Entry
from spectre.target.drafter import Drafter
from spectre.target.sequence import Sequence

_SHORT_DELTA = 20


def build_entries(work: Iterable[tuple[Sequence, list[int]]], vocab_size: int) -> dict[Drafter, list[Entry]]:
    """Groups (sequence, drafts under test) by drafter, and marks the deltas as sent."""
    groups: dict[Drafter, list[Entry]] = defaultdict(list)
    budget = MAX_FEED_TOKENS
    for sequence, tested in work:
        drafter = sequence.drafter
        if drafter is None:
            continue
        sent = sequence.sent
        start = sent + sequence.skip
        if sent > sequence.head and len(sequence.tokens) - start <= _SHORT_DELTA:
            delta = sequence.tokens[start:]
        elif budget:
            delta = sequence.view(sent, budget)
            budget -= len(delta)
        else:
            continue
        sequence.sent = sent + len(delta)
        groups[drafter].append((sequence.number, sent, delta, tested))
    for drafter, entries in groups.items():
        if drafter.welcome is not None and drafter.welcome.vocab_size < vocab_size:
            entries[:] = _without_padding(entries, drafter.welcome.vocab_size)
    return groups


def _without_padding(entries: list[Entry], vocab_size: int) -> list[Entry]:
    """Ids that only the target's padded embedding has become id 0, which costs at most a wrong guess."""

    def known(tokens: list[int]) -> list[int]:
        if tokens and max(tokens) >= vocab_size:
            return [token if token < vocab_size else 0 for token in tokens]
        return tokens

    return [(number, start, known(delta), known(tested)) for number, start, delta, tested in entries]
