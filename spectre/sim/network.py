"""Nodes joined in memory, each with a clock of its own."""

from __future__ import annotations

import heapq
import itertools
import random
from dataclasses import dataclass
from typing import Any

from spectre.link.events import Event, EventKind
from spectre.link.vocabulary import Vocabulary

TOKENIZER = "0123456789abcdef"
VOCABULARY = Vocabulary(TOKENIZER)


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
        self.drafters: list[Any] = []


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
