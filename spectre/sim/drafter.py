"""A drafter on the virtual clock."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spectre.draft.engine import Chunk, Feeds, Limits, Step, Timing
from spectre.draft.service import Service
from spectre.draft.tuning import TOP_TOKENS
from spectre.link.vocabulary import Vocabulary
from spectre.settings import Settings
from spectre.sim.network import VOCABULARY, Network, Node


@dataclass
class LocalRequests:
    """A drafter's own users, who need so many batches. A decode takes `seconds`."""

    batches: int
    seconds: float
    rows: int = 1  # in each decode
    token_seconds: float = 0.0  # that a prompt token, or a row of ours, adds to a batch
    prompt_every: int = 0  # After so many decodes, another prompt waits.
    prompt_tokens: int = 1
    waits: list[float] = field(default_factory=list)  # of each batch, for the turn of draft work before it
    chunks: list[tuple[int, int]] = field(default_factory=list)  # (decodes that went first, tokens)


class SimulatedEngine(ABC):
    """Queues steps as a GPU does, or runs each at once if its node is `interruptible`."""

    def __init__(self, node: DrafterNode) -> None:
        self.node = node
        self._unread: deque[tuple[Step, float]] = deque()  # with the time at which each ends
        self._last_tokens: list[list[int]] = []

    @abstractmethod
    def _forward(self, feeds: Feeds, top: int) -> Step: ...

    @property
    def lag(self) -> int:
        return int(not self.node.interruptible)

    def launch(self, feeds: Feeds, top: int) -> None:
        step = self.compute(feeds, top)
        end = max(self.node.now, self._unread[-1][1] if self._unread else 0.0) + step.seconds
        self.queue(step, end)
        if not self.lag:
            self.node.now = end

    def compute(self, feeds: Feeds, top: int) -> Step:
        last = self._last_tokens
        tokens = [t if t >= 0 else last[~t // TOP_TOKENS][~t % TOP_TOKENS] for t in feeds.tokens]
        step = self._forward(feeds._replace(tokens=tokens), top) if tokens else Step([], np.empty(0), 0.0)
        self._last_tokens = step.tokens
        return step

    def queue(self, step: Step, end: float) -> None:
        self._unread.append((step, end))

    def read(self) -> Step:
        step, end = self._unread.popleft()
        self.node.now = max(self.node.now, end)
        return step

    def abandon(self) -> None:
        self._unread.clear()


class SimulatedMixer:
    """Runs the local batches. A mixed step takes the time of the batch and of its extra rows."""

    def __init__(self, node: DrafterNode) -> None:
        self._node = node
        self._timings: list[Timing] = []
        self._decoded = self._held = self._prefilled = self._limit = 0
        self.spare_tokens = 0
        self._step: tuple[Feeds, int, list[Chunk]] | None = None
        self.decodes = self.prefills = self.is_mid_prompt = False

    def foresee(self, local: LocalRequests | None, step_rows: int) -> None:
        self.decodes = bool(local and local.batches)
        self.spare_tokens = max(0, step_rows - local.rows) if local else 0
        self.prefills = bool(local and 0 < local.prompt_every <= self._decoded)
        self.is_mid_prompt = self._prefilled > 0

    def run_batch(self, local: LocalRequests, holds_prefill: bool) -> None:
        local.batches -= 1
        tokens = rows = 0
        if self.prefills and not holds_prefill:
            tokens = self._take_chunk(local)
        else:
            self._decoded, self._held = self._decoded + 1, self._held + self.prefills
        if self._step and not tokens:
            rows, seconds = self._run_step(local.seconds, local.token_seconds)
        else:
            seconds = local.seconds + local.token_seconds * tokens
            self._node.now += seconds
        self._timings.append(Timing(tokens, rows, seconds))

    def take_timings(self) -> list[Timing]:
        timings, self._timings = self._timings, []
        return timings

    def limit_prefill(self, tokens: int) -> None:
        self._limit = tokens

    @property
    def is_waiting(self) -> bool:
        return self._step is not None

    def add_step(self, feeds: Feeds, top: int, chunks: list[Chunk]) -> None:
        self._step = feeds, top, chunks

    def run_alone(self) -> None:
        self._run_step(0.0, 0.0)

    def abandon(self) -> None:
        self._step = None

    def _take_chunk(self, local: LocalRequests) -> int:
        tokens = min(local.prompt_tokens - self._prefilled, self._limit or local.prompt_tokens)
        local.chunks.append((self._held, tokens))
        self._held, self._prefilled = 0, (self._prefilled + tokens) % local.prompt_tokens
        if not self._prefilled:
            self._decoded = 0
        return tokens

    def _run_step(self, seconds: float, token_seconds: float) -> tuple[int, float]:
        assert self._step
        node, (feeds, top, chunks), self._step = self._node, self._step, None
        began, step = node.now, node.engine.compute(feeds, top)
        alone = max(step.seconds, node.engine.prefill(chunks) if chunks else 0.0)
        count = len(feeds.rows) + sum(len(tokens) for _, _, tokens in chunks)
        seconds = max(alone, seconds + token_seconds * count)
        node.now = began + seconds
        node.engine.queue(step._replace(seconds=seconds), node.now)
        return count, seconds


class DrafterNode(Node):
    """The server's loop: a turn of draft work, then a local batch, which may be mixed."""

    def __init__(
        self,
        network: Network,
        make_engine: Callable[[DrafterNode], Any],
        limits: Limits,
        vocabulary: Vocabulary = VOCABULARY,
        vocab_size: int | None = None,
    ) -> None:
        super().__init__(network)
        network.drafters.append(self)
        self.engine = make_engine(self)
        self._mixer, vocab_size = SimulatedMixer(self), vocab_size or network.vocab_size
        self.service = Service(
            Settings("draft"), self.engine, limits, self, self.clock, vocabulary, vocab_size, self._mixer
        )
        self.paused = False
        self.interruptible = True
        self.local: LocalRequests | None = None
        self._pass: Iterator[bool] | None = None

    def next_time(self) -> float:
        if self.paused:
            return float("inf")
        if self._pass or self.service.scheduler.has_work or (self.local and self.local.batches):
            return self.now
        return max(self.now, self.inbox[0][0]) if self.inbox else float("inf")

    def act(self) -> None:
        """Runs to the next pause."""
        self.now = self.next_time()
        self._pass = self._pass or self._run_loop_once()
        if not next(self._pass, False):
            self._pass = None

    def _run_loop_once(self) -> Iterator[bool]:
        local, began = self.local, self.now
        # With no users of its own to simulate, the valve stays as it was set.
        present = local.batches > 0 if local else not self.service.scheduler.valve.is_idle
        scheduler = self.service.scheduler
        self._mixer.foresee(local, self.service.cache.limits.step_rows)
        for _ in self.service.turn(present):
            yield True
        if local and present:
            local.waits.append(self.now - began)
            self._mixer.run_batch(local, scheduler.valve.holds_prefill)
