"""A target on the virtual clock. It drives the drafters' clocks on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from spectre.link.events import Event, EventKind
from spectre.link.vocabulary import Vocabulary
from spectre.policy.values import Layout
from spectre.settings import MAX_WIDTH, Settings
from spectre.sim.drafter import DrafterNode
from spectre.sim.network import VOCABULARY, Network, Node
from spectre.sim.script import Script
from spectre.target.coordinator import Coordinator
from spectre.target.fleet import Fleet
from spectre.target.requests import Request
from spectre.target.round import Proposal, VerifyResult


class TargetNode(Node):
    """`model` is a script, or maps the last three tokens to the next.

    `verify` maps a batch and its mean width to seconds. `host` maps a batch to the host's seconds a round,
    which overlap hides unless the round asks for drafts.
    """

    def __init__(
        self,
        network: Network,
        settings: Settings,
        widths: Iterable[int],
        model: Callable[[list[int]], int] | Script,
        verify: Callable[[int, float], float],
        is_ragged: bool = False,
        host: Callable[[int], float] = lambda batch: 0.0,
        vocabulary: Vocabulary = VOCABULARY,
        token_buckets: Sequence[int] = (),
    ) -> None:
        super().__init__(network)
        fleet = Fleet(self, self.clock, vocabulary, network.vocab_size)
        self.coordinator = Coordinator(
            settings, Layout(sorted({1, *widths}), is_ragged, token_buckets), fleet
        )
        self._model = model
        self._verify = verify
        self._host = host
        self.running: list[Request] = []
        self.widest = MAX_WIDTH  # that it can verify just now
        self.trees: Callable[[int], tuple[int, ...]] = lambda batch: ()
        self.tree_seconds = 0.0
        self.widths: list[int] = []
        self._in_flight: tuple[Proposal, list[list[int]], list[int], float, float] | None = None
        self._uncounted: VerifyResult | None = None
        for drafter in network.drafters:
            self.coordinator.fleet.add(drafter.name, f"drafter-{drafter.name}")
            self.post(self.now, EventKind.UP, drafter.name)
        self.idle(0.1)

    def receive(self, timeout: float = 0.0) -> list[Event]:
        deadline = self.now + timeout
        while drafter := self._next_drafter(deadline):
            drafter.act()
        self.now = self._wake_time(deadline)
        return super().receive()

    def _wake_time(self, deadline: float) -> float:
        return min(deadline, max(self.now, self.inbox[0][0])) if self.inbox else deadline

    def _next_drafter(self, deadline: float) -> DrafterNode | None:
        """The earliest drafter, if it has something to do before this target wakes."""
        drafter = min(self.network.drafters, key=DrafterNode.next_time, default=None)
        return drafter if drafter and drafter.next_time() <= self._wake_time(deadline) else None

    def idle(self, seconds: float) -> None:
        self.catch_up(0)
        for _ in range(20):
            self.now += seconds / 20
            self.coordinator.fleet.tend()

    def submit(self, prompts: list[list[int]], count: int, prefill_seconds: float) -> list[Request]:
        requests = [self.coordinator.requests.open(None, list(prompt), count) for prompt in prompts]
        return self.prefill(requests, prefill_seconds)

    def prefill(self, requests: list[Request], seconds: float) -> list[Request]:
        self.coordinator.introduce(requests)
        self.now += seconds
        self.coordinator.count_prefill(seconds)
        self.coordinator.requests.start(requests, [self._token_after(request, []) for request in requests])
        self.running += requests
        return requests

    def run_round(self) -> Proposal:
        """As under overlap, its tokens stay in flight until the next round, unless it ends a request."""
        batch = len(self.running)
        proposal = self.coordinator.propose(
            list(self.running), self._advance, self.widest, trees=self.trees(batch)
        )
        self.catch_up(0)  # The next verify needs the tokens of the last, which a device has without the host.
        samples = self._sample(proposal)
        parts = (
            self._verify(batch, proposal.shape.tokens / batch) + self.tree_seconds * proposal.is_tree,
            self._host(batch),
        )
        # As on a server, a round of width 1 stands for plain decoding, and is priced as if it had overlapped.
        seconds = sum(parts) if proposal.width > 1 else max(parts)
        exposed = sum(parts) - seconds if proposal.shape.is_synchronous else 0.0
        self.now += seconds + exposed
        self.widths.append(proposal.width)
        self._in_flight = proposal, samples, list(map(len, samples)), seconds, exposed
        pairs = zip(proposal.requests, samples, strict=True)
        if ended := [r for r, new in pairs if len(r.tokens) + len(new) >= r.max_length and not r.skip_reason]:
            self.catch_up(0)
            for request in ended:
                self.running.remove(request)
                self.coordinator.close(request)
        return proposal

    def catch_up(self, lag: int) -> None:
        self._advance(lag)
        if result := self._uncounted:
            self._uncounted = None
            self.coordinator.count(result, result.counts)

    def _advance(self, lag: int) -> None:
        if self._in_flight and not lag:
            done, self._in_flight = self._in_flight, None
            self._uncounted = self.coordinator.advance(*done)

    def _sample(self, proposal: Proposal) -> list[list[int]]:
        samples = []
        for request, draft in zip(proposal.requests, proposal.drafts, strict=True):
            if len(draft.tokens) >= proposal.width or (draft.parents and not proposal.is_tree):
                raise RuntimeError("a draft does not fit the verify")
            sampled, column = [self._token_after(request, [])], 0
            for place, token in enumerate(draft.tokens):
                if token == sampled[-1] and column == (draft.parents[place] if draft.parents else place):
                    sampled.append(self._token_after(request, sampled))
                    column = place + 1
            samples.append(sampled)
        return samples

    def _token_after(self, request: Request, sampled: list[int]) -> int:
        context = request.tokens[-3:] + sampled
        if callable(self._model):
            return self._model(context)
        return self._model.next_token(context[-1], len(request.tokens) + len(sampled) - 1)
