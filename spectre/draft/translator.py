"""Serves a target that has another tokenizer. The wire has the target's tokens, and the cache has ours."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import asdict, replace

from spectre.draft.cache import DraftCache, Holding
from spectre.draft.engine import Guided
from spectre.draft.splits import Splits
from spectre.link.protocol import DRAFT_HEADROOM, MAX_FEED_TOKENS, Ask, Notice, Reply, Sampling
from spectre.link.translation import Translation

_GREEDY = Sampling(0, 0, 1, 0)
_MOST_TOKENS = 3 * MAX_FEED_TOKENS  # No target's ask has more, and a full frame would take a second to split.


class Translated(NamedTuple):
    ask: Ask
    notice: Notice  # of the entries that were left out
    changed: dict[int, Splits]  # by sequence, those that are new or shift its drafts otherwise than before


class Translator:
    """Only a committed token is split. So all of a sequence's drafts are shifted alike, and stay a tree."""

    def __init__(
        self, tokenizer: str, translation: Translation, guide: int, cache: DraftCache, held: Holding
    ) -> None:
        self.tokenizer, self.translation = tokenizer, translation
        self._guide, self._cache, self._held = guide, cache, held.sequences

    def inward(self, ask: Ask) -> Translated:
        own = replace(ask, entries=[], closed=[*ask.closed], sampling=[], lengths=[])
        result, seen, count = Translated(own, Notice(), {}), set(), 0
        sampling, lengths, limit = dict(ask.sampling), dict(ask.lengths), self._cache.limits.length
        for number, start, delta, tested in ask.entries:
            if number in seen:
                continue
            seen.add(number)
            sequence = self._held.get(number)
            splits = (sequence and sequence.splits) or Splits(sampling.get(number, _GREEDY))
            if start > splits.length or (count := count + len(delta)) > _MOST_TOKENS:
                result.notice.missing.append((number, splits.length))
                continue
            # Each token has a piece, so any more would be split in vain.
            pieces, ends = self.translation.to_drafter(delta[: limit + 1], is_start=not start)
            place, extra = splits.place_of(start), splits.extra
            splits.write(start, ends)
            whole = max(lengths.get(number, 0), splits.length + DRAFT_HEADROOM) + splits.extra
            if splits.extra and whole > limit:
                fitting = (limit - DRAFT_HEADROOM) * splits.length // (splits.length + splits.extra)
                result.notice.overlong.append((number, max(fitting + DRAFT_HEADROOM, 0)))
                own.closed.append(number)
                continue
            if number in lengths:
                own.lengths.append((number, lengths[number] + splits.extra))
            if not start or splits.extra != extra:
                result.changed[number] = splits
            own.entries.append((number, place, pieces, self._unsplit(tested)))
        branches = [(number, self._unsplit(tokens), parents) for number, tokens, parents in ask.branches]
        return result._replace(ask=replace(own, branches=branches))

    def settle(self, translated: Translated, notice: Notice) -> Notice:
        """Once its ask is admitted. Returns all the news for the target."""
        for number, splits in translated.changed.items():
            if sequence := self._held.get(number):
                sequence.splits, own = splits, Guided(**asdict(splits.sampling), guide=self._guide)
                start, offset = splits.place_of(own.reply_start), own.offset - splits.extra
                self._cache.pool.set_sampling(sequence.row, replace(own, reply_start=start, offset=offset))
        # What admission misses is what it has closed.
        missing = [(number, 0) for number, _ in notice.missing] + translated.notice.missing
        return replace(notice, missing=missing, overlong=translated.notice.overlong)

    def outward(self, reply: Reply) -> Reply:
        drafts = [
            (number, max(position - self._extra_of(number), 0), self.translation.to_target(tokens))
            for number, position, tokens in reply.drafts
        ]
        return replace(reply, drafts=drafts)

    def _extra_of(self, number: int) -> int:
        sequence = self._held.get(number)
        return sequence.splits.extra if sequence and sequence.splits else 0

    def _unsplit(self, tested: list[int]) -> list[int]:
        """A token under test, such as a copy, has its last piece stand for it until it is committed."""
        pieces, ends = self.translation.to_drafter(tested)
        return [pieces[end - 1] for end in ends]
