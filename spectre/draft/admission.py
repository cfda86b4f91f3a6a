"""Which sequences get room in the cache, and which make way."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from spectre.draft import tuning
from spectre.draft.cache import DraftCache, Holding, Sequence
from spectre.draft.job import Job
from spectre.draft.prefill_queue import PrefillQueue
from spectre.draft.translator import Translator
from spectre.link.protocol import Ask, Notice


@dataclass(eq=False)
class Target:
    # Written by the service
    peer: int
    last_heard: float
    greeted: bool = False
    complaint: str | None = None
    translator: Translator | None = None  # if it has another tokenizer
    round: int = 0
    flushes: int = 0
    # Written by admission
    evicted_in_vain: bool = False  # for an entry that was then refused, and nothing was reserved since
    # Written by the scheduler
    job: Job | None = None
    steps: int = 0
    rows: int = 0
    # Written by the cache, and by the queue itself
    held: Holding = field(default_factory=Holding)
    prefilling: PrefillQueue = field(default_factory=PrefillQueue)


class Admission:
    """When the share is full, idle blocks give way, then branches, and then the target that holds most."""

    def __init__(self, cache: DraftCache, targets: Collection[Target]) -> None:
        self._cache = cache
        self._targets = targets
        self.evictions = 0
        # Sequences outgrew the share. Until one ends, the room that was made is for the rest to grow in.
        self._has_outgrown = False

    def admit(self, target: Target, ask: Ask) -> tuple[dict[Sequence, int], Notice]:
        """Returns where the drafts begin for each sequence that can be drafted now, and news of the rest."""
        self.finish(target, ask.closed)
        starts, notice, seen, is_full, ahead = {}, Notice(), set(), False, 2 * ask.depth
        held, waiting, scopes = target.held.sequences, target.prefilling.waiting, dict(ask.scopes)
        is_quiet, follow, sampling = ahead and not target.job, self._cache.follow, dict(ask.sampling)
        lengths, nearby = dict(ask.lengths), min(tuning.CATCH_UP_TOKENS, self._cache.limits.block)
        for number, start, delta, tested in ask.entries:
            if number in seen:
                continue
            seen.add(number)
            sequence, end = held.get(number), start + len(delta) + len(tested)
            # Most entries only keep up with a round, and need no room, block or prefill.
            if (
                sequence
                and is_quiet
                and sequence.shared < start == sequence.committed <= sequence.computed
                and end <= start + nearby
                and end + ahead <= sequence.capacity
                and number not in waiting
            ):
                follow(sequence, start, delta, tested)
                starts[sequence] = end
                continue
            sequence = sequence and self._resume(target, sequence, start)
            whole, evictions = lengths.get(number, 0), self.evictions
            # A reservation is tried again and again, and each try must not cost another target a sequence.
            only_reserves = bool(whole and not (start or delta))
            may_evict = not (only_reserves and target.evicted_in_vain)
            may_open = delta or (whole and not self._has_outgrown)
            if not sequence and may_open and not start and not is_full:
                if self._find_row(target, may_evict) and (
                    sequence := self._open(target, number, delta, scopes.get(number), whole)
                ):
                    start, delta = len(delta), []
                    if number in sampling:
                        self._cache.pool.set_sampling(sequence.row, sampling[number])
                is_full = may_evict and not sequence
            if start > (known := sequence.committed if sequence else 0):
                notice.missing.append((number, known))
            elif sequence and only_reserves and self._reserve(target, sequence, whole, may_evict):
                notice.reserved.append(number)
                target.evicted_in_vain = False
            elif (
                sequence and (start or delta) and self._follow(target, sequence, start, delta, tested, ahead)
            ):
                is_near = sequence.shared <= sequence.computed >= end - tuning.CATCH_UP_TOKENS
                if ahead and is_near and number not in waiting:
                    starts[sequence] = end
                else:
                    self._queue(target, sequence)
                    notice.prefilling.append(number)
            else:
                notice.refused.append(number)
                target.evicted_in_vain |= self.evictions > evictions
                self.close(target, [number])
                is_full = is_full and not sequence  # Its row is free for a later entry.
        self._cache.make_room(0)  # Blocks that fell idle late in the ask go before the users' cache too.
        return starts, notice

    def finish(self, target: Target, numbers: Iterable[int], keep: bool = True) -> None:
        """Closes sequences that their target is done with."""
        before = self._cache.sequences
        self.close(target, numbers, keep)
        self._has_outgrown &= 0 < self._cache.sequences == before

    def close(self, target: Target, numbers: Iterable[int], keep: bool = True) -> None:
        held = target.held.sequences
        closing = [number for number in dict.fromkeys(numbers) if number in held]
        for number in closing:
            target.prefilling.discard(number)
            if target.job:
                target.job.drop(held[number])
            if keep:
                self._cache.keep(target.held, held[number])
        self._cache.release(target.held, closing)

    def forget(self, target: Target) -> None:
        """Frees all that it has, idle blocks included."""
        with self._cache.pool.batch():
            self.finish(target, target.held.sequences, keep=False)
            self._cache.forget(target.held)

    def give_way(self) -> bool:
        """Frees something for the server's own requests. Returns false once nothing is held."""
        if self._drop_branches():
            return True
        if holds_any := self._cache.sequences > 0:
            self._evict(max(self._targets, key=lambda other: (other.held.slots, len(other.held.sequences))))
        return holds_any

    def _resume(self, target: Target, sequence: Sequence, start: int) -> Sequence | None:
        """One that could write to its shared blocks is closed. Sent again, it finds those that still hold."""
        if sequence.blocks and start <= sequence.shared:
            self.close(target, [sequence.number])
            return None
        if target.job:
            target.job.drop(sequence)
        return sequence

    def _follow(
        self, target: Target, sequence: Sequence, start: int, delta: list[int], tested: list[int], ahead: int
    ) -> bool:
        """Returns whether it has room for these tokens, and for `ahead` more."""
        cache = self._cache
        cache.follow(sequence, start, delta, tested)
        if sequence.committed - sequence.computed > cache.limits.block:
            cache.reuse(target.held, sequence)  # first, so that it reserves only the rest
        length = sequence.committed + len(tested) + ahead
        # While all its pieces are in listed blocks, the rest may be too.
        if not sequence.shared or sequence.committed - sequence.shared > cache.limits.block:
            length = max(length, sequence.whole)
        return self._reserve(target, sequence, length)

    def _queue(self, target: Target, sequence: Sequence) -> None:
        cache = self._cache
        cache.rewind(sequence, sequence.committed)
        cache.publish(target.held, sequence)
        cache.catch_up(sequence)
        target.prefilling.put(sequence.number, cache.uncomputed(sequence))

    def _find_row(self, target: Target, may_evict: bool) -> bool:
        if self._cache.sequences >= self._cache.limits.sequences:
            richest = max(self._targets, key=lambda other: len(other.held.sequences))
            if not may_evict or len(richest.held.sequences) <= len(target.held.sequences) + 1:
                return False
            self._evict(richest)
        return True

    def _open(
        self, target: Target, number: int, prompt: list[int], scope: bytes | None, whole: int
    ) -> Sequence | None:
        while (sequence := self._cache.open(target.held, number, prompt, scope, whole)) is None:
            if not self._drop_branches():
                return None
        return sequence

    def _reserve(self, target: Target, sequence: Sequence, length: int, may_evict: bool = True) -> bool:
        if length <= sequence.capacity:
            return True
        cache, limits, generous = self._cache, self._cache.limits, length + tuning.GENEROUS_TOKENS
        if length > limits.length:
            return False
        is_roomy = 2 * (cache.tokens_held + generous) < limits.tokens
        if is_roomy and cache.grow(target.held, sequence, min(generous, limits.length)):
            return True
        extra = cache.shortfall(sequence, length)
        while cache.tokens_held + extra > limits.tokens:
            if not self._drop_branches():
                self._has_outgrown |= sequence.capacity > sequence.shared
                richest = max(self._targets, key=lambda other: other.held.slots)
                if not may_evict or richest.held.slots <= target.held.slots + extra:
                    return False
                self._evict(richest)
        while not cache.grow(target.held, sequence, length):
            if not self._drop_branches():
                return False
        return True

    def _drop_branches(self) -> bool:
        if had_any := bool(self._cache.branches.rows):
            self._cache.drop_branches(s for target in self._targets for s in target.held.sequences.values())
            for target in self._targets:
                if target.job:
                    target.job.replan()
        return had_any

    def _evict(self, target: Target) -> None:
        # The newest goes, so that those already running are not traded for each other in turn.
        self.evictions += 1
        self.close(target, [next(reversed(target.held.sequences))], keep=False)
