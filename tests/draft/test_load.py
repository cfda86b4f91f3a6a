"""A flood of legal asks: what a turn reads, what waits, and how the work grows with the sequences."""

import sys
from pathlib import Path

import pytest

from spectre import draft
from spectre.draft.service import Faults
from spectre.draft.tuning import SILENCE_SECONDS
from spectre.link.events import EventKind
from spectre.link.protocol import Hello, Reply, Welcome, encode
from tests.doubles.memory_fleet import OTHER, SCOPE, TOKENIZER, VOCAB, new_entries, prompt_of, scripted

ASK_SECONDS = 0.002  # The third ask of a turn passes its budget of 5 ms.


def flood(drafter, target, asks=40):
    """Each ask replaces the last one's sequences, and takes ASK_SECONDS to read."""
    drafter.engine.open_seconds, drafter.engine.step_seconds = ASK_SECONDS / 4, 0.0
    for first in range(4, 4 * asks + 1, 4):
        target.ask(new_entries(range(first, first + 4)), closed=range(first - 4, first))


def test_a_turn_reads_for_its_budget_and_the_rest_waits_in_order():
    drafter, target = scripted()
    flood(drafter, target)
    turns = []
    while not turns or drafter.service.scheduler.has_work:
        began = drafter.now
        drafter.service.run(local_present=True)
        turns.append(drafter.now - began)
    assert turns == pytest.approx([3 * ASK_SECONDS] * 13 + [ASK_SECONDS])
    assert [reply.round for reply in target.heard()] == list(range(1, 41))


@pytest.mark.parametrize("floods_first", [True, False])
def test_a_target_is_answered_in_the_first_turn_of_anothers_flood(floods_first):
    drafter, heavy, light = scripted(2)
    light.ask(new_entries([1]), after=1e-9 if floods_first else -1e-9)
    flood(drafter, heavy)
    drafter.now += 1e-9
    drafter.service.run(local_present=True)
    assert len(light.heard()[0].drafts) == 1


def test_news_that_a_target_is_up_costs_it_nothing():
    drafter, target = scripted()
    target.ask(new_entries([1]))
    drafter.post(drafter.now, EventKind.UP, target.name)
    assert len(target.answers()[0].drafts) == 1
    assert drafter.service.faults == Faults()


def test_a_target_that_has_gone_is_freed_at_once_with_its_unread_asks():
    drafter, heavy, other = scripted(2)
    flood(drafter, heavy)
    drafter.service.run(local_present=True)
    other.hello()
    heavy.disconnect()
    drafter.service.read(0.0)
    assert not drafter.engine.rows
    assert [type(message) for message in other.answers()] == [Welcome]
    assert list(drafter.service.targets) == [other.name]


def test_a_target_whose_messages_wait_is_not_silent():
    drafter, target = scripted()
    flood(drafter, target)
    drafter.now += 2 * SILENCE_SECONDS
    drafter.service.run(local_present=True)
    assert (drafter.service.cache.sequences, drafter.service.faults.expired_sequences) == (4, 0)


@pytest.mark.parametrize(
    ("targets", "frame", "sent", "kept"),
    [(1, b"?", 4100, 4096), (1, bytes(2**20), 40, 32), (9, bytes(2**20), 32, 256)],
    ids=["messages of a peer", "bytes of a peer", "bytes in all"],
)
def test_unread_messages_are_bounded_and_their_room_comes_back(targets, frame, sent, kept):
    drafter, *peers = scripted(targets)
    service = drafter.service

    def fill():
        dropped = service.faults.dropped_messages
        for peer in peers * sent:
            peer.say(frame)
        service.read(0.0)
        assert service.faults.dropped_messages - dropped == targets * sent - kept

    fill()
    service.read()
    assert service.faults.bad_messages == kept
    fill()
    service.discard_messages()
    assert not service.scheduler.has_work
    fill()
    for peer in peers:
        peer.disconnect()
    fill()
    assert service.faults.bad_messages == kept


def test_a_drafter_without_its_weights_answers_nothing_but_frees_a_target_that_has_gone():
    drafter, gone, other = scripted(2)
    gone.ask(new_entries([1]))
    assert isinstance(*gone.answers(), Reply)
    gone.disconnect()
    other.say(encode(Hello(TOKENIZER, 0, [])))
    drafter.service.discard_messages()
    assert not drafter.engine.rows
    assert other.answers() == []


def lines_run(action):
    """In the drafter's core."""
    folder, count = str(Path(draft.__file__).parent), 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(folder) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


# What happens to `count` sequences in the middle of their job
PATHS = {
    "draft": lambda count, target, other: None,
    "close": lambda count, target, other: target.ask([], depth=0, closed=range(count)),
    "hello": lambda count, target, other: target.hello(),
    "disconnect": lambda count, target, other: target.disconnect(),
    "prefill": lambda count, target, other: target.ask(new_entries(range(count), length=8), depth=0),
    "evict": lambda count, target, other: other.ask(new_entries(range(count))),
    "refuse": lambda count, target, other: target.ask(new_entries(range(count, 2 * count))),
    "too long": lambda count, target, other: target.ask(new_entries(range(count), length=33), depth=0),
    "give way": lambda count, target, other: list(iter(target.drafter.service.admission.give_way, False)),
}


def busy_drafter(count):
    drafter, target, other = scripted(2, sequences=count, length=32, step_rows=8, chunk=8)
    target.ask(new_entries(range(count)), depth=2)
    drafter.service.read()
    drafter.service.step()
    return target, other


@pytest.mark.parametrize("path", PATHS)
def test_work_grows_no_faster_than_the_sequences(path):
    def cost(count):
        targets = busy_drafter(count)
        return lines_run(lambda: (PATHS[path](count, *targets), targets[0].answers()))

    few, more, many = map(cost, (32, 64, 256))
    assert (many - more) / 192 == pytest.approx((more - few) / 32, rel=0.05)


def related(numbers):
    """Questions on one document, each with a block of its own."""
    return [(n, 0, [*prompt_of(0, 96), *divmod(n, VOCAB), *prompt_of(n, 40)], []) for n in numbers]


# What happens to `count` sequences that share a document and have their KV
SHARING_PATHS = {
    "join": lambda count, target: target.ask(related(range(count, 2 * count)), depth=0, scope=SCOPE),
    "join unfilled": lambda count, target: target.ask(related(range(count, 2 * count)), 0, scope=OTHER),
    "start over": lambda count, target: target.ask(related(range(count)), depth=0, scope=SCOPE),
    "close": lambda count, target: target.ask([], depth=0, closed=range(count)),
    "disconnect": lambda count, target: target.disconnect(),
    "replace": lambda count, target: (
        target.ask([], depth=0, closed=range(count)),
        target.drafter.service.read(),
        setattr(target.drafter.engine, "max_slots", len(target.drafter.engine.kv)),
        target.ask(related(range(count)), depth=0, scope=OTHER),
    ),
}


@pytest.mark.parametrize("path", SHARING_PATHS)
def test_shared_blocks_cost_no_more_than_their_sequences(path):
    def cost(count):
        _, target = scripted(sequences=2 * count, length=160, chunk=64)
        target.ask(related(range(count)), depth=0, scope=SCOPE)
        target.answers()
        return lines_run(lambda: (SHARING_PATHS[path](count, target), target.answers()))

    few, more, many = map(cost, (32, 64, 256))
    assert (many - more) / 192 == pytest.approx((more - few) / 32, rel=0.05)


@pytest.mark.parametrize("path", ["close", "hello", "disconnect"])
def test_rows_that_go_together_are_freed_in_one_call(path):
    target, other = busy_drafter(32)
    PATHS[path](32, target, other)
    target.answers()
    assert target.drafter.engine.freed == [32]
