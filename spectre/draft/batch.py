"""The draft work of one step: who gets which rows, and who gets their results."""

from __future__ import annotations

from dataclasses import dataclass, field

from spectre.draft import tuning
from spectre.draft.admission import Target
from spectre.draft.cache import DraftCache, Sequence
from spectre.draft.engine import Chunk, Feeds, Step
from spectre.draft.job import Job
from spectre.draft.prefixes import Block
from spectre.draft.tree import chances_to_pass

Demand = tuple[Target, Job, int, int]  # with the rows that it needs, and how many more it could use


@dataclass(eq=False)
class Batch:
    """A decode step, a chunk of prefill or, if it is mixed, both.

    Added tokens count as computed, so no job or sequence may change until the batch has been read.
    """

    is_mixed: bool = False  # The server's next decode batch runs it, so it outlasts its turn.
    is_catch_up: bool = False
    ends_turn: bool = False
    busy_seconds: float = 0.0  # if it will be so slow that targets must be told
    feeds: Feeds = field(default_factory=lambda: Feeds([], [], [], []))
    top: int = 1
    shares: list[tuple[Target, Job, int]] = field(default_factory=list)  # of its rows
    chunks: list[Chunk] = field(default_factory=list)
    ready: dict[Target, list[int]] = field(default_factory=dict)  # the sequences that those complete

    @property
    def prefill_tokens(self) -> int:
        return sum(len(tokens) for _, _, tokens in self.chunks)

    @property
    def prefill_work(self) -> int:
        """Its time is about in proportion: each token reads the weights, and all the KV before it."""
        return sum(len(tokens) * (tuning.WEIGHTS_AS_CONTEXT + start) for _, start, tokens in self.chunks)

    def add_drafts(self, demands: list[Demand], rows: int, idle_rows: int) -> None:
        """What the jobs need may take `rows`. What else they could use fills the step up to `idle_rows`."""
        owed = fair_shares([demand[2] for demand in demands], rows)
        more = fair_shares([demand[3] for demand in demands], max(min(idle_rows, rows) - sum(owed), 0))
        for (target, job, *_), *share in zip(demands, owed, more, strict=True):
            if count := job.add_feeds(self.feeds, *share):
                self.shares.append((target, job, count))
                self.top = max(self.top, job.top)

    def add_prompts(self, cache: DraftCache, targets: list[Target], most_tokens: int) -> None:
        shares = fair_shares([target.prefilling.tokens for target in targets], most_tokens)
        for target, share in zip(targets, shares, strict=True):
            counts, held = _take_prompts(cache, target, share), target.held.sequences
            self.chunks += [cache.advance(held[n], held[n].computed + c) for n, c in counts.items() if c]
            if numbers := [number for number in counts if number not in target.prefilling.waiting]:
                self.ready[target] = numbers

    def add_catch_up(self, cache: DraftCache, behind: list[Sequence], most_tokens: int) -> None:
        """For recurrent sequences that lack more than their last token.

        A few are steps, which are quick and leave a copy of the state after each token. More are a prefill.
        """
        far = [s for s in behind if len(s.tokens) - 1 - s.computed > tuning.CATCH_UP_STEPS]
        for sequence in far:
            if most_tokens <= 0:
                break
            # It stops first where no rollback can undo it.
            settled = sequence.committed - 1
            end = settled if sequence.computed < settled else len(sequence.tokens) - 1
            most_tokens -= end - sequence.computed
            self.chunks.append(cache.advance(sequence, end))
        for sequence in [] if far else behind[: cache.limits.step_rows]:
            row, position, (token,) = cache.advance(sequence, sequence.computed + 1)
            for column, value in zip(self.feeds[:3], (row, position, token), strict=True):
                column.append(value)

    def hand_out(self, step: Step) -> None:
        end, chances = 0, chances_to_pass(step.probabilities) if self.shares else []
        for target, job, rows in self.shares:
            start, end = end, end + rows
            job.take(step.tokens[start:end], chances[start:end])
            target.steps += 1
            target.rows += rows


def fair_shares(demands: list[int], capacity: int) -> list[int]:
    """Max-min shares: nobody gets more than it asks for, and the rest is split evenly."""
    shares = [0] * len(demands)
    order = sorted(range(len(demands)), key=demands.__getitem__)
    for served, index in enumerate(order):
        shares[index] = min(demands[index], -(-capacity // (len(order) - served)))
        capacity -= shares[index]
    return shares


def _take_prompts(cache: DraftCache, target: Target, tokens: int) -> dict[int, int]:
    """One sequence fills a shared block. Not every backend lets others read it in that forward."""
    claimed: set[Block] = set()

    def claim(number: int) -> int | None:
        sequence = target.held.sequences[number]
        if block := cache.catch_up(sequence):
            if block in claimed:
                return None
            claimed.add(block)
        return cache.uncomputed(sequence)

    return target.prefilling.take(tokens, claim)
