"""KV that a target's sequences share, and that outlasts them."""

import random

import pytest

from spectre.draft.tuning import SILENCE_SECONDS
from spectre.link.protocol import Notice
from tests.doubles.memory_fleet import OTHER, SCOPE, VOCAB, reference, right_drafts, scripted


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


DOCUMENT = text("document", 1500)
BLOCKS = 1472  # of its tokens


def question(number, document=DOCUMENT):
    return number, 0, document + text(number, 20), []


def assert_drafts(target, entries):
    """They have their KV, it is that of their own tokens, and their drafts are right."""
    target.ask([(number, len(prompt), [], []) for number, _, prompt, _ in entries])
    assert target.answers()[0].drafts == right_drafts(entries)
    for number, _, prompt, _ in entries:
        row = target.drafter.service.targets[target.name].held.sequences[number].row
        assert target.drafter.engine.context(row, len(prompt)) == prompt


def serve(target, entries, scope=SCOPE, close=True):
    """Returns how many tokens were prefilled for them."""
    scheduler = target.drafter.service.scheduler
    before = scheduler.prefilled_tokens
    target.ask(entries, depth=0, scope=scope)
    target.answers()
    assert_drafts(target, entries)
    if close:
        target.ask([], depth=0, closed=[entry[0] for entry in entries])
        target.answers()
    return scheduler.prefilled_tokens - before


@pytest.mark.parametrize("close", [True, False], ids=["after the first", "beside it"])
def test_a_later_question_prefills_only_from_the_documents_last_block(close):
    drafter, target = scripted()
    assert serve(target, [question(1)], close=close) == 1520
    assert serve(target, [question(2)]) == 1520 - BLOCKS
    assert drafter.service.cache.reused_tokens == BLOCKS


def test_a_chats_next_turn_finds_the_committed_reply_and_no_draft():
    drafter, target = scripted()
    chat = text(1, 50)
    serve(target, [(1, 0, chat, [])], close=False)
    while len(chat) < 125:
        new = reference(chat, 5)
        target.ask([(1, len(chat), new, [])], depth=8)
        target.answers()
        chat = chat + new
    target.ask([], depth=0, closed=[1])
    assert serve(target, [(2, 0, chat + reference(chat, 30), [])]) == 155 - 96
    assert (drafter.service.cache.tokens_held, drafter.engine.rows) == (0, {})


def test_a_prompt_of_whole_blocks_keeps_its_last_to_itself():
    _, target = scripted()
    assert [serve(target, [(number, 0, DOCUMENT[:128], [])]) for number in (1, 2)] == [128, 32]


@pytest.mark.parametrize("chunk", [24, 64, 4096])
def test_questions_that_arrive_together_are_prefilled_once_and_fit_as_one(chunk):
    drafter, target = scripted(tokens=4096, chunk=chunk)
    assert serve(target, [question(n) for n in range(16)], close=False) == BLOCKS + 16 * (1520 - BLOCKS)
    assert drafter.service.cache.reused_tokens == 15 * BLOCKS


def test_the_others_go_on_where_the_one_that_was_prefilling_left():
    drafter, target = scripted(chunk=50)
    target.ask([question(1), question(2)], depth=0, scope=SCOPE)
    drafter.service.read()
    for _ in range(3):
        drafter.service.step()
    target.ask([], depth=0, closed=[1])
    assert target.answers()[-1] == Notice(ready=[2])
    assert drafter.service.scheduler.prefilled_tokens == 1520
    assert_drafts(target, [question(2)])


def test_only_the_finished_blocks_of_an_abandoned_prompt_stay():
    drafter, target = scripted(chunk=50)
    target.ask([question(1)], depth=0, scope=SCOPE)
    drafter.service.read()
    drafter.service.step()
    target.ask([], depth=0, closed=[1])
    target.answers()
    assert drafter.service.cache.idle_tokens == len(drafter.engine.kv) == 32
    assert serve(target, [question(2)]) == 1520 - 32


def test_a_prompt_that_comes_in_pieces_is_found_in_pieces():
    drafter, target = scripted()
    serve(target, [question(1)])
    prompt = question(2)[2]
    for start in range(0, len(prompt), 500):
        target.ask([(2, start, prompt[start : start + 500], [])], depth=0, scope=SCOPE)
    target.answers()
    assert drafter.service.scheduler.prefilled_tokens == 2 * 1520 - BLOCKS
    assert_drafts(target, [question(2)])


@pytest.mark.parametrize("close", [True, False])
@pytest.mark.parametrize(
    ("first", "second", "asker"),
    [(SCOPE, OTHER, 0), (SCOPE, SCOPE, 1), (SCOPE, None, 0), (None, SCOPE, 0), (None, None, 0)],
    ids=["another scope", "another target", "no scope", "after no scope", "never a scope"],
)
def test_nobody_else_gets_a_hit(first, second, asker, close):
    drafter, *targets = scripted(2)
    serve(targets[0], [question(1)], first, close)
    assert serve(targets[asker], [question(2)], second) == 1520
    assert drafter.service.cache.reused_tokens == 0


def test_equal_tokens_after_another_beginning_are_no_hit():
    _, target = scripted()
    serve(target, [question(1), question(2, text(2, 32))])
    assert serve(target, [question(3, text(2, 32) + DOCUMENT[32:])]) == 1520 - 32


def test_a_rollback_into_shared_blocks_leaves_them_to_the_others():
    _, target = scripted()
    serve(target, [question(1), question(2)], close=False)
    changed = 2, 0, DOCUMENT[:700] + text(9, 100), []
    target.ask([(2, 700, changed[2][700:], [])])
    assert target.answers()[0] == Notice(missing=[(2, 0)])
    assert serve(target, [changed], close=False) == 800 - 672
    assert serve(target, [(2, 0, DOCUMENT[:64], [])], close=False) == 32
    assert_drafts(target, [question(1)])


def test_idle_blocks_fill_the_share_and_the_longest_unused_go_first_from_their_end():
    drafter, target = scripted(tokens=1024)
    documents = [text(name, 320) for name in "abc"]
    for number, document in enumerate([*documents[:2], documents[0], text("d", 480)]):
        serve(target, [question(number, document)])
        assert drafter.service.cache.idle_tokens == len(drafter.engine.kv) <= 1024
    assert (drafter.service.admission.evictions, drafter.service.cache.occupancy) == (0, 0)
    assert serve(target, [question(5, documents[0])]) == 20
    assert 20 < serve(target, [question(6, documents[1])]) < 340


@pytest.mark.parametrize("limit", ["tokens", "slots"])
def test_idle_blocks_give_way_to_any_targets_sequence_and_to_branches(limit):
    drafter, first, second = scripted(2, **{limit: 1600})
    serve(first, [question(1)])
    entry = 1, 0, text(2, 1400), []
    serve(second, [entry], scope=None, close=False)
    idle = drafter.service.cache.idle_tokens
    second.ask([(1, 1400, [], [5, 6, 7])], depth=8, fanout=8)
    assert len(second.answers()[0].drafts) > 4
    assert 0 < drafter.service.cache.idle_tokens < idle


def expire(drafter, target):
    drafter.now += SILENCE_SECONDS + 1


@pytest.mark.parametrize(
    "end",
    [expire, lambda _, target: target.disconnect(), lambda drafter, _: drafter.service.drop_everything()],
    ids=["silence", "disconnect", "flush"],
)
def test_blocks_go_with_their_target(end):
    drafter, target = scripted()
    serve(target, [question(1, text(1, 200))])
    serve(target, [question(2)], close=False)
    end(drafter, target)
    drafter.service.read()
    assert (drafter.service.cache.idle_tokens, drafter.engine.kv) == (0, {})


def test_one_targets_end_leaves_anothers_blocks():
    _, gone, other = scripted(2)
    for target in (gone, other):
        serve(target, [question(1)])
    gone.disconnect()
    assert serve(other, [question(2)]) == 1520 - BLOCKS
