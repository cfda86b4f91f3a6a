"""Serves transcripts with the real policy, on a virtual clock."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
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
    pace: float  # the seconds that a user waits for a token
    paces: dict[int, float]  # the same, by transcript
    accepted_length: float
    width: float  # of the mean verify
    duty: float  # the share of the time that the drafter works


class Replay:
    """Without `limits` there is no drafter. A verify takes `slowdown` times as long while one works."""

    def __init__(
        self, script: Transcripts, machine: Machine, limits: Limits | None, prefill: Curve, slowdown: float
    ) -> None:
        slowed = replace(machine, verify=lambda *shape: machine.verify(*shape) * slowdown**self._duty)
        settings = Settings("target", context_keep=1)
        self._target = join_pair(settings, machine.widths[-1], slowed, script, _LINK_SECONDS, limits)
        self._script, self._prefill, self._duty = script, prefill, 0.0
        shuffler, texts = random.Random(0), script.renamed
        self._queue = (text for _ in itertools.count() for text in shuffler.sample(texts, len(texts)))
        self._wanted_tokens = min(_REPLAYS * sum(len(each.reply) - 1 for each in texts), _MOST_TOKENS)

    def sustained(self, batch: int, on_round: Callable[[], None]) -> Served:
        """Each user sends a request as soon as one ends."""
        target, tokens, seconds, rows = self._target, Counter[int](), defaultdict[int, float](float), []
        # As in a server that has run for long, the requests are at every stage of their replies.
        for index in range(batch):
            self._admit(index / batch)
        for number in itertools.count(-_WARM_UP_ROUNDS):
            while len(target.running) < batch:
                self._admit()
            lengths, (elapsed, computed) = {r: len(r.tokens) for r in target.running}, self._run_round()
            on_round()
            if number < 0:
                continue
            rows.append(computed)
            for request, length in lengths.items():
                tokens[index := self._script.index_of(request.tokens[-1])] += len(request.tokens) - length
                seconds[index] += elapsed
            if number >= _FEWEST_ROUNDS and tokens.total() >= self._wanted_tokens:
                break
        pace, steps = sum(seconds.values()) / tokens.total(), len(rows) * batch
        paces = {index: seconds[index] / count for index, count in (+tokens).items()}
        return Served(pace, paces, tokens.total() / steps, sum(rows) / steps, self._duty)

    def gain_in_trials(self, batch: int, baseline: Curve) -> float:
        """The median over batches that start together, each of which lasts as long as its slowest request."""
        self._drain()
        gains, tokens = [], 0
        while tokens < self._wanted_tokens:
            steps = [self._admit() - 1 for _ in range(batch)]
            before = sum(baseline(sum(left > step for left in steps)) for step in range(max(steps)))
            gains.append(before / self._drain())
            tokens += sum(steps)
        return median(gains)

    def _admit(self, share_written: float = 0.0) -> int:
        """Returns how many tokens the request is to get."""
        transcript = next(self._queue)
        written = int(share_written * (len(transcript.reply) - 1))
        prompt, count = transcript.prompt + transcript.reply[:written], len(transcript.reply) - written
        self._target.submit([prompt], count, self._prefill(len(prompt)))
        return count

    def _drain(self) -> float:
        return sum(self._run_round()[0] for _ in iter(lambda: bool(self._target.running), False))

    def _run_round(self) -> tuple[float, int]:
        """Its seconds, and the tokens that it computed."""
        target, began, worked = self._target, self._target.now, self._drafters_seconds()
        tokens = target.run_round().shape.tokens
        duty = min((self._drafters_seconds() - worked) / (target.now - began), 1.0)
        self._duty += (duty - self._duty) / 16
        return target.now - began, tokens

    def _drafters_seconds(self) -> float:
        return sum(drafter.service.scheduler.busy_seconds for drafter in self._target.network.drafters)
