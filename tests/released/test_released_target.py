"""Today's drafter serves the frames that a target of release 3d0a501 sent."""

import math

import jsonschema
import pytest

from spectre.link.events import EventKind
from spectre.sim.network import TOKENIZER, Node
from tests.doubles.memory_fleet import World
from tests.doubles.toy_engine import VOCAB, reference
from tests.released.wire import Sequences, frame_of, read, recorded, write

RUNS = {name: list(map(frame_of, frames)) for name, frames in recorded("target_frames").items()}
LONGEST_ROUND = 17  # A chain and its bonus token. An entry that brings no more must not be put off.


class PerfectDrafter:
    """All that these tests know of today's drafter beyond the wire."""

    def __init__(self):
        world = World()
        self._node, self._target = world.add_drafter(quality=1.0), Node(world)

    def answer(self, frame):
        node, before = self._node, len(self._node.sent)
        node.post(node.now, EventKind.MESSAGE, self._target.name, frame)
        for _ in range(1000):
            if node.next_time() == math.inf:
                return [read(sent) for sent in node.sent[before:]]
            node.act()
        raise AssertionError("the drafter never finished")


def noticed(answers, key):
    return [item for answer in answers if answer["type"] == "notice" for item in answer[key]]


def check_drafts(ask, drafts, context, tested):
    (position, own), *branches = drafts
    assert (position, own) == (len(context), reference(context, ask["depth"]))
    assert len({(position, tokens[0]) for position, tokens in drafts}) == len(drafts) <= ask["fanout"]
    for position, (guess, *rest) in branches:
        assert len(context) - len(tested) <= position <= len(context)
        assert rest == reference([*context[:position], guess], ask["depth"] - 1)


def check_answers(ask, answers, contexts, missing):
    """Returns the reply, if one is due, in a list."""
    assert noticed(answers, "missing") == missing
    assert not noticed(answers, "refused")
    assert sorted(noticed(answers, "ready")) == sorted(noticed(answers, "prefilling"))
    replies = [answer for answer in answers if answer["type"] == "reply"]
    assert [(r["round"], r["superseded"]) for r in replies] == [(ask["round"], False)] * bool(ask["depth"])
    drafts = [draft for reply in replies for draft in reply["drafts"]]
    assert {draft[0] for draft in drafts} <= contexts.keys()
    for number, _, new, tested in ask["entries"]:
        if own := [draft[1:] for draft in drafts if draft[0] == number]:
            check_drafts(ask, own, contexts[number], tested)
        elif number in contexts:
            assert number in noticed(answers, "ready")
            assert not ask["depth"] or len(new) > LONGEST_ROUND
    return replies


def replay(frames, drafter):
    """Checks every answer, and returns the replies."""
    sequences, replies = Sequences(), []
    for frame in frames:
        message, answers = read(frame), drafter.answer(frame)
        if message["type"] == "hello":
            sequences.take_hello(message)
            greetings = [(a["type"], a["tokenizer"], a["vocab_size"], a["leaving"]) for a in answers]
            assert greetings == [("welcome", TOKENIZER, VOCAB, False)]
        else:
            replies += check_answers(message, answers, *sequences.take_ask(message))
    return replies


@pytest.mark.parametrize("run", RUNS)
def test_every_frame_gets_the_right_answer(run):
    drafted = [reply for reply in replay(RUNS[run], PerfectDrafter()) if reply["drafts"]]
    # That target learns a drafter's speed from these. Drafts that were already there took no step.
    assert sum(bool(reply["timings"]) for reply in drafted) > len(drafted) / 2


def test_a_fan_out_gets_branches():
    numbers = [[draft[0] for draft in reply["drafts"]] for reply in replay(RUNS["auto"], PerfectDrafter())]
    assert any(len(set(each)) < len(each) for each in numbers)


def test_a_closed_sequence_is_forgotten():
    frames, drafter = RUNS["ordinary"], PerfectDrafter()
    last = next(index for index, frame in enumerate(frames) if read(frame).get("closed"))
    replay(frames[: last + 1], drafter)
    ask = read(frames[last])
    probe = ask | {"round": ask["round"] + 1, "entries": [[ask["closed"][0], 1, [1], []]], "closed": []}
    assert noticed(drafter.answer(write(probe)), "missing") == [[ask["closed"][0], 0]]


def test_the_recordings_hold_every_kind_of_frame():
    kinds = set()
    for frames in RUNS.values():
        sequences = Sequences()
        for message in map(read, frames):
            if message["type"] == "hello":
                kinds.add("hello with sequences" if message["sequences"] else "hello")
                continue
            features = {
                "feed": message["entries"] and not message["depth"],
                "repair": message["depth"] and any(not entry[3] for entry in message["entries"]),
                "look-ahead": any(entry[3] for entry in message["entries"]),
                "fan-out": message["fanout"] > 1,
                "close": message["closed"],
                "gap": sequences.take_ask(message)[1],
            }
            kinds |= {name for name, present in features.items() if present}
    assert kinds == {"hello", "hello with sequences", *features}


@pytest.mark.parametrize(
    "change",
    [
        {"type": "lease"},
        {"depth": 17},
        {"round": 1.0},
        {"entries": [[1, 0, [VOCAB], []]]},
        {"entries": [[1]]},
    ],
)
def test_the_recorded_schema_refuses_what_that_release_did(change):
    ask = {"type": "ask", "round": 1, "entries": [[1, 0, [5], []]]}
    assert read(write(ask | {"newer": 1})) == ask | {"depth": 0, "fanout": 1, "closed": []}
    with pytest.raises((AssertionError, jsonschema.ValidationError)):
        read(write(ask | change))
