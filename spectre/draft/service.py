"""The drafter's loop: reads its targets' messages, runs what the scheduler picks, and sends the results."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from spectre.draft import tuning
from spectre.draft.admission import Admission, Target
from spectre.draft.batch import Batch
from spectre.draft.cache import DraftCache, Sequence
from spectre.draft.engine import Engine, Guide, Limits, Mixer
from spectre.draft.inbox import Inbox
from spectre.draft.recurrent import RecurrentCache
from spectre.draft.scheduler import DraftScheduler
from spectre.draft.translator import Translator
from spectre.link import protocol
from spectre.link.events import Event, Link
from spectre.link.protocol import MAX_BUSY_SECONDS, Ask, Hello, Notice, Page, Reply, Welcome
from spectre.link.translation import LEAST_SHARE, Speller, Translation
from spectre.link.vocabulary import Vocabulary
from spectre.settings import RELEASE, Settings

logger = logging.getLogger(__name__)

_ANY_ID = 2**31 - 1  # A translation checks a target's ids instead of the decoder.


@dataclass
class Faults:
    bad_messages: int = 0
    dropped_messages: int = 0
    stale_asks: int = 0
    superseded_asks: int = 0
    refused_sequences: int = 0
    expired_sequences: int = 0


class Service:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        limits: Limits,
        link: Link,
        clock: Callable[[], float],
        vocabulary: Vocabulary,
        vocab_size: int,
        mixer: Mixer | None = None,
    ) -> None:
        self._engine, self._mixer = engine, mixer
        self._link = link
        self._inbox = Inbox(link)
        self._clock = clock
        self._tokenizer, self._speller = vocabulary.whole, Speller(vocabulary, vocab_size)
        self._vocab_size = vocab_size
        self._decoder, self._foreign_decoder = protocol.Decoder(vocab_size), protocol.Decoder(_ANY_ID)
        self.targets: dict[int, Target] = {}
        targets = self.targets.values()
        self.cache = (RecurrentCache if limits.is_recurrent else DraftCache)(engine.pool, limits)
        self.admission = Admission(self.cache, targets)
        self.scheduler = DraftScheduler(settings, self.cache, targets, self._inbox)
        self.faults = Faults()
        self._lone_steps = 0  # forwards of our own that were launched
        self.leaving = self.is_drained = False
        self.replicas: list[int] = []  # the link ports of this server's other replicas

    def run(self, local_present: bool) -> None:
        for _ in self.turn(local_present):
            pass

    def turn(self, local_present: bool) -> Iterator[None]:
        """Steps until nothing is queued, a batch is mixed or the valve opens, with a pause after each."""
        scheduler, mixer = self.scheduler, self._mixer
        scheduler.begin_turn(self._clock(), local_present, mixer)
        first, seconds_left, was_mixed = self._lone_steps, tuning.READ_SECONDS, False
        if scheduler.mixed and mixer:
            was_mixed = not mixer.is_waiting
            if was_mixed or not scheduler.fits_next_batch(scheduler.mixed):
                self._launch_mixed()
        # The server has waited for every batch but its last.
        self._finish_steps(self._engine.lag if was_mixed and mixer and mixer.decodes else 0)
        for _ in range(scheduler.valve.burst - (self._lone_steps - first)):
            if not scheduler.mixed:
                seconds_left -= self.read(seconds_left)
            if scheduler.mixed or not self.step():
                break
            yield
        if self._lone_steps > first:
            self._finish_steps()
        scheduler.end_turn(self._lone_steps - first, bool(mixer and mixer.prefills))

    def step(self) -> bool:
        """Launches a batch, and sends what the one before it brought. Returns whether the turn may go on."""
        scheduler, engine = self.scheduler, self._engine
        while (batch := scheduler.schedule()) is None:
            self._send_all(scheduler.replies())  # of jobs that needed no step
            # The next turn will find a mixed step finished, and the server keeps its lead.
            if not scheduler.in_flight or (scheduler.in_flight[-1].is_mixed and not scheduler.has_prompts):
                return False
            self._finish_steps()
        if batch.is_mixed and self._mixer:
            self._mixer.add_step(batch.feeds, batch.top, batch.chunks)
            scheduler.mixed = batch
        elif batch.feeds.rows:
            engine.launch(batch.feeds, batch.top)
            scheduler.in_flight.append(batch)
            self._lone_steps += 1
            self._finish_steps(0 if batch.is_catch_up else engine.lag)
        else:
            self._prefill(batch)
        return not batch.ends_turn

    def read(self, seconds: float = tuning.READ_SECONDS) -> float:
        """Acts on messages until `seconds` have passed, and returns how many did."""
        self._inbox.collect()
        silent = self._clock() - tuning.SILENCE_SECONDS
        expired = [
            t
            for t in self.targets.values()
            if t.last_heard < silent and (t.job or t.held.blocks or t.held.sequences)
        ]
        if not (self._inbox or expired):
            return 0.0
        self._finish_all()
        self._collect()
        now = started = self._clock()
        while now - started < seconds and self._inbox.queues:
            self._handle(self._inbox.take_message())
            now = self._clock()
        for target in expired:
            if target.last_heard < silent and target.peer not in self._inbox.queues:
                self.faults.expired_sequences += len(target.held.sequences)
                self.admission.forget(target)
        self._send_all(self.scheduler.replies())
        return now - started

    def discard_messages(self) -> None:
        """For while no forward can run."""
        if self.scheduler.mixed or self.scheduler.in_flight:
            self.drop_everything()
        self._collect()
        for peer in list(self._inbox.queues):
            self._inbox.discard(peer)

    def drop_everything(self) -> None:
        """Targets learn of it from their next ask, and send their sequences again."""
        self.scheduler.mixed = None  # Its sequences count tokens as computed that may not be, so all must go.
        self.scheduler.in_flight.clear()
        self._engine.abandon()
        if self._mixer:
            self._mixer.abandon()
        for target in self.targets.values():
            self._drop(target)

    def give_way(self) -> bool:
        """Frees something for the server's own requests. Returns false once nothing is held."""
        self._finish_all()
        return self.admission.give_way()

    def leave(self) -> None:
        self.leaving = True
        logger.info("SPECTRE drafter is leaving: targets were told to move their sequences")
        self._announce()

    def drain(self, is_drained: bool) -> None:
        """To targets a drained drafter is one that is leaving."""
        if is_drained != self.is_drained:
            self.is_drained = is_drained
            self._announce()

    @property
    def _is_away(self) -> bool:
        return self.leaving or self.is_drained

    def _prefill(self, batch: Batch) -> None:
        for target in self.targets.values():
            if batch.busy_seconds and target.greeted:
                self._send(target, Notice(busy=min(batch.busy_seconds, MAX_BUSY_SECONDS)))
        self._lone_steps += bool(batch.chunks)
        self._send_all(
            self.scheduler.update(batch, None, self._engine.prefill(batch.chunks) if batch.chunks else 0)
        )

    def _launch_mixed(self) -> None:
        """Unless a local batch has."""
        if (batch := self.scheduler.mixed) and self._mixer:
            if self._mixer.is_waiting:
                self._mixer.run_alone()
                self._lone_steps += 1
            else:
                self.scheduler.merged_steps += 1
            self.scheduler.mixed = None
            self.scheduler.in_flight.append(batch)

    def _finish_steps(self, lag: int = 0) -> None:
        while len(self.scheduler.in_flight) > lag:
            self._send_all(
                self.scheduler.update(self.scheduler.in_flight.popleft(), self._engine.read(), 0.0)
            )

    def _finish_all(self) -> None:
        """Before anything changes a job or a sequence."""
        self._launch_mixed()
        self._finish_steps()

    def _end_job(self, target: Target) -> None:
        if target.job:
            self._send(target, self.scheduler.end_job(target, is_cut_short=True))

    def _announce(self) -> None:
        for target in self.targets.values():
            self._welcome(target)
        if self._is_away:
            self.drop_everything()

    def _collect(self) -> None:
        """A target that has gone is forgotten at once, however many messages wait."""
        self._inbox.collect()
        self.faults.dropped_messages = self._inbox.dropped
        for peer in self._inbox.take_departed():
            if target := self.targets.get(peer):
                self._drop(target)
                self._set_translator(target, None)
                del self.targets[peer]
                if target.greeted:
                    logger.info("SPECTRE target %d disconnected", peer)

    def _drop(self, target: Target) -> None:
        self._end_job(target)
        self.admission.forget(target)

    def _handle(self, event: Event) -> None:
        if (target := self.targets.get(event.peer)) is None:
            target = self.targets[event.peer] = Target(event.peer, event.arrived)
        try:
            message = (self._foreign_decoder if target.translator else self._decoder).decode(event.payload)
        except protocol.RemoteError as error:
            self.faults.bad_messages += 1
            if isinstance(error, protocol.VersionError) and not target.greeted and target.complaint is None:
                self._complain(target, f"it speaks {error}; install the same SPECTRE release on both")
                self._welcome(target)
            return
        target.last_heard = event.arrived
        if isinstance(message, Hello):
            self._take_hello(target, message)
        elif isinstance(message, Page) and target.translator:
            self._take_page(target, target.translator.translation, message)
        elif isinstance(message, Ask) and target.greeted:
            self._take_ask(target, message)
        else:
            self.faults.bad_messages += 1

    def _take_hello(self, target: Target, hello: Hello) -> None:
        if hello.tokenizer != (target.translator.tokenizer if target.translator else self._tokenizer):
            self._drop(target)
            self._set_translator(target, None if hello.tokenizer == self._tokenizer else hello)
            target.greeted = False
        translation = target.translator and target.translator.translation
        if translation and translation.wants is not None:
            target.complaint = None
        elif translation and not translation.shares_enough:
            shares = f"they share {translation.share:.1%} of their tokens, and need {LEAST_SHARE:.0%}"
            self._complain(target, f"its tokenizer differs too much from this model's: {shares}")
        else:
            if not target.greeted:
                logger.info("SPECTRE target %d connected", target.peer)
            target.greeted, target.complaint, target.round = True, None, max(target.round, hello.round)
            with self.cache.pool.batch():
                self.admission.finish(target, target.held.sequences.keys() - hello.sequences)
                if hello.flushes > target.flushes:
                    target.flushes = hello.flushes
                    self.cache.flush(target.held)
        self._welcome(target)

    def _set_translator(self, target: Target, hello: Hello | None) -> None:
        if target.translator and target.translator.translation.shares_enough:
            self.cache.pool.set_guide(target.peer, None)
        target.translator = None
        if hello:
            translation = Translation(self._speller, hello.tokens)
            target.translator = Translator(hello.tokenizer, translation, target.peer, self.cache, target.held)

    def _take_page(self, target: Target, translation: Translation, page: Page) -> None:
        """One that is out of turn will be sent again."""
        if page.first == translation.wants:
            translation.add(page.tokens)
            if translation.shares_enough:
                self.cache.pool.set_guide(target.peer, Guide(translation.heads, translation.target_ids))
                share = 100 * translation.share
                logger.info(
                    "SPECTRE target %d has another tokenizer, with %.0f%% in common", target.peer, share
                )

    def _take_ask(self, target: Target, ask: Ask) -> None:
        if ask.round <= target.round or self._is_away:
            self.faults.stale_asks += 1
            return
        target.round = ask.round
        if ask.depth:
            self._end_job(target)
        with self.cache.pool.batch():
            ask, starts, notice = self._admit(target, ask)
        self.faults.refused_sequences += len(notice.refused)
        if notice.prefilling or notice.missing or notice.refused or notice.reserved or notice.overlong:
            self._send(target, notice)
        if ask.depth:
            self.scheduler.start_job(target, ask, starts)

    def _admit(self, target: Target, ask: Ask) -> tuple[Ask, dict[Sequence, int], Notice]:
        """Also returns the ask, in this model's tokens."""
        if (translator := target.translator) is None:
            return ask, *self.admission.admit(target, ask)
        translated = translator.inward(ask)
        starts, notice = self.admission.admit(target, translated.ask)
        return translated.ask, starts, translator.settle(translated, notice)

    def _welcome(self, target: Target) -> None:
        limits, translator = self.cache.limits, target.translator
        welcome = Welcome(
            self._tokenizer,
            self._vocab_size,
            limits.length,
            self.cache.occupancy,
            self.scheduler.valve.native_load,
            self._is_away,
            limits.step_rows,
            self.replicas,
            translator.translation.wants if translator else None,
            RELEASE,
        )
        if translator and target.greeted:
            welcome = replace(welcome, tokenizer=translator.tokenizer, vocab_size=_ANY_ID)
        self._send(target, welcome)

    def _complain(self, target: Target, complaint: str) -> None:
        if complaint != target.complaint:
            target.complaint = complaint
            logger.warning("SPECTRE target %d refused: %s", target.peer, complaint)

    def _send_all(self, messages: list[tuple[Target, protocol.Message]]) -> None:
        for target, message in messages:
            self._send(target, message)

    def _send(self, target: Target, message: protocol.Message) -> None:
        if isinstance(message, Reply):
            self.faults.superseded_asks += message.superseded
            message = target.translator.outward(message) if target.translator else message
        self._link.send(target.peer, protocol.encode(message))
