"""A pair on the virtual clock whose load, text, link and devices can change while it serves."""

import random
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from spectre.settings import Settings
from spectre.sim.drafter import DrafterNode
from spectre.sim.engine import ScriptedEngine
from spectre.sim.machine import CPU_WIDTHS, GPU_WIDTHS, Machine
from spectre.sim.network import Network, Wire
from spectre.sim.pair import LIMITS
from spectre.sim.target import TargetNode

VOCAB = 1_000_003

GPU = Machine(
    verify=lambda batch, width: ((18**3 + (0.11 * batch * width) ** 3) ** (1 / 3) + 0.06 * batch) / 1e3,
    step=lambda rows: (1.6 + 0.02 * rows) / 1e3,
    prefill=lambda tokens: (4 + 0.005 * tokens) / 1e3,
    widths=CPU_WIDTHS,
    interruptible=False,
    is_ragged=True,
)
PADDED = replace(GPU, widths=GPU_WIDTHS, is_ragged=False)


def _flat_to_eight(rows):
    return float(np.interp(rows, (4, 8, 10**4), (1.0, 1.24, 1410)))


CPU = Machine(
    verify=lambda batch, width: 0.2 * _flat_to_eight(batch * width) + 0.008 * max(batch - 4, 0),
    step=lambda rows: 0.022 * _flat_to_eight(rows),
    prefill=lambda tokens: 0.022 * _flat_to_eight(tokens),
    widths=CPU_WIDTHS,
    is_ragged=True,
)


@dataclass(frozen=True)
class Conditions:
    machine: Machine = GPU
    users: int = 8
    quality: float = 1.0  # The share of a good drafter's right guesses that are left. It states the same.
    drafter_slowdown: float = 1.0
    is_stalled: bool = False
    link: float = 1e-4  # seconds, each way
    interference: float = 0.0  # what a busy drafter adds to a verify
    noise: float = 0.05
    drift: float = 1.0  # of both devices
    first_run: float = 1.0  # of each shape of verify
    prompt: int = 100
    reply: int = 400
    kv_seconds: float = 0.0  # for each token that a verify reads
    draft_kv_seconds: float = 0.0  # and each that a draft step reads
    cut_quality: float = 1.0  # `quality`, when the drafter sees a cut prompt


class Serving:
    """Each user sends a request as soon as one ends. Lookup is on, but this text never repeats itself."""

    vocab_size = VOCAB

    def __init__(self, conditions, mode="auto", widest=8, seed=0, **settings):
        self.now, self._draws, self._shapes, self._work = conditions, random.Random(seed), set(), []
        self._network, machine = Network(VOCAB, Wire(conditions.link)), conditions.machine
        self.drafter = DrafterNode(self._network, lambda node: _Engine(node, self), LIMITS)
        self.drafter.interruptible = machine.interruptible
        widths = [w for w in machine.widths if w < widest] + [widest]

        def host(batch):
            return 0.0 if machine.interruptible else 0.001 + 2e-5 * batch

        settings = Settings("target", mode=mode, **settings)
        self.target = TargetNode(self._network, settings, widths, self, self._verify, machine.is_ragged, host)
        self._prompts = random.Random(seed)

    def change(self, conditions):
        self.now, self._network.wire.delay = conditions, conditions.link
        if self.drafter.paused and not conditions.is_stalled:
            self.drafter.now = self.target.now
        self.drafter.paused = conditions.is_stalled
        while len(self.target.running) > conditions.users:
            self.target.coordinator.close(self.target.running.pop())

    def gain(self, rounds=0, tokens=0):
        """Over plain decoding, in so many rounds or tokens for each user. Prefills do not count."""
        target, now, seconds, plain = self.target, self.now, 0.0, 0.0
        totals, noise = target.coordinator.totals, np.exp(now.noise**2 / 2)
        while rounds > 0 or tokens > 0:
            self.admit()
            began, committed, reading = target.now, totals.committed_tokens, self._reading()
            target.run_round()
            gained = (totals.committed_tokens - committed) / now.users
            seconds += target.now - began
            plain += gained * (now.machine.plain_step(now.users) + reading) * now.drift * noise
            rounds, tokens = rounds - 1, tokens - gained
        return plain / seconds

    def next_token(self, token, position):
        return (token * 48271 + 12345) % VOCAB

    def guesses(self, token, position, top):
        luck, stated = (token * 7919 % 1009) / 1009, 1 - 0.85 * ((token * 104729 % 997) / 997) ** 2
        right, now = self.next_token(token, position), self.now
        quality = now.cut_quality if position < now.prompt - 1 else now.quality
        share = quality * stated**0.6
        rank = 0 if luck < share else 1 if luck < share + 0.4 * (quality - share) else top
        tokens = [right if place == rank else (right + place + 1) % VOCAB for place in range(top)]
        return tokens, [stated, *[(1 - stated) / 2**place for place in range(1, top)]]

    def jitter(self):
        return self._draws.lognormvariate(0, self.now.noise) * self.now.drift

    def work(self, seconds):
        began = max(self.drafter.now, self._work[-1][1] if self._work else 0.0)
        self._work.append((began, began + seconds))
        return seconds

    def admit(self):
        target, now = self.target, self.now
        while (place := len(target.running)) < now.users:
            prompt = [self._prompts.randrange(VOCAB) for _ in range(now.prompt)]
            # Replies differ in length, so that they do not end together.
            count = round(now.reply * self._prompts.uniform(0.8, 1.2) * (1 + place) / now.users)
            target.submit([prompt], count + 2, now.machine.verify(1, now.prompt) * now.drift)

    def _reading(self):
        return self.now.kv_seconds * sum(len(request.tokens) for request in self.target.running)

    def _verify(self, batch, width):
        now, drafter, began = self.now, self.drafter, self.target.now
        seconds = (now.machine.verify(batch, width) + self._reading()) * self.jitter()
        if (batch, width) not in self._shapes:
            self._shapes.add((batch, width))
            seconds *= now.first_run
        ends = began + seconds
        while now.interference and drafter.next_time() <= ends:
            drafter.act()
        self._work = [span for span in self._work if span[1] > began]
        shared = sum(max(min(stop, ends) - max(start, began), 0) for start, stop in self._work)
        return seconds + now.interference * shared


class _Engine(ScriptedEngine):
    def __init__(self, node, serving):
        super().__init__(node, serving, serving.now.machine.step, serving.now.machine.prefill)
        self._serving = serving

    def _time_prefill(self, chunks):
        return self._slowed(super()._time_prefill(chunks))

    def _time_step(self, feeds):
        reading = self._serving.now.draft_kv_seconds * sum(feeds.positions)
        return self._slowed(super()._time_step(feeds) + reading)

    def _slowed(self, seconds):
        return self._serving.work(seconds * self._serving.now.drafter_slowdown * self._serving.jitter())


@cache
def best_fixed_gain(conditions, rounds):
    """Of plain decoding and of the paper's modes, at any width."""
    gains = [1.0]
    for mode in ("ordinary", "parallel") if conditions.quality and not conditions.is_stalled else ():
        for width in (2, 4, 8) if conditions.machine.is_ragged else (4, 8):
            serving = Serving(conditions, mode, width)
            serving.gain(rounds=20)
            gains.append(serving.gain(rounds=rounds))
    return max(gains)


def _table():
    gpu, cpu, slow = (
        Conditions(),
        Conditions(CPU, users=1, reply=80),
        Conditions(users=4, drafter_slowdown=15),
    )
    crowd, long = replace(gpu, users=192), replace(gpu, prompt=4000)
    stages = {
        "load that swings": [replace(gpu, users=2), crowd, replace(gpu, users=2), replace(gpu, users=48)],
        "a drafter that stalls": [gpu, replace(gpu, is_stalled=True), gpu],
        "a drafter that slows": [replace(gpu, users=4), slow, replace(gpu, users=4)],
        "a drafter that is always wrong": [replace(gpu, quality=0.0), gpu],
        "text that turns unpredictable": [replace(gpu, users=48, quality=q) for q in (1.0, 0.05, 1.0)],
        "one user's text that turns unpredictable": [replace(gpu, users=1, quality=q) for q in (1, 0.05, 1)],
        "a 25 ms link": [replace(gpu, link=0.025), gpu, replace(gpu, link=0.025)],
        "servers that slow each other": [replace(gpu, users=48, interference=k) for k in (1.5, 0.0, 1.5)],
        "40% noise": [replace(gpu, noise=0.4)],
        "long contexts": [replace(gpu, users=64), replace(long, users=16, kv_seconds=1e-6)],
    }
    table = dict(stages)
    table |= {f"{name}, padded": [replace(c, machine=PADDED) for c in each] for name, each in stages.items()}
    return table | {
        "a CPU that drifts": [replace(cpu, first_run=1.6, drift=drift) for drift in (1.0, 1.4, 1.0)],
        "a CPU's load that swings": [replace(cpu, users=users) for users in (4, 16, 1, 4)],
        "a CPU's text that turns unpredictable": [replace(cpu, users=4, quality=q) for q in (1, 0.05, 1)],
        "CPUs that slow each other": [replace(cpu, users=4, interference=k) for k in (1.0, 0.0)],
        "a CPU with 40% noise": [replace(cpu, users=4, noise=0.4)],
        "a model that drafts for itself": [replace(cpu, users=4, drafter_slowdown=9, interference=0.3)],
    }


SCENARIOS = _table()
