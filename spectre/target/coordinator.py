"""Runs the target's side of a round: gathers candidates, asks ahead, and takes the verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from spectre.link.events import Link
from spectre.link.protocol import Ask, Entry
from spectre.settings import MAX_BATCH_SIZE, Settings
from spectre.target import causes
from spectre.target.asks import build_entries
from spectre.target.catch_up import CATCH_UP_ROWS, choose_probed, split_by_lag
from spectre.target.census import Census, take_census
from spectre.target.compression import LONG_CONTEXT, Compression
from spectre.target.controller import Controller
from spectre.target.drafter import Drafter, Pending
from spectre.target.fleet import Fleet
from spectre.target.planner import first_feeds
from spectre.target.recent import Recent
from spectre.target.sequence import NO_DRAFTS, Sequence
from spectre.target.speed import Shape, Speed
from spectre.target.totals import Totals

Asked = dict[Drafter, Pending]

_SURVEY_ROUNDS = 16  # Contexts grow even while no sequence comes or goes.


@dataclass
class Round:
    """`drafts[i]` follows the last token of `sequences[i]`, and is shorter than `width`."""

    sequences: list[Sequence]
    drafts: list[list[int]]
    width: int = 1
    waited: float = 0.0
    lookaheads: Asked = field(default_factory=dict)
    fanout: int = 1
    passed_share: float = 0.0  # of the sequences that had no draft rejected
    census: Census = field(default_factory=Census)

    @classmethod
    def without_drafts(cls, sequences: list[Sequence]) -> Round:
        return cls(sequences, [NO_DRAFTS] * len(sequences))


class Coordinator:
    """A round is `begin`, `prepare`, the verify, then `commit`."""

    def __init__(
        self,
        settings: Settings,
        widths: Iterable[int],
        link: Link,
        clock: Callable[[], float],
        tokenizer: str,
        vocab_size: int,
    ) -> None:
        self._clock = clock
        self._vocab_size = vocab_size
        self._max_placed = settings.max_batch_size
        self._is_drafting = False
        self._are_behind = False  # The last round told the drafters of only some sequences, or of none.
        self._waited = 0.0
        self.totals = Totals()
        self.rounds = dict.fromkeys(("plain", "serial", "ordinary", "parallel"), 0)
        self.fleet = Fleet(link, clock, tokenizer, vocab_size, self.totals)
        self.retune(settings, widths)

    def retune(self, settings: Settings, widths: Iterable[int]) -> None:
        self.controller = Controller(settings.mode, list(widths))
        self.compression = Compression(settings.context_keep, self.controller.policy.adaptive)
        self.recent = Recent(self._clock)
        self._previous = Round([], [])
        self._surveyed: tuple[int, int] | None = None
        self._counted: tuple[object, ...] = ()
        self._census = Census(has_takers=True)
        for drafter in self.fleet.drafters.values():
            drafter.speed = Speed()

    def introduce(self, sequences: list[Sequence]) -> None:
        """Sends prompts ahead, so that the drafter prefills while the target does."""
        self.fleet.poll()
        if not self.fleet.usable:
            return
        if not self.fleet.placed:
            self.controller.probe_soon()
        self._ask([(sequence, NO_DRAFTS) for sequence in self._place(sequences)], depth=0)
        # A short reply may end with its prefill, and be in no round.
        excuses = [causes.UNDRAFTED + s.excuse for s in sequences if s.excuse and s.is_traffic]
        self.recent.present.held_back.update(excuses)

    def close(self, sequence: Sequence) -> None:
        sequence.max_length = 0
        self.fleet.withdraw(sequence)

    def tend(self) -> None:
        """Keeps the link going between rounds."""
        self.fleet.poll()
        for drafter in self.fleet.drafters.values():
            if drafter.closed:
                self._send(drafter, [], 0, 1)

    def begin(self, batch: int, may_draft: bool = True) -> bool:
        """Returns whether this round uses drafters. If so, commit every earlier round before `prepare`."""
        self.fleet.pass_round()
        self.fleet.poll()
        usable, controller = self.fleet.usable, self.controller
        if (epoch := self._epoch()) != self._surveyed:
            self._surveyed = epoch
            for drafter in usable:
                drafter.review_contexts()
        placed = sum(len(drafter.sequences) for drafter in usable)
        controller.begin_round(batch, min(batch, placed), usable)
        wanted = controller.plan.width > 1 or controller.lookahead_depth > 0
        self._is_drafting = may_draft and wanted and bool(usable) and (placed > 0 or self._census.has_takers)
        return self._is_drafting or bool(self._previous.lookaheads)

    def prepare(self, sequences: list[Sequence]) -> Round:
        round_ = self._gather_drafts(sequences)
        outage = self.fleet.outage()
        # Most rounds have the batch of the last one, and then nobody is looked at.
        if (self._epoch(), outage, sequences) != self._counted:
            self._counted = self._epoch(), outage, list(sequences)
            self._census = take_census(sequences, outage)
        # A drafter's state speaks for itself while it lasts, and is no cause once it has passed.
        if outage is None or outage in causes.WHILE_RESTING:
            round_.census = self._census
        return round_

    def _epoch(self) -> tuple[int, int]:
        return self.fleet.changes, self.fleet.verifies // _SURVEY_ROUNDS

    def _gather_drafts(self, sequences: list[Sequence]) -> Round:
        controller = self.controller
        self._waited = 0.0
        on_time = self._take_lookaheads()
        active = self._place(sequences) if self._is_drafting else []
        if not active:
            self.rounds["plain"] += 1
            self._previous, self._are_behind = Round.without_drafts(sequences), True
            return self._previous
        if self._are_behind and controller.plan.width > 1:
            self._prefill(split_by_lag(active)[1])
        repairing = self._repair(active, may_wait=on_time)
        lengths = [len(sequence.candidate) for sequence in active]
        width = controller.choose_width(max(lengths), len(lengths) - lengths.count(0))
        drafts = [sequence.drafts_for(width) for sequence in sequences]
        fanout = controller.choose_fanout(width, len(active))
        round_ = Round(sequences, drafts, width, self._waited, fanout=fanout)
        if controller.plan.width == 1:
            round_.lookaheads = self._probe(active, width)
        elif depth := controller.lookahead_depth:
            work = zip(sequences, drafts, strict=True)
            round_.lookaheads = self._ask(work, depth, fanout, first_feeds(width, fanout))
        if controller.plan.width == 1:
            self.rounds["plain"] += 1
        elif controller.policy.lookahead:
            self.rounds["ordinary" if repairing else "parallel"] += 1
        else:
            self.rounds["serial"] += 1
        self._previous, self._are_behind = round_, controller.plan.width == 1
        return round_

    def commit(
        self, round_: Round, samples: list[list[int]], counts: list[int], seconds: float | None
    ) -> None:
        """Sequence i gains `samples[i][:counts[i]]`. `seconds` is T_T, when it could be measured."""
        drafted = proposed = first_passed = rejected = 0
        for sequence, drafts, sampled, count in zip(
            round_.sequences, round_.drafts, samples, counts, strict=True
        ):
            sequence.tokens += sampled[:count]
            sequence.candidate = NO_DRAFTS
            if drafts:
                drafted += 1
                proposed += len(drafts)
                first_passed += count > 1
                rejected += count <= len(drafts)
        batch, committed = len(counts), sum(counts)
        round_.passed_share = 1 - rejected / batch
        later_passed = committed - batch - first_passed
        acceptance = self.controller.acceptance
        acceptance.observe_first(first_passed, drafted)
        acceptance.observe_later(later_passed, later_passed + rejected - (drafted - first_passed))
        totals = self.totals
        totals.sequence_rounds += batch
        totals.committed_tokens += committed
        totals.drafted_rounds += drafted
        totals.drafted_tokens += proposed
        totals.accepted_tokens += committed - batch
        if seconds is not None:
            totals.verify_seconds += seconds
            self.controller.verify.observe(batch, round_.width, seconds)
            self._review_compression(round_, committed / batch, seconds)
        if len(round_.census.bystanders) < batch:
            self._tally(round_, counts, drafted, first_passed)

    def _tally(self, round_: Round, counts: list[int], drafted: int, first_passed: int) -> None:
        census, controller, tally, batch = round_.census, self.controller, self.recent.present, len(counts)
        accepted = sum(counts) - batch
        for index in census.bystanders:
            drafted -= bool(round_.drafts[index])
            first_passed -= counts[index] > 1
            accepted -= counts[index] - 1
        traffic = census.served + census.held_back.total()
        if not traffic:
            return
        tally.held_back.update(census.held_back)
        # Drafts that were planned for and did not come are late, whatever the estimates say.
        limit = controller.limit
        is_late = limit == causes.UNMEASURED and controller.plan.width > 1 and not drafted
        tally.served[causes.TOO_SLOW if is_late else limit] += census.served
        tally.drafted += drafted
        tally.accepted += accepted
        tally.guesses += drafted
        tally.right_guesses += first_passed
        # Both from the table, so that a stall, or a round that could not be timed, is neither gain nor loss.
        seconds = controller.verify.seconds(batch, round_.width) + round_.waited
        plain_seconds = controller.verify.seconds(batch, 1)
        tally.seconds += traffic * seconds
        tally.plain_seconds += (traffic + accepted) * plain_seconds
        tally.served_seconds += census.served * seconds
        tally.served_plain_seconds += (census.served + accepted) * plain_seconds

    def _review_compression(self, round_: Round, length: float, seconds: float) -> None:
        controller, sequences = self.controller, round_.sequences
        if not self.compression.automatic or not self.fleet.usable:
            return
        long = [s for s in sequences if s.prompt_length >= LONG_CONTEXT]
        if 2 * len(long) < len(sequences):
            return
        plain_seconds = length * controller.verify.seconds(len(sequences), 1)
        headroom = controller.gain_with_free_drafts / controller.gain
        if self.compression.observe(plain_seconds, seconds + round_.waited, headroom):
            for sequence in long:
                self.fleet.withdraw(sequence)

    def _place(self, sequences: list[Sequence]) -> list[Sequence]:
        """Returns those that a usable drafter holds, after placing the ones that can be placed."""
        fleet, active = self.fleet, []
        for sequence in sequences:
            length = len(sequence.tokens)
            if sequence.max_length - length < 2:
                continue
            if sequence.drafter is None or length > sequence.limit:
                fleet.withdraw(sequence)
                if not fleet.usable or fleet.verifies < sequence.retry_round:
                    continue
                if fleet.placed >= self._max_placed:
                    sequence.turned_away = causes.OVER_MAX_BATCH_SIZE
                    continue
                if sequence.turned_away == causes.OVER_MAX_BATCH_SIZE:
                    sequence.turned_away = None
                fleet.place(sequence, self.compression.keep_for(sequence.prompt_length))
            active.append(sequence)
        return active if fleet.usable else []

    def _probe(self, active: list[Sequence], width: int) -> Asked:
        near, far = split_by_lag(choose_probed(active))
        # The others of `far` get their turn in the next rounds.
        self._prefill([sequence for sequence in far if sequence.missed > CATCH_UP_ROWS])
        return self._ask([(sequence, sequence.drafts_for(width)) for sequence in near], depth=1)

    def _prefill(self, sequences: list[Sequence]) -> None:
        """A drafter takes what comes without a depth in chunks, between its draft steps."""
        for sequence in sequences:
            sequence.ready = False
        self._ask([(sequence, NO_DRAFTS) for sequence in sequences], depth=0)

    def _take_lookaheads(self) -> bool:
        """Turns surviving look-aheads into candidates. Returns false if a wait for them timed out."""
        previous, acceptance, totals = self._previous, self.controller.acceptance, self.totals
        late = {
            d: p for d, p in previous.lookaheads.items() if d.latest is p and not (p.answered or p.missed)
        }
        on_time = True
        if count := sum(drafter.count_ready() for drafter in late):
            chance = previous.passed_share * acceptance.later
            if previous.fanout > 1:
                chance = acceptance.survival(previous.width, previous.fanout)
            remaining = max(pending.expected for pending in late.values()) - self._clock()
            if self.controller.waits_for_lookahead(count, count * chance, max(remaining, 0.0)):
                on_time = self._await(late)
        for drafter, pending in previous.lookaheads.items():
            if pending.reply is None:
                totals.late_lookaheads += drafter.count_ready()
                continue
            held, answered, survived, chains_survived = drafter.sequences, set(), 0, 0
            for number, position, tokens in pending.reply.drafts:
                sequence = held.get(number)
                if sequence is not None and tokens:
                    sequence.ready = True
                    history = sequence.tokens
                    if tokens[0] == history[-1] and position == len(history) - sequence.skip - 1:
                        sequence.candidate = tokens[1:]
                        survived += 1
                        chains_survived += number not in answered  # A chain comes before its branches.
                    answered.add(number)
            tried = len(answered)
            survived = min(survived, tried)
            if previous.width == 1:
                acceptance.observe_first(chains_survived, tried)
                if previous.census.served:
                    self.recent.present.guesses += tried
                    self.recent.present.right_guesses += chains_survived
            acceptance.observe_survival(previous.width, pending.reply.fanout, survived, tried)
            totals.lookaheads += tried
            totals.rollbacks += tried - survived
        previous.lookaheads = {}
        return on_time

    def _repair(self, active: list[Sequence], may_wait: bool) -> bool:
        """Fetches drafts for the sequences that have none, if the controller wants to wait for them."""
        controller = self.controller
        lacking = [sequence for sequence in active if not sequence.candidate]
        rolled_back = [sequence for sequence in lacking if sequence.ready]
        drafted = len(active) - len(lacking) + len(rolled_back)
        if drafted:
            controller.rollback_ratio = len(rolled_back) / drafted
        repairing = drafted > 0 and controller.waits_for_repair(len(rolled_back), drafted)
        waiting = repairing and may_wait and bool(rolled_back)
        # Without a look-ahead, this ask is also the only way that unready sequences reach the drafter.
        if controller.plan.width == 1 or not (waiting or (lacking and not controller.policy.lookahead)):
            return repairing
        asked = self._ask([(sequence, NO_DRAFTS) for sequence in lacking], controller.plan.width - 1)
        if waiting:
            holders = {sequence.drafter for sequence in rolled_back}
            self._await({drafter: pending for drafter, pending in asked.items() if drafter in holders})
        for drafter, pending in asked.items():
            for number, position, tokens in pending.reply.drafts if pending.reply is not None else ():
                sequence = drafter.sequences.get(number)
                if sequence is not None and position == len(sequence.tokens) - sequence.skip:
                    sequence.candidate, sequence.ready = tokens, True
        return repairing

    def _await(self, asked: Asked) -> bool:
        """Returns whether every reply came. A round's waits together never outlast one deadline."""
        started = now = self._clock()
        while waiting := [p for d, p in asked.items() if d.latest is p and not p.answered]:
            deadline = max(pending.deadline for pending in waiting) - self._waited
            if now >= deadline:
                break
            self.fleet.poll(deadline - now)
            now = self._clock()
        self._waited += now - started
        self.totals.draft_wait_seconds += now - started
        self.totals.longest_wait_seconds = max(self.totals.longest_wait_seconds, self._waited)
        return not waiting

    def _ask(
        self, work: Iterable[tuple[Sequence, list[int]]], depth: int, fanout: int = 1, first: int = 1
    ) -> Asked:
        asked: Asked = {}
        if not self.fleet.usable:
            return asked
        for drafter, entries in build_entries(work, self._vocab_size).items():
            self._send(drafter, entries, depth, fanout)
            if depth:
                rows, first_rows = len(entries) * fanout, len(entries) * first
                is_probe = self.controller.plan.width == 1
                if self._are_behind:
                    first_rows += min(sum(len(entry[2]) - 1 for entry in entries), CATCH_UP_ROWS)
                asked[drafter] = drafter.record_ask(
                    self.fleet.round, self._clock(), Shape(rows, depth, first_rows), is_probe
                )
        return asked

    def _send(self, drafter: Drafter, entries: list[Entry], depth: int, fanout: int) -> None:
        self.fleet.round += 1
        closed, drafter.closed = drafter.closed[:MAX_BATCH_SIZE], drafter.closed[MAX_BATCH_SIZE:]
        self.fleet.send(drafter, Ask(self.fleet.round, entries, depth, fanout, closed))
