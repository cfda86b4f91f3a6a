"""A target written from docs/protocol.md, for asking a real drafter exactly what a test wants."""

import zmq
from msgspec import msgpack

from rigs.traffic import prompt_of
from tests.doubles.mock_drafter import frame
from tests.doubles.penalised import PENALTIES, penalised_reply

_KINDS = ("frequency", "presence", "repetition")


class RawTarget:
    def __init__(self, port, tokens=None):
        """It has the drafter's tokenizer, unless it is given the bytes of its own `tokens`."""
        self._socket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.rcvtimeo = 60_000
        self._socket.connect(f"tcp://127.0.0.1:{port}")
        self._round = 0
        # A drafter names its tokenizer even to a target that it refuses.
        welcome = self.greet(tokenizer="0" * 16, tokens=len(tokens or ()))
        if tokens is None:
            self.greet(tokenizer=welcome["tokenizer"])
        while (first := welcome.get("wants")) is not None:
            self._socket.send(frame("page", first=first, tokens=tokens[first : first + 256]))
            welcome = self.greet(tokenizer="0" * 16, tokens=len(tokens))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close(0)

    def greet(self, **fields):
        self._socket.send(frame("hello", round=self._round, sequences=[], **fields))
        return self.receive("welcome")

    def receive(self, kind):
        while (message := msgpack.decode(self._socket.recv()[1:]))["type"] != kind:
            pass
        return message

    def ask(self, entries, **fields):
        self._round += 1
        self._socket.send(frame("ask", round=self._round, entries=entries, **fields))

    def drafts_after(self, number, start, delta, tested, depth, **fields):
        self.ask([[number, start, delta, tested]], depth=depth, **fields)
        ((_, position, tokens),) = self.receive("reply")["drafts"]
        assert position == start + len(delta) + len(tested) and len(tokens) == depth
        return tokens

    def look_ahead(self, number, length, tested, **fields):
        self.ask([[number, length, [], tested]], ahead=True, **fields)
        return self.receive("reply")["drafts"]

    def prefill(self, number, prompt, **fields):
        self.ask([[number, 0, prompt, []]], **fields)
        while number not in self.receive("notice")["ready"]:
            pass


def assert_branches_continue_as_the_drafter_would(drafter, port, lengths):
    """A branch with wrong KV only lowers acceptance, so no check of replies could notice it."""
    with RawTarget(port) as target:
        for number, length in enumerate(lengths):
            prompt = prompt_of(length, length)
            tested = drafter.tokens(prompt, 3)
            target.prefill(number, prompt)
            drafts = target.look_ahead(number, length, tested, depth=6, rows=6)
            assert len(drafts) > 3 and len({position for _, position, _ in drafts}) > 1
            prefixes = [(prompt + tested)[:position] + tokens[:1] for _, position, tokens in drafts]
            for (_, _, tokens), reply in zip(drafts, drafter.generate(prefixes, 5), strict=True):
                assert tokens[1:] == reply["output_ids"][: len(tokens) - 1] != []
            # The longest branch comes true, so its KV is moved to the sequence's own row.
            text = max(zip(drafts[1:], prefixes[1:], strict=True), key=lambda pair: len(pair[0][2]))[1]
            assert target.drafts_after(number, length, text[length:], [], 9) == drafter.tokens(text, 9)


def assert_drafts_are_penalised(port, model):
    """On every branch, and for a reply that began before the drafter got it."""
    prompt = prompt_of(5, 13)
    with RawTarget(port) as target:
        for number, setting in enumerate(PENALTIES):
            terms = [setting.get(f"{kind}_penalty", kind == "repetition") + 0 for kind in _KINDS]
            reply = penalised_reply(model, prompt, 43, **setting)
            target.prefill(number, prompt + reply[:40], sampling=[[number, [*terms, len(prompt)]]])
            drafts = target.look_ahead(number, len(prompt) + 40, reply[40:], depth=8, rows=4)
            assert len(drafts) > 3
            for _, position, tokens in drafts:
                begun = reply[: position - len(prompt)] + tokens[:1]
                assert begun + tokens[1:] == penalised_reply(
                    model, prompt, len(begun + tokens[1:]), begun, **setting
                )
