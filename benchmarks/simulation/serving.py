"""A saturated target on a card of its own: as soon as a request ends, the next one is prefilled."""

from __future__ import annotations

import bisect
import random
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.simulation.data_sheet import Model, machine_at
from benchmarks.simulation.replay import build_pair
from benchmarks.simulation.traces import Trace
from spectre.bench.systems import System
from spectre.sim.machine import HostTime

_LINK_SECONDS = 5e-5
_WARM_UP_ROUNDS = 100


@dataclass(frozen=True)
class Serving:
    target: Model
    drafter: Model
    host: HostTime
    users: int
    prompt: int  # tokens, as is `reply`
    reply: int
    counts_prefill: bool = True  # in the throughput. It takes its time on the clock either way.
    context_keep: float = 1.0

    @property
    def batch(self) -> int:
        """The requests whose KV fits. The other users wait."""
        return min(self.users, self.target.kv_tokens // (self.prompt + self.reply))

    @property
    def prefill_seconds(self) -> float:
        return self.target.prefill(self.prompt, self.prompt)

    def throughput(self, decode_rate: float) -> float:
        """Output tokens a second, of a system that decodes at this rate between prefills."""
        return 1 / (1 / decode_rate + self.counts_prefill * self.prefill_seconds / self.reply)

    def plain_throughput(self) -> float:
        """In closed form, so that a fit needs no run."""
        machine = machine_at(self.target, self.drafter, self.host, self.prompt + self.reply / 2)
        return self.throughput(self.batch / machine.plain_step(self.batch))

    def fitted_to(self, plain_throughput: float) -> Serving:
        """With the length of prompt at which plain decoding has that throughput."""
        prompts = range(1, self.target.kv_tokens - self.reply)
        index = bisect.bisect(
            prompts, -plain_throughput, key=lambda prompt: -replace(self, prompt=prompt).plain_throughput()
        )
        if not 0 < index < len(prompts):
            raise ValueError(f"no length of prompt gives {plain_throughput} tokens a second")
        return replace(self, prompt=prompts[index])

    def simulate(self, system: System, trace: Trace, rounds: int) -> tuple[float, float]:
        """The throughput and the accepted length, with the real policy."""
        costs = partial(machine_at, self.target, self.drafter, self.host)
        target = build_pair(system, costs, trace, _LINK_SECONDS, self.context_keep)
        starts, totals = random.Random(0), target.coordinator.totals

        def admit(written: int = 0) -> None:
            prompt = trace.prompt(starts.randrange(len(trace.ranks)), self.prompt + written)
            target.submit([prompt], self.reply - written, self.prefill_seconds)

        def decode(count: int) -> float:
            seconds = 0.0
            for _ in range(count):
                while len(target.running) < self.batch:
                    admit()
                began = target.now
                target.run_round()
                seconds += target.now - began
            return seconds

        # As in a server that has run for long, the requests are at every stage of their replies.
        for index in range(self.batch):
            admit(index * (self.reply - 1) // self.batch)
        decode(_WARM_UP_ROUNDS)
        before = totals.committed_tokens
        seconds = decode(rounds)
        tokens = totals.committed_tokens - before
        return self.throughput(tokens / seconds), tokens / (rounds * self.batch)
