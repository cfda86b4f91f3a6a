"""A drafter on the virtual clock."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from spectre.draft.engine import Engine, Feeds, Limits, Step
from spectre.draft.service import Service
from spectre.settings import MAX_WIDTH, Settings
from spectre.sim.network import TOKENIZER, Network, Node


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
        if self._pass or self.service.turns.has_work or (self.native and self.native.batches):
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
        present = native.batches > 0 if native else not self.service.turns.valve.is_idle
        for _ in self.service.turn(present):
            yield True
        if native and present:
            native.waits.append(self.now - began)
            native.batches -= 1
            self.now += native.seconds
