"""What a drafter holds for its targets, and what it tells them about it."""

import math

import pytest

from spectre.draft.batch import fair_shares
from spectre.draft.tuning import SILENCE_SECONDS
from spectre.link.protocol import Ask, Hello, Notice, Reply, Welcome
from spectre.settings import RELEASE, Settings
from tests.doubles.memory_fleet import (
    TOKENIZER,
    VOCAB,
    new_entries,
    prompt_of,
    reference,
    right_drafts,
    scripted,
)


def held(target):
    """The sequences that the drafter still has, of the first ten."""
    target.heard()
    target.ask([(number, 10**6, [], []) for number in range(10)], depth=0)
    return [number for number, tokens in target.answers()[0].missing if tokens]


def test_a_long_prompt_is_prefilled_and_then_drafted():
    drafter, target = scripted()
    short, long = new_entries([1], length=40), new_entries([2], length=41)
    target.ask(short + long)
    waiting, reply, ready = target.answers()
    assert (waiting, reply.drafts, ready) == (Notice(prefilling=[2]), right_drafts(short), Notice(ready=[2]))
    target.ask([(2, 41, [], [])])
    assert target.answers()[0].drafts == right_drafts(long)
    assert drafter.engine.step_sizes[-4:] == [1] * 4
    assert drafter.service.scheduler.prefilled_tokens == 41


def test_prompts_are_prefilled_shortest_first_and_targets_share_a_chunk():
    drafter, first, second = scripted(2, chunk=32)
    first.ask(new_entries([1], length=60) + new_entries([2], length=10), depth=0)
    second.ask(new_entries([3], length=20), depth=0)
    assert [notice.ready for notice in first.answers()] == [[], [2], [1]]
    assert drafter.engine.chunks == [[10, 6, 16], [4, 28], [26]]


def test_a_prompt_that_grows_or_closes_while_it_waits_keeps_the_queue_right():
    drafter, target = scripted(chunk=32)
    target.ask(new_entries([1, 2, 3], length=5), depth=0)
    for length in range(6, 20):
        target.ask(new_entries([1], length=length), closed=[2])
    assert target.answers()[-1] == Notice(ready=[3, 1])
    target.ask(new_entries([1], length=19), depth=0)
    assert target.answers() == [Notice(prefilling=[1]), Notice(ready=[1])]
    assert drafter.engine.chunks == [[5, 19]]


def test_a_prompt_that_grows_behind_others_is_prefilled_once_and_whole():
    drafter, target = scripted()
    target.ask(new_entries([1, 2, 3], length=5), depth=0)
    target.ask(new_entries([1], length=9), depth=0, closed=[2])
    assert target.answers()[-1] == Notice(ready=[3, 1])
    assert drafter.engine.chunks == [[5, 9]]


def test_a_sequence_that_needs_no_prefill_is_ready_though_others_fill_the_chunk():
    drafter, *targets = scripted(3, chunk=2)
    for target in targets:
        target.ask(new_entries([1]))
        target.answers()
    for target in targets:
        target.ask(new_entries([1]) + new_entries([2], length=50), depth=0)
    drafter.service.read()
    drafter.service.step()
    assert [target.heard()[-1] for target in targets] == [Notice(ready=[1])] * 3


def test_one_slow_step_moves_the_chunk_size_only_a_little():
    drafter, target = scripted()
    for number, seconds in enumerate((0.01, 0.05)):
        drafter.engine.step_seconds = seconds
        target.ask(new_entries([number]), depth=1)
        target.answers()
    times = iter([0.079, 0.083, 0.083, 0.083])
    drafter.engine.prefill_seconds = lambda tokens: next(times)
    target.ask(new_entries([2], length=300), depth=0)
    target.answers()
    assert drafter.engine.chunks == [[64], [96], [96], [44]]


@pytest.mark.parametrize(
    ("drafting", "seconds", "chunks"),
    [
        (True, 0.039, [64, 96, 144, 200]),
        (True, 0.042, [64] * 4),
        (True, 0.06, [64] * 4),
        (True, 0.062, [64, 48, 36, 32]),
        (False, 0.24, [64, 96, 144, 200]),
        (False, 0.26, [64] * 4),
    ],
)
def test_a_chunk_is_sized_to_last_about_four_steps(drafting, seconds, chunks):
    drafter, target = scripted(chunk=200)
    drafter.engine.step_seconds, drafter.engine.prefill_seconds = 0.01, lambda tokens: seconds
    target.ask(new_entries([1] * drafting))
    target.answers()
    target.ask(new_entries([2], length=600), depth=0)
    target.answers()
    assert [size for (size,) in drafter.engine.chunks[:4]] == chunks


def test_a_gap_is_reported_with_what_is_held_and_a_repeated_entry_is_ignored():
    _, target = scripted()
    entries = new_entries([1], length=5)
    target.ask(entries + new_entries([1], length=7) + new_entries([4]))
    assert target.answers()[0].drafts == right_drafts(entries + new_entries([4]))
    target.ask([(2, 3, [1], []), (3, 0, [], []), (1, 6, [1], []), (4, 0, [], []), *new_entries([5])])
    notice, reply = target.answers()
    assert notice == Notice(refused=[3, 4], missing=[(2, 0), (1, 5)])
    assert reply.drafts == right_drafts(new_entries([5]))


def test_a_sequence_needs_room_for_twice_the_depth():
    drafter, target = scripted(length=32)
    target.ask(new_entries([1], length=22, tested=2) + new_entries([2], length=23, tested=2))
    assert target.answers()[0] == Notice(refused=[2])
    assert (drafter.service.faults.refused_sequences, len(drafter.engine.kv)) == (1, 32)


def test_a_refusal_leaves_its_row_to_a_later_entry():
    _, target = scripted(sequences=1, length=32)
    target.ask(new_entries([1]))
    target.ask(new_entries([2]) + new_entries([1], length=33) + new_entries([3]))
    assert target.answers()[1] == Notice(refused=[2, 1])
    assert held(target) == [3]


@pytest.mark.parametrize("limit", [{"sequences": 5}, {"tokens": 5 * 32}])
def test_the_richest_target_loses_its_newest_until_shares_are_even(limit):
    drafter, first, second = scripted(2, **limit)
    for target in (first, second):
        target.ask(new_entries(range(6)))
        target.answers()
    assert (held(first), held(second)) == ([0, 1, 2], [0, 1])
    assert (drafter.service.admission.evictions, drafter.service.cache.occupancy) == (2, 1.0)


@pytest.mark.parametrize("limit", [{"sequences": 6}, {"tokens": 6 * 32}])
def test_an_even_limit_is_split_in_halves(limit):
    _, first, second = scripted(2, **limit)
    for target in (first, second):
        target.ask(new_entries(range(6)))
        target.answers()
    assert held(first) == held(second) == [0, 1, 2]


def test_a_sequence_may_grow_into_the_last_block_of_the_share():
    drafter, target = scripted(tokens=64)
    for length, depth, slots in ((20, 4, 32), (25, 4, 64), (26, 1, 64)):
        entries = new_entries([1], length)
        target.ask(entries, depth)
        assert target.answers()[0].drafts == right_drafts(entries, depth)
        assert drafter.service.cache.tokens_held == len(drafter.engine.kv) == slots


@pytest.mark.parametrize("wrong", [0, VOCAB - 1])
def test_kv_is_computed_again_from_the_first_token_that_differs(wrong):
    drafter, target = scripted()
    target.ask([(1, 0, [40, 41, 42, 43, 44], [])])
    target.answers()
    entries = [(1, 0, [40, 41, 42, wrong, 44], [])]
    target.ask(entries)
    assert target.answers()[0].drafts == right_drafts(entries)
    assert drafter.engine.step_sizes[-4:] == [2, 1, 1, 1]


@pytest.mark.parametrize("tokenizer", ["0" * 16, "f" * 16])
def test_a_target_with_another_tokenizer_gets_no_drafts(tokenizer):
    _, target = scripted()
    target.disconnect()
    target.say(Hello(tokenizer, 0, []))
    target.ask(new_entries([1]))
    assert target.answers() == [target.welcome]


def test_local_requests_take_from_the_target_with_most_slots():
    drafter, many, long = scripted(2)
    many.ask(new_entries([1, 2]))
    long.ask(new_entries([1], length=500))
    long.answers()
    assert drafter.service.admission.give_way()
    assert (held(many), held(long)) == ([1, 2], [])


def test_slots_are_taken_ahead_only_while_the_share_is_half_empty():
    drafter, target = scripted(tokens=400)
    target.ask(new_entries([1, 2]))
    target.answers()
    assert [len(slots) for slots in drafter.engine.rows.values()] == [128, 32]


@pytest.mark.parametrize("steps", [0, 1, 2])
@pytest.mark.parametrize("fanout", [1, 3])
def test_closing_or_feeding_a_sequence_leaves_the_rest_of_its_job_right(steps, fanout):
    drafter, target = scripted()
    entries = new_entries([1, 2, 3], length=4, tested=2)
    target.ask(entries, fanout=fanout)
    drafter.service.read()
    for _ in range(steps):
        drafter.service.step()
    target.ask([(2, 4, [9], [])], depth=0, closed=[1, 77])
    (reply,) = (message for message in target.answers() if isinstance(message, Reply))
    assert reply.drafts[:1] == right_drafts(entries[2:]) and {number for number, *_ in reply.drafts} == {3}
    assert len(drafter.engine.step_sizes) == 4
    target.ask([(2, 5, [], [])])
    assert target.answers()[0].drafts == [(2, 5, reference([*prompt_of(2, 4), 9], 4))]


def test_a_hello_frees_what_it_does_not_list_and_learns_the_load():
    _, target = scripted(sequences=8)
    target.ask(new_entries([1, 2, 3]))
    target.hello([1, 3, 4])
    assert target.answers()[0] == Welcome(
        TOKENIZER, VOCAB, 4096, occupancy=0.25, step_rows=64, release=RELEASE
    )
    assert held(target) == [1, 3]


def test_old_asks_and_asks_from_strangers_are_counted_and_not_answered():
    drafter, target = scripted()
    target.say(Hello(TOKENIZER, 5, []))
    for round_ in (4, 5, 6, 6):
        target.say(Ask(round_, new_entries([1]), 4))
    target.say(Notice())
    assert [reply.round for reply in target.answers()[1:]] == [6]
    target.disconnect()
    target.say(Ask(7, new_entries([1]), 4))
    assert target.answers() == []
    assert (drafter.service.faults.stale_asks, drafter.service.faults.bad_messages) == (3, 2)


def test_another_version_is_answered_once(caplog):
    _, target = scripted()
    target.say(b"\x09hello")
    assert target.answers() == []
    target.disconnect()
    for frame in (b"\x02?", b"\x09hello", b"\x09hello"):
        target.say(frame)
    assert target.answers() == [target.welcome]
    assert sum("protocol version 9" in record.message for record in caplog.records) == 1


def test_a_leaving_drafter_says_so_ends_its_jobs_and_takes_no_more():
    drafter, target = scripted()
    target.ask(new_entries([1]))
    drafter.service.read()
    drafter.service.leave()
    target.ask(new_entries([2]))
    welcome, reply = target.answers()
    assert welcome.leaving and reply.superseded and not drafter.engine.rows


def test_sequences_outlast_a_silence_of_two_minutes_and_no_more():
    drafter, target = scripted()
    drafter.now = 500.0
    target.ask(new_entries([1, 2]))
    target.answers()
    for silence, sequences in ((SILENCE_SECONDS - 1, 2), (SILENCE_SECONDS + 1, 0)):
        drafter.now = 500 + silence
        drafter.service.read()
        assert len(drafter.engine.rows) == sequences
    assert drafter.service.faults.expired_sequences == 2


def test_native_load_is_the_recent_share_of_time_with_a_local_request():
    drafter, target = scripted()
    for now, present in ((100, True), (115, False), (145, False)):
        drafter.now = now
        target.hello()
        drafter.service.run(present)
    busy = 1 - math.exp(-1)
    assert [w.native_load for w in target.heard()] == pytest.approx([0, busy, busy * math.exp(-2)])


@pytest.mark.parametrize(("present", "steps", "openings"), [(False, 3, 0), (True, 1, 1)])
def test_without_priority_only_a_local_request_shortens_a_turn(present, steps, openings):
    drafter, target = scripted()
    valve = drafter.service.scheduler.valve
    valve.retune(Settings("draft", draft_priority=False, max_draft_priority_steps=3))
    drafter.service.run(present)
    target.ask(new_entries([1]))
    drafter.service.run(present)
    assert drafter.engine.step_sizes == [1] * steps
    assert (valve.openings, valve.longest_burst) == (openings, openings)


@pytest.mark.parametrize(
    ("demands", "capacity", "shares"),
    [([9, 1, 9], 9, [4, 1, 4]), ([2, 3], 9, [2, 3]), ([5, 5, 5], 2, [1, 1, 0]), ([9, 0, 8], 7, [3, 0, 4])],
)
def test_shares_are_max_min_fair(demands, capacity, shares):
    assert fair_shares(demands, capacity) == shares
