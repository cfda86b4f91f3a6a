"""A target on the virtual clock. It drives the drafters' clocks on."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from spectre.link.events import Event, EventKind
from spectre.settings import Settings
from spectre.sim.drafter import DrafterNode
from spectre.sim.network import TOKENIZER, Network, Node
from spectre.target.coordinator import Coordinator, Round
from spectre.target.sequence import Sequence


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
