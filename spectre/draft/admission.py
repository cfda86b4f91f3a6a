"""Which sequences get room in the cache, and which make way."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from spectre.draft import tuning
from spectre.draft.cache import DraftCache, Holding, Sequence
from spectre.draft.job import Job
from spectre.draft.prefill_queue import PrefillQueue
from spectre.link.protocol import Ask, Notice


@dataclass(eq=False)
class Target:
    # Written by the service
    peer: int
    last_heard: float
    greeted: bool = False
    complaint: str | None = None
    round: int = 0
    # Written by the scheduler
    job: Job | None = None
    steps: int = 0
    rows: int = 0
    # Written by the cache, and by the queue itself
    held: Holding = field(default_factory=Holding)
    prefilling: PrefillQueue = field(default_factory=PrefillQueue)


class Admission:
    """When the share is full, branches give way, and then the target that holds most."""

    def __init__(self, cache: DraftCache, targets: Collection[Target]) -> None:
        self._cache = cache
        self._targets = targets
        self.evictions = 0

    def admit(self, target: Target, ask: Ask) -> tuple[dict[Sequence, int], Notice]:
        """Returns where the drafts begin for each sequence that can be drafted now, and news of the rest."""
        self.close(target, ask.closed)
        starts, notice, seen, is_full, ahead = {}, Notice(), set(), False, 2 * ask.depth
        cache, held, waiting = self._cache, target.held.sequences, target.prefilling.waiting
        for number, start, delta, tested in ask.entries:
            if number in seen:
                continue
            seen.add(number)
            if sequence := held.get(number):
                if target.job:
                    target.job.drop(sequence)
            elif delta and not start and not is_full:
                if sequence := self._open(target, number, delta):
                    start, delta = len(delta), []
                is_full = not sequence
            committed = start + len(delta)
            end = committed + len(tested)
            if start > (known := sequence.committed if sequence else 0):
                notice.missing.append((number, known))
            elif (
                sequence
                and committed
                and (end + ahead <= sequence.capacity or self._reserve(target, sequence, end + ahead))
            ):
                cache.follow(sequence, start, delta, tested)
                if ahead and end - sequence.fed <= tuning.CATCH_UP_TOKENS and number not in waiting:
                    starts[sequence] = end
                else:
                    cache.rewind(sequence, committed)
                    target.prefilling.put(number, committed - sequence.fed)
                    notice.prefilling.append(number)
            else:
                notice.refused.append(number)
                self.close(target, [number])
                is_full = is_full and not sequence  # Its row is free for a later entry.
        return starts, notice

    def close(self, target: Target, numbers: Iterable[int]) -> None:
        held = target.held.sequences
        closing = [number for number in dict.fromkeys(numbers) if number in held]
        for number in closing:
            target.prefilling.discard(number)
            if target.job:
                target.job.drop(held[number])
        self._cache.release(target.held, closing)

    def give_way(self) -> bool:
        """Frees something for the server's own requests. Returns false once nothing is held."""
        if self._drop_branches():
            return True
        if holds_any := self._cache.sequences > 0:
            self._evict(max(self._targets, key=lambda other: (other.held.slots, len(other.held.sequences))))
        return holds_any

    def _open(self, target: Target, number: int, prompt: list[int]) -> Sequence | None:
        if self._cache.sequences >= self._cache.limits.sequences:
            richest = max(self._targets, key=lambda other: len(other.held.sequences))
            if len(richest.held.sequences) <= len(target.held.sequences) + 1:
                return None
            self._evict(richest)
        while self._cache.open(target.held, number, prompt) is None:
            if not self._drop_branches():
                return None
        return target.held.sequences[number]

    def _reserve(self, target: Target, sequence: Sequence, length: int) -> bool:
        cache, limits, generous = self._cache, self._cache.limits, length + tuning.GENEROUS_TOKENS
        if length > limits.length:
            return False
        is_roomy = 2 * (cache.tokens_held + generous) < limits.tokens
        if is_roomy and cache.grow(target.held, sequence, min(generous, limits.length)):
            return True
        extra = cache.shortfall(sequence, length)
        while cache.tokens_held + extra > limits.tokens:
            if not self._drop_branches():
                richest = max(self._targets, key=lambda other: other.held.slots)
                if richest.held.slots <= target.held.slots + extra:
                    return False
                self._evict(richest)
        while not cache.grow(target.held, sequence, length):
            if not self._drop_branches():
                return False
        return True

    def _drop_branches(self) -> bool:
        for held in self._cache.branches:
            for target in self._targets:
                if target.held is held and target.job:
                    target.job.drop_branches()
                    return True
        return False

    def _evict(self, target: Target) -> None:
        # The newest goes, so that those already running are not traded for each other in turn.
        self.evictions += 1
        self.close(target, [next(reversed(target.held.sequences))])
