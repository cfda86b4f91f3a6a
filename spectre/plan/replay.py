"""Serves transcripts with the real policy, on a virtual clock."""

import itertools
import random
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from spectre.draft.engine import Limits
from spectre.settings import Settings
from spectre.sim.machine import Curve, Machine
from spectre.sim.pair import join_pair
from spectre.sim.transcripts import Transcripts

_LINK_SECONDS = 1e-4
_WARM_UP_ROUNDS = 100
# So that each reply is replayed in several batches, and a large batch still has rounds to average over.
_REPLAYS, _FEWEST_ROUNDS, _MOST_TOKENS = 3, 200, 12_000


class Served(NamedTuple):
    seconds: float  # of decoding a token
    accepted_length: float
    drafter_duty: float  # the share of the time that the drafter works


class Replay:
    """Without `limits` there is no drafter."""

    def __init__(
        self,
        script: Transcripts,
        machine: Machine,
        prefill: Curve,
        limits: Limits | None,
        batch: int,
        on_round: Callable[[], None],
    ) -> None:
        settings = Settings("target", context_keep=1)
        self._target = join_pair(settings, machine.widths[-1], machine, script, _LINK_SECONDS, limits)
        self._prefill, self._batch, self._on_round = prefill, batch, on_round
        shuffler, texts = random.Random(0), script.renamed
        self._queue = itertools.chain.from_iterable(
            shuffler.sample(texts, len(texts)) for _ in itertools.count()
        )
        self._wanted_tokens = min(_REPLAYS * sum(len(each.reply) - 1 for each in texts), _MOST_TOKENS)

    def sustained(self) -> Served:
        """Each user sends a request as soon as one ends."""
        target = self._target
        # As in a server that has run for long, the requests are at every stage of their replies.
        for index in range(self._batch):
            self._admit(index / self._batch)
        for _ in range(_WARM_UP_ROUNDS):
            self._run_full_round()
        totals = target.coordinator.totals
        before, rounds, seconds = totals.committed_tokens, 0, 0.0
        while rounds < _FEWEST_ROUNDS or totals.committed_tokens - before < self._wanted_tokens:
            rounds, seconds = rounds + 1, seconds + self._run_full_round()
        tokens = totals.committed_tokens - before
        busy = sum(drafter.service.scheduler.busy_seconds for drafter in target.network.drafters)
        return Served(seconds / tokens, tokens / (rounds * self._batch), min(1.0, busy / target.now))

    def gain_in_trials(self, plain_step: Callable[[int], float]) -> float:
        """The median over batches that start together, each of which lasts as long as its slowest request."""
        self._drain()
        gains, tokens = [], 0
        while tokens < self._wanted_tokens:
            steps = [self._admit() - 1 for _ in range(self._batch)]
            plain = sum(plain_step(sum(left > step for left in steps)) for step in range(max(steps)))
            gains.append(plain / self._drain())
            tokens += sum(steps)
        return median(gains)

    def _admit(self, share_written: float = 0.0) -> int:
        """Returns how many tokens the request is to get."""
        transcript = next(self._queue)
        written = int(share_written * (len(transcript.reply) - 1))
        prompt, count = transcript.prompt + transcript.reply[:written], len(transcript.reply) - written
        self._target.submit([prompt], count, self._prefill(len(prompt)))
        return count

    def _run_full_round(self) -> float:
        while len(self._target.running) < self._batch:
            self._admit()
        return self._run_round()

    def _drain(self) -> float:
        seconds = 0.0
        while self._target.running:
            seconds += self._run_round()
        return seconds

    def _run_round(self) -> float:
        began = self._target.now
        self._target.run_round()
        self._on_round()
        return self._target.now - began
