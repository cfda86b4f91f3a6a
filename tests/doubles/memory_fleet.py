"""Toy targets and drafters, joined in memory."""

from spectre.draft.engine import Limits
from spectre.link import protocol
from spectre.link.events import EventKind
from spectre.settings import Settings
from spectre.sim.drafter import DrafterNode
from spectre.sim.network import TOKENIZER, VOCABULARY, Network, Node, Wire
from spectre.sim.target import TargetNode
from tests.doubles.recurrent_engine import RecurrentToyEngine
from tests.doubles.toy_engine import VOCAB, ToyEngine, reference, target_model

_DECODER = protocol.Decoder(VOCAB)
SCOPE, OTHER = b"s" * protocol.SCOPE_BYTES, b"o" * protocol.SCOPE_BYTES


class ToyTarget(TargetNode):
    def start(self, prompt, count, scope=None):
        request = self.coordinator.requests.open(None, list(prompt), count)
        request.scope = scope
        return self.prefill([request], 0.02)[0]

    def generate(self, prompts, count, scope=None):
        """Runs the prompts to their end, checks every token, and returns tokens per second."""
        sequences = [self.start(prompt, count, scope) for prompt in prompts]
        started = self.now
        while self.running:
            self.run_round()
        for prompt, sequence in zip(prompts, sequences, strict=True):
            assert sequence.tokens[len(prompt) :] == reference(prompt, count)
        return len(prompts) * (count - 1) / (self.now - started)


class ScriptedTarget(Node):
    """Says to one drafter what a test tells it to, starting with a Hello."""

    def __init__(self, drafter):
        super().__init__(drafter.network)
        self.drafter, self.round = drafter, 0
        self.hello()
        drafter.service.read()
        (self.welcome,) = self.heard()

    def say(self, message, after=0.0):
        frame = message if isinstance(message, bytes) else protocol.encode(message)
        self.drafter.post(self.drafter.now + after, EventKind.MESSAGE, self.name, frame)

    def hello(self, sequences=(), after=0.0, flushes=0):
        self.say(protocol.Hello(TOKENIZER, self.round, list(sequences), flushes=flushes), after)

    def ask(self, entries, depth=4, fanout=1, closed=(), after=0.0, scope=None, lengths=(), **more):
        """`scope` is that of every entry, or a function of its number. A fan-out makes it a look-ahead."""
        self.round += 1
        scopes = [(n, scope(n) if callable(scope) else scope) for n, *_ in entries]
        scopes = [pair for pair in scopes if pair[1]]
        rows, more = len(entries) * fanout * (fanout > 1), {"ahead": fanout > 1} | more
        ask = protocol.Ask(
            self.round, entries, depth, min(rows, 256), [*closed], scopes, [], [*lengths], **more
        )
        self.say(ask, after)

    def disconnect(self):
        self.drafter.post(self.drafter.now, EventKind.DOWN, self.name)

    def heard(self):
        """What the drafter has sent since the last call."""
        events, self.inbox = sorted(self.inbox), []
        return [_DECODER.decode(event.payload) for _, _, event in events]

    def answers(self):
        """The same, once the drafter has nothing left to do."""
        for _ in range(1000):
            self.drafter.service.run(local_present=False)
            if not self.drafter.service.scheduler.has_work:
                return self.heard()
        raise AssertionError("the drafter never finished")


def scripted(targets=1, quality=1.0, rows=None, slots=2**22, **limits):
    """A drafter with these limits, and its scripted targets."""
    limits = Limits(**{"sequences": 48, "tokens": 10**6, "length": 4096, "step_rows": 64} | limits)
    drafter = World().add_drafter(quality, limits=limits, rows=rows, slots=slots)
    return drafter, *(ScriptedTarget(drafter) for _ in range(targets))


def prompt_of(number, length):
    return [(7 * number + position**2) % VOCAB for position in range(length)]


def new_entries(numbers, length=1, tested=0):
    """Entries that open these sequences, with right drafts under test."""
    prompts = {number: prompt_of(number, length) for number in numbers}
    return [(number, 0, prompt, reference(prompt, tested)) for number, prompt in prompts.items()]


def right_drafts(entries, depth=4):
    """What a perfect drafter answers to `new_entries`."""
    return [(number, len(new + tested), reference(new + tested, depth)) for number, _, new, tested in entries]


class World(Network):
    def __init__(self, seed=0, wire=None):
        super().__init__(VOCAB, wire or Wire(), seed)

    def add_drafter(
        self, quality=0.8, step_seconds=0.002, limits=None, vocabulary=VOCABULARY, rows=None, slots=2**22
    ):
        limits = limits or Limits(sequences=48, tokens=10**6, length=10**5, step_rows=64)
        rows = rows or limits.sequences + limits.step_rows
        kind = RecurrentToyEngine if limits.is_recurrent else ToyEngine
        return DrafterNode(
            self, lambda node: kind(node, quality, step_seconds, limits, rows, slots), limits, vocabulary
        )

    def add_target(
        self, mode, widths=(1, 2, 4), verify=lambda batch, width: 0.02, is_ragged=False, trees=(), **settings
    ):
        """The toy model soon loops, so lookup would do a drafter's work unless a test asks for it."""
        settings = {"no_lookup": True} | settings
        settings = Settings("target", mode=mode, **settings)
        target = ToyTarget(self, settings, widths, target_model, verify, is_ragged)
        target.trees = lambda batch: tuple(width for width in trees if batch * width <= 64)
        return target

    def prompts(self, count, length=None):
        lengths = [length or self.random.randint(1, 90) for _ in range(count)]
        return [[self.random.randrange(VOCAB) for _ in range(size)] for size in lengths]
