"""A drafter on the virtual clock."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from spectre.draft.engine import Engine, Feeds, Limits, Step, Timing
from spectre.draft.service import Service
from spectre.link.vocabulary import Vocabulary
from spectre.settings import MAX_WIDTH, Settings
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


class SimulatedMixer:
    """Runs the local batches. A mixed step takes the time of the batch and of its extra rows."""

    def __init__(self, node: DrafterNode) -> None:
        self._node = node
        self._timings: list[Timing] = []
        self._decoded = self._held = self._prefilled = self._limit = 0
        self.spare_tokens = self.steps_run = 0
        self.decodes = self.prefills = self.is_mid_prompt = False
        self.abandon()

    def foresee(self, local: LocalRequests | None, step_rows: int) -> None:
        self.decodes = bool(local and local.batches)
        self.spare_tokens = max(0, step_rows - local.rows) if local else 0
        self.prefills = bool(local and 0 < local.prompt_every <= self._decoded)
        self.is_mid_prompt = self._prefilled > 0

    def run_batch(self, local: LocalRequests, is_mixed: bool, holds_prefill: bool) -> None:
        local.batches -= 1
        tokens = rows = 0
        if self.prefills and not holds_prefill:
            tokens = self._take_chunk(local)
        else:
            self._decoded, self._held = self._decoded + 1, self._held + self.prefills
        if is_mixed and not tokens:
            rows, seconds = self._run_step(local.seconds, local.token_seconds)
            self.steps_run += 1
        else:
            seconds = local.seconds + local.token_seconds * tokens
            self._node.now += seconds
        self._timings.append(Timing(tokens, rows, seconds))

    def take_timings(self) -> list[Timing]:
        timings, self._timings = self._timings, []
        return timings

    def limit_prefill(self, tokens: int) -> None:
        self._limit = tokens

    def add_chain(
        self, feeds: Feeds, top: int, lanes: list[int], chunks: list[tuple[int, int, list[int]]]
    ) -> None:
        self._next, self.steps_run = (feeds, top, lanes, chunks), 0
        self._steps: list[Step] = []

    def finish_chain(self) -> list[Step]:
        if not self._steps:
            self._run_step(0.0, 0.0)
        return self._steps

    def abandon(self) -> None:
        self.add_chain(Feeds([], [], []), 0, [], [])

    def _take_chunk(self, local: LocalRequests) -> int:
        tokens = min(local.prompt_tokens - self._prefilled, self._limit or local.prompt_tokens)
        local.chunks.append((self._held, tokens))
        self._held, self._prefilled = 0, (self._prefilled + tokens) % local.prompt_tokens
        if not self._prefilled:
            self._decoded = 0
        return tokens

    def _run_step(self, seconds: float, token_seconds: float) -> tuple[int, float]:
        node, (feeds, top, lanes, chunks) = self._node, self._next
        began, step = node.now, Step([], [], [], [], 0.0)
        if feeds.rows:
            (step,) = node.engine.decode(feeds, top, lanes, lambda _: False)
        alone = max(step.seconds, node.engine.prefill(chunks) if chunks else 0.0)
        count = len(feeds.rows) + sum(len(tokens) for _, _, tokens in chunks)
        seconds = max(alone, seconds + token_seconds * count)
        self._steps.append(step._replace(seconds=seconds))
        node.now = began + seconds
        rows, positions, tokens = ([of[lane] for lane in lanes] for of in (*feeds[:2], step.best))
        feeds = Feeds(rows, [position + 1 for position in positions], tokens)
        self._next = feeds, 0, list(range(len(lanes))), []
        return count, seconds


class DrafterNode(Node):
    """The server's loop: a turn of draft work, then a local batch, which may be mixed."""

    def __init__(
        self,
        network: Network,
        make_engine: Callable[[DrafterNode], Engine],
        limits: Limits,
        vocabulary: Vocabulary = VOCABULARY,
        vocab_size: int | None = None,
    ) -> None:
        super().__init__(network)
        network.drafters.append(self)
        self.engine: Any = make_engine(self)
        self._mixer, vocab_size = SimulatedMixer(self), vocab_size or network.vocab_size
        self.service = Service(
            Settings("draft"), self.engine, limits, self, self.clock, vocabulary, vocab_size, self._mixer
        )
        self.paused = False
        self.interruptible = True
        self.local: LocalRequests | None = None
        self._pass: Iterator[bool] | None = None
        self._is_next: Callable[[], bool] | None = None

    def next_time(self) -> float:
        if self.paused:
            return float("inf")
        if self._pass or self.service.turns.has_work or (self.local and self.local.batches):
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
        local, began = self.local, self.now
        # With no users of its own to simulate, the valve stays as it was set.
        present = local.batches > 0 if local else not self.service.turns.valve.is_idle
        turns = self.service.turns
        self._mixer.foresee(local, self.service.cache.limits.step_rows)
        for _ in self.service.turn(present):
            yield True
        if local and present:
            local.waits.append(self.now - began)
            self._mixer.run_batch(local, bool(turns.mixed), turns.valve.holds_prefill)
