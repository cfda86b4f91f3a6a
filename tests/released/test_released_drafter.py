"""Today's target is served by the frames that a drafter of release 3d0a501 sent."""

import msgspec
import pytest

from spectre.link import protocol
from spectre.link.events import EventKind
from tests.doubles.memory_fleet import World
from tests.doubles.toy_engine import VOCAB, reference
from tests.released.wire import Sequences, frame_of, read, recorded, write

FRAMES = recorded("drafter_frames")
PROMPT = FRAMES.pop("prompt")
TEXT = PROMPT + reference(PROMPT, len(FRAMES["chains"]))
COUNT = 40  # Leaves recorded answers for look-aheads past the end.
STEP_SECONDS, VERIFY_SECONDS = 0.002, 0.02


def message_of(text):
    return read(frame_of(text))


class ReleasedDrafter:
    """Answers with recorded frames, so a target may ask in any order and for any depth.

    It changes only their round and sequence numbers, and leaves out the tokens that were not asked for.
    """

    def __init__(self, world):
        self._world, self._node = world, world.add_drafter()
        self._node.post = self._hear  # Today's drafter, behind this node, hears nothing.
        self.sequences, self.asks = Sequences(), []
        self.welcome, self.refuses = "welcome", False

    def _hear(self, when, kind, peer, frame=b""):
        message = read(frame)
        assert message["type"] in ("hello", "ask"), "that drafter takes nothing else"
        for answer in self._greet(message) if message["type"] == "hello" else self._draft(message):
            seconds = STEP_SECONDS * (message.get("depth") or 1)
            self._world.nodes[peer].post(when + seconds, EventKind.MESSAGE, self._node.name, answer)

    def _greet(self, hello):
        self.sequences.take_hello(hello)
        yield frame_of(FRAMES[self.welcome])

    def _draft(self, ask):
        assert not self.asks or ask["round"] > self.asks[-1]["round"], "that drafter ignores an older round"
        self.asks.append(ask)
        held = set(self.sequences.committed)
        contexts, missing = self.sequences.take_ask(ask)
        if missing:
            yield _changed(FRAMES["missing"], missing=missing)
        # It answers a prompt with a prefill, and drafts only from the next ask on.
        if opened := [number for number in contexts if number not in held]:
            for news in ("refused",) if self.refuses else ("prefilling", "ready"):
                yield _changed(FRAMES[news], **{news: opened})
        if self.refuses:
            self.sequences = Sequences()
        if ask["depth"]:
            yield _reply(ask, {number: tokens for number, tokens in contexts.items() if number in held})


def _changed(text, **fields):
    return write(message_of(text) | fields)


def _reply(ask, contexts):
    replies, drafts = FRAMES["branches" if ask["fanout"] > 1 else "chains"], []
    for number, context in contexts.items():
        if len(context) > len(PROMPT) and context == TEXT[: len(context)]:
            reply = message_of(replies[len(context) - len(PROMPT) - 1])
            drafts += [[number, position, tokens[: ask["depth"]]] for _, position, tokens in reply["drafts"]]
    return _changed(replies[0], round=ask["round"], drafts=drafts)


def pair(mode):
    world = World()
    return ReleasedDrafter(world), world.add_target(mode, verify=lambda batch, width: VERIFY_SECONDS)


def gain(target, batch=2):
    """Against plain decoding, on the virtual clock. `generate` checks every token."""
    return target.generate([PROMPT] * batch, COUNT) * VERIFY_SECONDS / batch


@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel", "hybrid", "auto"])
def test_its_drafts_are_accepted(mode):
    drafter, target = pair(mode)
    gain(target)
    assert gain(target) > 2
    assert any(ask["closed"] for ask in drafter.asks)


def test_its_drafts_get_rows_of_a_ragged_verify_though_it_states_no_chances():
    world = World()
    ReleasedDrafter(world)
    target = world.add_target("auto", verify=lambda batch, width: VERIFY_SECONDS, is_ragged=True)
    gain(target)
    assert gain(target) > 2


def test_what_it_misses_is_sent_again():
    drafter, target = pair("ordinary")
    target.start(PROMPT, COUNT)
    for _ in range(8):  # past the plain steps, which send it nothing
        target.run_round()
    drafter.sequences = Sequences()
    for _ in range(3):
        target.run_round()
    (tokens,) = drafter.sequences.committed.values()
    assert len(tokens) > len(PROMPT) and tokens == TEXT[: len(tokens)]


def test_a_refusal_leaves_plain_decoding():
    drafter, target = pair("ordinary")
    drafter.refuses = True
    assert 0.8 < gain(target) < 1.1
    assert drafter.asks


def test_one_that_is_leaving_gets_no_work():
    world = World()
    drafter = ReleasedDrafter(world)
    drafter.welcome = "leaving"
    assert 0.8 < gain(world.add_target("ordinary", verify=lambda batch, width: VERIFY_SECONDS)) < 1.1
    assert not any(ask["entries"] for ask in drafter.asks)


@pytest.mark.parametrize("kind", FRAMES)
def test_each_kind_of_frame_means_what_it_did(kind):
    for text in FRAMES[kind] if isinstance(FRAMES[kind], list) else [FRAMES[kind]]:
        today = msgspec.json.decode(msgspec.json.encode(protocol.Decoder(VOCAB).decode(frame_of(text))))
        assert today.items() >= message_of(text).items()
