"""The draft work of one step: who gets which rows, and who gets their results."""

from __future__ import annotations

from dataclasses import dataclass, field

from spectre.draft import tuning
from spectre.draft.admission import Target
from spectre.draft.cache import DraftCache, Sequence
from spectre.draft.engine import Feeds, Step
from spectre.draft.job import Job
from spectre.draft.prefixes import Block


@dataclass(eq=False)
class Batch:
    """A chain of decode steps, a chunk of prefill or, if it is mixed, both.

    Added tokens count as computed, so no job or sequence may change until the batch has run.
    """

    is_mixed: bool = False  # The server's own decode batches run it, a step each, so it outlasts its turn.
    is_catch_up: bool = False
    ends_turn: bool = False
    busy_seconds: float = 0.0  # if it will be so slow that targets must be told
    feeds: Feeds = field(default_factory=lambda: Feeds([], [], []))
    lanes: list[int] = field(default_factory=list)
    top: int = 0
    steps: int = 1  # at most
    jobs: dict[Target, Job] = field(default_factory=dict)
    shares: list[tuple[Target, Job, int]] = field(default_factory=list)  # of the first step's rows
    chunks: list[tuple[int, int, list[int]]] = field(default_factory=list)  # (row, start, tokens)
    ready: dict[Target, list[int]] = field(default_factory=dict)  # the sequences that those complete

    @property
    def prefill_tokens(self) -> int:
        return sum(len(tokens) for _, _, tokens in self.chunks)

    @property
    def prefill_work(self) -> int:
        """Its time is about in proportion: each token reads the weights, and all the KV before it."""
        return sum(len(tokens) * (tuning.WEIGHTS_AS_CONTEXT + start) for _, start, tokens in self.chunks)

    def add_drafts(self, targets: list[Target], rows: int, most_steps: int) -> None:
        """If the jobs have to share out the rows, there is a single step and no branches."""
        jobs = self.jobs = {target: target.job for target in targets if target.job}
        excess = sum(job.demand for job in jobs.values()) - rows
        for job in jobs.values():
            if excess > 0:
                excess -= job.demand
                job.drop_branches()
                excess += job.demand
        shares = fair_shares([job.demand for job in jobs.values()], rows)
        self.shares = [(*pair, share) for pair, share in zip(jobs.items(), shares, strict=True) if share]
        longest = min((job.longest_chain for _, job, _ in self.shares), default=1)
        self.steps = 1 if excess > 0 else min(most_steps, longest)
        self.top = max((job.top for _, job, _ in self.shares), default=0)
        self.lanes = [lane for _, job, share in self.shares for lane in job.add_feeds(self.feeds, share)]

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
            for column, value in zip(self.feeds, (row, position, token), strict=True):
                column.append(value)

    def hand_out(self, index: int, step: Step, seconds: float) -> None:
        offset = 0
        for target, job, share in self.shares:
            rows = job.demand if index else share
            job.take(step, slice(offset, offset + rows), seconds)
            target.steps += 1
            target.rows += rows
            offset += rows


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
