"""Branches take only the rows and slots that nothing else needs."""

import numpy as np
import pytest

from spectre.draft.engine import Limits
from spectre.draft.outcomes import other_outcomes
from tests.doubles.memory_fleet import World, new_entries, right_drafts, scripted
from tests.doubles.toy_engine import reference


def fork(drafter, target, entries, fanout=4):
    """Runs an ask as far as its forks."""
    target.ask(entries, fanout=fanout)
    drafter.service.read()
    drafter.service.step()


def assert_right(entries, reply):
    """The chains come first, and each branch continues its own guess, which no other makes."""
    assert reply.drafts[: len(entries)] == right_drafts(entries)
    paths = {number: new + tested for number, _, new, tested in entries}
    for number, position, (guess, *rest) in reply.drafts[len(entries) :]:
        prefix = paths[number][:position]
        assert [guess] != reference(prefix, 1)
        assert rest == reference([*prefix, guess], 3)
    assert len({(number, at, tokens[0]) for number, at, tokens in reply.drafts}) == len(reply.drafts)


@pytest.mark.parametrize("page", [1, 4, 16, 64])
def test_ranking_is_one_step_and_the_rest_one_chain(page):
    drafter, target = scripted(page=page, block=64)
    entries = new_entries([1, 2], length=14, tested=3)
    target.ask(entries, fanout=4)
    (reply,) = target.answers()
    assert drafter.engine.chains == [[34], [8, 8, 8]]
    assert (reply.fanout, len(reply.drafts)) == (4, 8)
    assert_right(entries, reply)
    assert [draft[:2] for draft in reply.drafts[2:]] == [(n, at) for n in (1, 2) for at in (14, 15, 16)]


@pytest.mark.parametrize(("page", "slots"), [(1, 12), (4, 8 + 8 + 4), (16, 32 + 32 + 16), (64, 192)])
def test_branch_slots_count_toward_the_share_while_they_are_held(page, slots):
    drafter, target = scripted(page=page, block=64, tokens=1024)
    cache = drafter.service.cache
    fork(drafter, target, new_entries([1], length=14, tested=3))
    assert cache.tokens_held == len(drafter.engine.kv) == 128 + slots
    assert cache.occupancy == (128 + slots) / 1024
    target.answers()
    assert cache.tokens_held == len(drafter.engine.kv) == 128


@pytest.mark.parametrize(("tokens", "branches"), [(32, 0), (35, 0), (36, 1), (43, 2), (44, 3)])
def test_a_tight_share_gets_the_likeliest_branches_that_fit(tokens, branches):
    _, target = scripted(tokens=tokens)
    entries = new_entries([1], length=14, tested=3)
    target.ask(entries, fanout=4)
    (reply,) = target.answers()
    assert_right(entries, reply)
    assert [at for _, at, _ in reply.drafts[1:]] == [14, 15, 16][:branches]
    assert reply.fanout == 1 + branches


@pytest.mark.parametrize("short_of", [{"tokens": 64}, {"slots": 64, "tokens": 200}, {"rows": 4}])
def test_branches_give_way_before_a_sequence_is_refused_or_evicted(short_of):
    drafter, first, second = scripted(2, **short_of)
    entries = new_entries([1], length=14, tested=3)
    fork(drafter, first, entries)
    assert len(drafter.engine.rows) == 4
    second.ask(entries)
    for target in (first, second):
        (reply,) = target.answers()
        assert (reply.drafts, reply.fanout) == (right_drafts(entries), 1)
    assert drafter.service.admission.evictions == 0


def test_branches_give_way_to_local_requests_before_sequences_do():
    drafter, target = scripted()
    admission = drafter.service.admission
    fork(drafter, target, new_entries([1, 2], length=14, tested=3))
    held = []
    while admission.give_way():
        held.append(len(drafter.engine.rows))
    assert (held, admission.evictions) == ([2, 1, 0], 2)
    assert target.answers()[0].drafts == []


def test_no_branches_if_the_engine_has_no_slots_for_them():
    _, target = scripted(slots=128)
    entries = new_entries([1], length=14, tested=3)
    target.ask(entries, fanout=4)
    (reply,) = target.answers()
    assert (reply.drafts, reply.fanout) == (right_drafts(entries), 1)


@pytest.mark.parametrize(("step_rows", "chains"), [(8, [[8], [8] * 3]), (7, [[7], [1], [2] * 3])])
def test_fanout_is_given_up_if_ranking_would_need_a_second_step(step_rows, chains):
    drafter, target = scripted(step_rows=step_rows)
    entries = new_entries([1, 2], length=3, tested=3)
    target.ask(new_entries([1, 2], length=3), depth=1)
    target.answers()
    drafter.engine.chains.clear()
    # The drafts under test are not its own, so each of them needs a row.
    entries = [(number, 3, reference(new, 1), reference(new, 4)[1:]) for number, _, new, _ in entries]
    target.ask(entries, fanout=32)
    (reply,) = target.answers()
    assert (reply.fanout > 1, drafter.engine.chains) == (step_rows == 8, chains)
    assert reply.drafts[:2] == right_drafts(new_entries([1, 2], length=3, tested=4))


def test_branches_leave_a_step_that_another_target_needs():
    drafter, first, second = scripted(2, step_rows=8)
    entries, others = new_entries([1], tested=3), new_entries(range(7))
    fork(drafter, first, entries, fanout=8)
    second.ask(others)
    assert first.answers()[0].drafts == right_drafts(entries)
    assert second.heard()[0].drafts == right_drafts(others)
    assert drafter.engine.chains == [[4], [8, 8, 8], [7]]


def test_targets_that_rank_in_one_step_share_the_spare_rows():
    drafter, *targets = scripted(2, step_rows=12)
    entries = new_entries([1], tested=3)
    for target in targets:
        target.ask(entries, fanout=8)
    replies = [target.answers()[0] for target in targets]
    for reply in replies:
        assert_right(entries, reply)
    assert [reply.fanout for reply in replies] == [8, 4]
    assert drafter.engine.chains == [[8], [12] * 3]


def test_a_target_without_branches_takes_no_spare_row_from_one_with_them():
    drafter, plain, branching = scripted(2, step_rows=8)
    plain.ask(new_entries([1]))
    branching.ask(new_entries([1], tested=3), fanout=32)
    assert branching.answers()[0].fanout == 7
    assert drafter.engine.chains == [[5], [8] * 3]


def test_a_batch_larger_than_a_step_gets_one_chain_each():
    _, target = scripted(step_rows=4)
    entries = new_entries(range(5))
    target.ask(entries, fanout=4)
    (reply,) = target.answers()
    assert (reply.drafts, reply.fanout) == (right_drafts(entries), 1)


def test_a_branch_also_bets_on_another_bonus_after_every_draft_passed():
    _, target = scripted()
    target.ask(new_entries([1], length=5, tested=1), fanout=3)
    assert [at for _, at, _ in target.answers()[0].drafts] == [6, 5, 6]


def test_a_drafter_with_users_makes_no_branches():
    drafter, target = scripted()
    target.ask(new_entries([1], tested=3), fanout=4)
    drafter.service.run(native_present=True)
    (reply,) = target.heard()
    assert (len(reply.drafts), reply.fanout, reply.shared) == (1, 1, True)


def test_paged_branches_save_rollbacks_as_unpaged_ones_do():
    def rollbacks(page):
        world = World()
        world.add_drafter(step_seconds=0.004, limits=Limits(48, 10**6, 10**5, 64, page=page))
        target = world.add_target("auto")
        target.generate(world.prompts(1), 200)
        assert target.coordinator.policy.current.fanout > 1
        return target.coordinator.totals.rollbacks

    assert rollbacks(16) == rollbacks(1)


def outcomes_of(expected, tops, chances, firsts=None):
    """(chance, row, token) for each, in the order of the tables."""
    tables = map(np.array, (expected, firsts or [0] * len(expected), tops, chances))
    odds = other_outcomes(*tables)
    return [(odds[row, place], row, tops[row][place]) for row, place in np.argwhere(odds >= 0)]


def test_outcomes_share_the_chance_that_the_chain_is_wrong():
    outcomes = outcomes_of([6, 8, 1], [[5, 6, 7], [8, 9, 4], [1, 2, 3]], [[0.5, 0.3, 0.2]] * 3)
    assert [outcome[1:] for outcome in outcomes] == [(0, 5), (0, 7), (1, 9), (1, 4), (2, 2), (2, 3)]
    first, later = 0.97 * 0.3**0.6, 0.97 * 0.5**0.6
    assert outcomes[0][0] == pytest.approx((1 - first) * 5 / 7)
    assert sum(outcome[0] for outcome in outcomes) == pytest.approx(1 - first * later**2)


def test_a_drafter_that_is_certain_leaves_no_chance_to_other_tokens():
    assert outcomes_of([5], [[5, 6]], [[1.0, 0.0]]) == [(0.0, 0, 6)]


def test_a_draft_that_the_drafter_would_not_make_is_expected_to_fail_and_no_other_sequence_with_it():
    outcomes = outcomes_of([9, 1, 9], [[5, 6], [1, 2], [3, 4]], [[0.75, 0.25]] * 3, firsts=[0, 0, 2])
    assert [outcome[1:] for outcome in outcomes] == [(0, 5), (0, 6), (1, 2), (2, 3), (2, 4)]
    assert [outcome[0] for outcome in outcomes] == pytest.approx([0.75, 0.25, 0, 0.75, 0.25])


def state_chances(engine, chance_at):
    """The engine's best token for a row's position gets that chance, and its second the rest."""
    forward = engine._forward

    def stating(feeds, top):
        chances = [chance_at(row, at + 1) for row, at in zip(feeds.rows, feeds.positions, strict=True)]
        tops = [[chance, 1 - chance, *[0.0] * 6][:top] for chance in chances] if top else []
        return forward(feeds, top)._replace(chances=chances, top_chances=tops)

    engine._forward = stating


def test_each_token_of_a_reply_has_its_chance_even_if_an_earlier_ask_drafted_it():
    drafter, target = scripted()
    state_chances(drafter.engine, lambda row, position: position / 255 - 1e-9)
    target.ask(new_entries([1], length=10))
    assert list(target.answers()[0].chances) == [10, 11, 12, 13]
    target.ask(new_entries([1], length=10, tested=2))
    assert list(target.answers()[0].chances) == [12, 13, 14, 15]
    target.ask(new_entries([1], length=10, tested=2), fanout=2)
    (reply,) = target.answers()
    assert [at for _, at, _ in reply.drafts] == [12, 10]
    assert list(reply.chances) == [12, 13, 14, 15, 255, 11, 12, 13]


def test_only_doubtful_drafts_are_fed_again_when_a_step_cannot_take_all_and_they_get_the_branches():
    drafter, target = scripted(step_rows=8)
    target.ask(new_entries([1, 2, 3, 4], length=1), depth=1)
    target.answers()
    doubtful = drafter.service.targets[target.name].held.sequences[3].row
    state_chances(drafter.engine, lambda row, position: 0.5 if (row, position) == (doubtful, 3) else 0.99)
    target.ask(new_entries([1, 2, 3, 4], length=2), depth=3)
    target.answers()
    drafter.engine.chains.clear()
    entries = new_entries([1, 2, 3, 4], length=2, tested=3)
    target.ask(entries, fanout=2)
    (reply,) = target.answers()
    assert_right(entries, reply)
    assert drafter.engine.chains == [[8], [8] * 3]
    assert (3, 3) in [draft[:2] for draft in reply.drafts[4:]]
