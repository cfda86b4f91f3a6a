"""Applies a target's ask to the sequences that the drafter holds for it."""

from __future__ import annotations

from spectre.draft.sequences import Sequence, Store, Target
from spectre.link.protocol import Ask, Notice

# Up to this many tokens without KV are fed as decode rows. A longer gap is a prefill, which nobody awaits.
_CATCH_UP_TOKENS = 40


def apply_ask(store: Store, target: Target, ask: Ask) -> tuple[dict[Sequence, int], Notice]:
    """Returns where the drafts begin for each sequence that can be drafted at once, and news of the rest."""
    starts, notice = {}, Notice()
    held, ahead = target.sequences, 2 * ask.depth
    seen = set()
    is_full = False
    for number, start, delta, tested in ask.entries:
        if number in seen:
            continue
        seen.add(number)
        sequence = held.get(number)
        if sequence is None:
            if start:
                notice.missing.append((number, 0))
                continue
            if delta and not is_full:
                sequence = store.open(target, number)
                is_full = sequence is None
            if sequence is None:
                notice.refused.append(number)
                continue
        elif target.job is not None:
            target.job.drop(sequence)
        if start > sequence.committed:
            notice.missing.append((number, sequence.committed))
            continue
        committed = start + len(delta)
        end = committed + len(tested)
        if not committed or (
            end + ahead > sequence.capacity and not store.reserve(target, sequence, end + ahead)
        ):
            store.close(target, [number])
            notice.refused.append(number)
            is_full = False
            continue
        sequence.follow(start, delta + tested)
        sequence.committed = committed
        if ask.depth and end - sequence.fed <= _CATCH_UP_TOKENS and number not in target.prefilling:
            starts[sequence] = end
        else:
            del sequence.tokens[committed:]
            sequence.fed = min(sequence.fed, committed)
            target.prefilling.put(sequence)
            notice.prefilling.append(number)
    return starts, notice
