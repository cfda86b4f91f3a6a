"""Targets and drafters joined in memory. Each has its own clock, and a target drives the drafters' on."""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from spectre.draft.engine import Engine, Feeds, Step
from spectre.draft.sequences import Limits
from spectre.draft.service import Service
from spectre.settings import MAX_WIDTH, Settings
from spectre.target.coordinator import Coordinator, Round
from spectre.target.sequence import Sequence
from spectre.transport import Event, EventKind

TOKENIZER = "0123456789abcdef"


@dataclass
class Wire:
    delay: float = 0.0001
    jitter: float = 0.0  # reorders too
    loss: float = 0.0
    duplication: float = 0.0


class Network:
    def __init__(self, vocab_size: int, wire: Wire, seed: int = 0) -> None:
        self.vocab_size = vocab_size
        self.wire = wire
        self.random = random.Random(seed)
        self.order = itertools.count()
        self.nodes: list[Node] = []
        self.drafters: list[DrafterNode] = []


class Node:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.name = len(network.nodes)
        network.nodes.append(self)
        self.now = 0.0
        self.inbox: list[tuple[float, int, Event]] = []
        self.sent: list[bytes] = []

    def clock(self) -> float:
        return self.now

    def post(self, when: float, kind: EventKind, peer: int, payload: bytes = b"") -> None:
        heapq.heappush(self.inbox, (when, next(self.network.order), Event(kind, peer, payload, when)))

    def send(self, peer: int, payload: bytes) -> bool:
        wire, draw = self.network.wire, self.network.random.random
        self.sent.append(payload)
        for _ in range(1 + (draw() < wire.duplication)):
            if draw() >= wire.loss:
                when = self.now + wire.delay + wire.jitter * draw() ** 4
                self.network.nodes[peer].post(when, EventKind.MESSAGE, self.name, payload)
        return True

    def receive(self, timeout: float = 0.0) -> list[Event]:
        events = []
        while self.inbox and self.inbox[0][0] <= self.now:
            events.append(heapq.heappop(self.inbox)[2])
        return events


@dataclass
class NativeRequests:
    """A drafter's own users, who need so many batches of so many seconds each."""

    batches: int
    seconds: float
    waits: list[float] = field(default_factory=list)  # of each batch, for the turn of draft work before it


class DrafterNode(Node):
    """The server's loop: a turn of draft work, then a native batch. Forwards advance `now`."""

    def __init__(
        self,
        network: Network,
        make_engine: Callable[[DrafterNode], Engine],
        limits: Limits,
        tokenizer: str = TOKENIZER,
    ) -> None:
        super().__init__(network)
        network.drafters.append(self)
        self.engine: Any = make_engine(self)
        self.service = Service(
            Settings("draft"), self.engine, limits, self, self.clock, tokenizer, network.vocab_size
        )
        self.paused = False
        self.interruptible = True
        self.native: NativeRequests | None = None
        self._pass: Iterator[bool] | None = None
        self._is_next: Callable[[], bool] | None = None

    def next_time(self) -> float:
        if self.paused:
            return float("inf")
        if self._pass or self.service.has_work or (self.native and self.native.batches):
            return self.now
        return max(self.now, self.inbox[0][0]) if self.inbox else float("inf")

    def act(self, is_next: Callable[[], bool] | None = None) -> None:
        """Runs to the next pause. `is_next` says whether every other node has caught up with this one."""
        self.now, self._is_next = self.next_time(), is_next
        self._pass = self._pass or self._run_loop_once()
        if not next(self._pass, False):
            self._pass = None
        self._is_next = None

    def run_chain(
        self,
        forward: Callable[[Feeds, int], Step],
        feeds: Feeds,
        top: int,
        lanes: list[int],
        goes_on: Callable[[int], bool],
    ) -> list[Step]:
        """`Engine.decode`, for an engine whose `forward` computes one step."""
        steps = [forward(feeds, top)]
        rows, positions, tokens = ([of[lane] for lane in lanes] for of in (*feeds[:2], steps[0].best))
        while self._finish_launch(steps[-1]) and len(steps) < MAX_WIDTH and goes_on(len(steps)):
            positions = [position + 1 for position in positions]
            steps.append(forward(Feeds(rows, positions, tokens), 0))
            tokens = steps[-1].best
        if not self.interruptible:
            self.now += sum(step.seconds for step in steps)
        return steps

    def _finish_launch(self, step: Step) -> bool:
        """False if another node may yet send something that arrives by now. The chain then resumes later."""
        if not self.interruptible:
            return True
        self.now += step.seconds
        return self._is_next is None or self._is_next()

    def _run_loop_once(self) -> Iterator[bool]:
        native, began = self.native, self.now
        # With no users of its own to simulate, the valve stays as it was set.
        present = native.batches > 0 if native else not self.service.valve.is_idle
        for _ in self.service.turn(present):
            yield True
        if native and present:
            native.waits.append(self.now - began)
            native.batches -= 1
            self.now += native.seconds


class TargetNode(Node):
    """`model` maps the last three tokens to the next, and `verify` a batch and a width to seconds."""

    def __init__(
        self,
        network: Network,
        settings: Settings,
        widths: Iterable[int],
        model: Callable[[list[int]], int],
        verify: Callable[[int, int], float],
    ) -> None:
        super().__init__(network)
        self.coordinator = Coordinator(settings, widths, self, self.clock, TOKENIZER, network.vocab_size)
        self._model = model
        self._verify = verify
        self.running: list[Sequence] = []
        self.widths: list[int] = []
        for drafter in network.drafters:
            self.coordinator.fleet.add(drafter.name, f"drafter-{drafter.name}")
            self.post(self.now, EventKind.UP, drafter.name)
        self.idle(0.1)

    def receive(self, timeout: float = 0.0) -> list[Event]:
        deadline = self.now + timeout
        while drafter := self._next_drafter(deadline):
            drafter.act(lambda: self._next_drafter(deadline) is drafter)
        self.now = self._wake_time(deadline)
        return super().receive()

    def _wake_time(self, deadline: float) -> float:
        return min(deadline, max(self.now, self.inbox[0][0])) if self.inbox else deadline

    def _next_drafter(self, deadline: float) -> DrafterNode | None:
        """The earliest drafter, if it has something to do before this target wakes."""
        drafter = min(self.network.drafters, key=DrafterNode.next_time, default=None)
        return drafter if drafter and drafter.next_time() <= self._wake_time(deadline) else None

    def idle(self, seconds: float) -> None:
        for _ in range(20):
            self.now += seconds / 20
            self.coordinator.tend()

    def submit(self, prompts: list[list[int]], count: int, prefill_seconds: float) -> list[Sequence]:
        sequences = [Sequence(list(prompt), count) for prompt in prompts]
        self.coordinator.introduce(sequences)
        self.now += prefill_seconds
        for sequence in sequences:
            sequence.tokens.append(self._model(sequence.tokens[-3:]))
        self.running += sequences
        return sequences

    def run_round(self) -> Round:
        coordinator = self.coordinator
        coordinator.begin(len(self.running))
        round_ = coordinator.prepare(list(self.running))
        samples = []
        for sequence, drafts in zip(self.running, round_.drafts, strict=True):
            if len(drafts) >= round_.width:
                raise RuntimeError("a candidate does not fit the verify")
            context = sequence.tokens[-3:]
            sampled = [self._model(context)]
            while len(sampled) <= len(drafts) and sampled[-1] == drafts[len(sampled) - 1]:
                sampled.append(self._model(context + sampled))
            samples.append(sampled)
        seconds = self._verify(len(self.running), round_.width)
        self.now += seconds
        self.widths.append(round_.width)
        coordinator.commit(round_, samples, list(map(len, samples)), seconds)
        for sequence in [s for s in self.running if len(s.tokens) >= s.max_length]:
            self.running.remove(sequence)
            coordinator.close(sequence)
        return round_
