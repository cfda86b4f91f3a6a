"""Trees: the likeliest nodes run first, they outlast rounds, and they take only memory that nothing needs."""

import numpy as np
import pytest

from spectre.draft.engine import Limits, own_slots
from spectre.draft.tree import chances_to_pass
from tests.doubles.memory_fleet import World, new_entries, prompt_of, right_drafts, scripted
from tests.doubles.toy_engine import VOCAB, reference

STEP = 0.002


def fork(drafter, target, entries, fanout=4):
    """Runs an ask as far as its first branches."""
    target.ask(entries, fanout=fanout)
    drafter.service.read()
    drafter.service.step()
    drafter.service.step()


def assert_right(entries, reply):
    """The trunks come first, and each branch continues its own guess, which no other makes."""
    assert reply.drafts[: len(entries)] == right_drafts(entries)
    paths = {number: new + tested for number, _, new, tested in entries}
    for number, position, (guess, *rest) in reply.drafts[len(entries) :]:
        prefix = paths[number][:position]
        assert [guess] != reference(prefix, 1)
        assert rest and rest == reference([*prefix, guess], len(rest))
    assert len({(number, at, tokens[0]) for number, at, tokens in reply.drafts}) == len(reply.drafts)
    assert list(map(len, reply.chances)) == [len(tokens) for _, _, tokens in reply.drafts]


def second_guess(text):
    return (reference(text, 1)[0] + 1) % VOCAB


@pytest.mark.parametrize("has_queue", [False, True])
@pytest.mark.parametrize("page", [1, 4, 16, 64])
def test_branches_fill_the_steps_that_the_trunks_need(page, has_queue):
    drafter, target = scripted(page=page, block=64)
    drafter.interruptible = not has_queue
    entries = new_entries([1, 2], length=14, tested=3)
    target.ask(entries, fanout=5)
    (reply,) = target.answers()
    assert drafter.engine.step_sizes[0] == 34 and max(drafter.engine.step_sizes[1:]) == 10
    assert len(drafter.engine.step_sizes) == 4
    assert_right(entries, reply)
    assert {draft[:2] for draft in reply.drafts[2:]} == {(n, at) for n in (1, 2) for at in (14, 15, 16, 17)}


def test_the_rows_go_to_the_sequence_whose_outcome_is_in_doubt():
    drafter, target = scripted()
    forward = drafter.engine._forward

    def stating(feeds, top):
        owners = {row: owner for row, owner, *_ in feeds.forks}
        doubtful = drafter.service.targets[target.name].held.sequences[3].row
        best = np.array([[0.4 if owners.get(row, row) == doubtful else 0.999] for row in feeds.rows])
        others = (1 - best) * 0.5 ** np.arange(1, top)
        return forward(feeds, top)._replace(probabilities=np.hstack([best, others]))

    drafter.engine._forward = stating
    target.ask(entries := new_entries([1, 2, 3, 4], length=2, tested=3), fanout=2)
    (reply,) = target.answers()
    assert_right(entries, reply)
    assert len(reply.drafts) > 7 and {number for number, _, _ in reply.drafts[4:]} == {3}


@pytest.mark.parametrize("has_queue", [False, True])
@pytest.mark.parametrize("steps", [1, 3, 9])
def test_trees_grow_for_the_seconds_that_the_ask_gives(steps, has_queue):
    drafter, target = scripted()
    drafter.interruptible = not has_queue
    target.ask(new_entries([1]), depth=16, fanout=2, least=1, seconds=(steps + 0.5) * STEP * 1.02)
    (reply,) = target.answers()
    assert sum(seconds for _, _, seconds in reply.timings) <= (max(steps, 2) + 0.5) * STEP * 1.02
    assert len(drafter.engine.step_sizes) >= steps


@pytest.mark.parametrize("page", [1, 16])
def test_a_branch_that_came_true_is_never_computed_again(page):
    drafter, target = scripted(page=page)
    prompt = prompt_of(1, 14)
    target.ask(new_entries([1], length=14, tested=3), depth=6, fanout=8)
    drafts = target.answers()[0].drafts
    text = [*prompt, second_guess(prompt)]
    (known,) = [tokens[1:] for _, at, tokens in drafts if (at, tokens[0]) == (14, text[-1])]
    drafter.engine.step_sizes.clear()
    target.ask([(1, 14, text[-1:], [])], depth=len(known))
    assert target.answers()[0].drafts == [(1, 15, known)] and len(known) > 2
    assert not drafter.engine.step_sizes
    target.ask([(1, 15, [], [])], depth=len(known) + 2)
    assert target.answers()[0].drafts == [(1, 15, reference(text, len(known) + 2))]
    assert drafter.engine.step_sizes == [1, 1]
    row = drafter.service.targets[target.name].held.sequences[1].row
    assert drafter.engine.context(row, 15 + len(known)) == text + known


def paths_in(tokens, parents):
    paths = [[]]
    for token, parent in zip(tokens, parents, strict=True):
        paths.append([*paths[parent], token])
    return paths[1:]


@pytest.mark.parametrize("nodes", [3, 15, 63])
def test_a_draft_is_a_tree_of_the_likeliest_nodes_if_the_target_takes_one(nodes):
    _, target = scripted()
    prompt = prompt_of(1, 5)
    target.ask(new_entries([1], length=5), depth=5, fanout=16, ahead=False, nodes=nodes, floor=0.004)
    (reply,) = target.answers()
    ((_, position, tokens),), (parents,) = reply.drafts, reply.parents
    paths = paths_in(tokens, parents)
    assert position == 5 and len(set(map(tuple, paths))) == len(tokens) == nodes
    assert paths[: min(nodes, 5)] == [reference(prompt, count + 1) for count in range(min(nodes, 5))]
    assert ([second_guess(prompt)] in paths) == (nodes > 3)
    for *before, token in paths:
        assert (token - reference(prompt + before, 1)[0]) % VOCAB < 8


def test_a_look_ahead_leaves_a_tree_under_test_from_its_side_branches_too():
    _, target = scripted()
    prompt = prompt_of(1, 5)
    target.ask(new_entries([1], length=5), depth=2, fanout=4, ahead=False, nodes=15)
    target.answers()
    side = [second_guess(prompt)]
    side += reference(prompt + side, 1)
    branches = [(1, side, bytes([0, 3]))]
    target.ask([(1, 5, [], reference(prompt, 2))], depth=6, fanout=16, nodes=15, branches=branches)
    (reply,) = target.answers()
    after = {
        parents[0]: (position, tokens[:3])
        for (_, position, tokens), parents in reversed([*zip(reply.drafts, reply.parents, strict=True)])
    }
    assert after[2] == (7, reference(prompt, 5)[2:]) and after[4] == (7, reference(prompt + side, 3))


@pytest.mark.parametrize("parents", [bytes([9, 0]), bytes([0]), bytes([0, 1, 2, 3]), bytes(2), b""])
def test_branches_that_make_no_tree_do_no_harm(parents):
    _, target = scripted()
    entries = new_entries([1], length=5, tested=2)
    target.ask(entries, fanout=4, branches=[(1, [7, 7], parents), (2, [1], bytes(1))])
    assert target.answers()[0].drafts[:1] == right_drafts(entries)


@pytest.mark.parametrize("page", [1, 4, 16, 64])
def test_branch_memory_counts_toward_the_share_until_no_sequence_is_left(page):
    drafter, target = scripted(page=page, block=64, tokens=4096)
    cache, engine = drafter.service.cache, drafter.engine
    fork(drafter, target, new_entries([1], length=14, tested=3))
    slots = len(engine.cells) + len(engine.fork_rows) * own_slots(page)
    assert cache.tokens_held == len(engine.kv) == 128 + slots > 128
    target.ask([], depth=0, closed=[1])
    target.answers()
    assert cache.tokens_held == len(engine.kv) == len(engine.rows) == 0


def test_branches_take_half_of_the_spare_rows_and_slots_however_long_they_want_more():
    drafter, target = scripted(rows=41, slots=160 + 100)
    target.ask(new_entries([1], length=14, tested=3), depth=16, fanout=64, nodes=63)
    target.answers()
    assert (len(drafter.engine.fork_rows), len(drafter.engine.cells)) == (20, 50)


def test_cells_are_used_again_so_a_long_reply_takes_no_more():
    world = World()
    drafter, target = world.add_drafter(), world.add_target("auto", trees=(16,))
    target.start(world.prompts(1)[0], 4000)
    sizes = []
    for _ in range(3):
        for _ in range(50):
            target.run_round()
        sizes.append(len(drafter.engine.cells))
    assert 0 < sizes[-1] <= 1.5 * sizes[0] and sizes[-1] < 1024


@pytest.mark.parametrize("short_of", [{"tokens": 32}, {"slots": 128}, {"rows": 2}, {"can_branch": False}])
def test_without_memory_for_branches_each_sequence_gets_its_trunk(short_of):
    _, target = scripted(**short_of)
    entries = new_entries([1], length=14, tested=3)
    target.ask(entries, fanout=4)
    assert target.answers()[0].drafts == right_drafts(entries)


@pytest.mark.parametrize("short_of", [{"tokens": 64}, {"slots": 64, "tokens": 200}, {"rows": 3}])
def test_branches_give_way_before_a_sequence_is_refused_or_evicted(short_of):
    drafter, first, second = scripted(2, **short_of)
    entries = new_entries([1], length=14, tested=3)
    fork(drafter, first, entries)
    assert drafter.engine.fork_rows
    second.ask(others := new_entries([1, 2][: 1 + ("rows" in short_of)], length=14, tested=3))
    assert first.answers()[0].drafts == right_drafts(entries)
    assert second.heard()[0].drafts == right_drafts(others)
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


def test_branches_leave_a_step_that_another_target_needs():
    drafter, first, second = scripted(2, step_rows=8)
    entries, others = new_entries([1], tested=3), new_entries(range(7))
    first.ask(entries, fanout=8)
    second.ask(others)
    assert first.answers()[0].drafts[:1] == right_drafts(entries)
    assert second.heard()[0].drafts == right_drafts(others)
    assert drafter.engine.step_sizes[:4] == [8] * 4 and len(drafter.engine.step_sizes) == 5


def test_targets_share_the_spare_rows_evenly():
    drafter, *targets = scripted(2, step_rows=12)
    entries = new_entries([1], tested=3)
    for target in targets:
        target.ask(entries, fanout=8)
    replies = [target.answers()[0] for target in targets]
    assert_right(entries, replies[0])
    assert replies[0] == replies[1] and drafter.engine.step_sizes == [8, 12, 12, 12]


def test_a_batch_larger_than_a_step_gets_its_trunks_first():
    drafter, target = scripted(step_rows=4)
    entries = new_entries(range(5))
    target.ask(entries, fanout=4)
    assert_right(entries, target.answers()[0])
    assert len(drafter.engine.step_sizes) == 5


def test_a_drafter_that_takes_turns_with_its_users_makes_no_branches():
    drafter, target = scripted()
    target.ask(new_entries([1], tested=3), fanout=4)
    drafter.service.run(local_present=True)
    (reply,) = target.heard()
    assert (len(reply.drafts), reply.fanout, reply.shared) == (1, 1, True)


def test_paged_branches_save_rollbacks_as_unpaged_ones_do():
    def rollbacks(**limits):
        world = World()
        world.add_drafter(step_seconds=0.004, limits=Limits(48, 10**6, 10**5, 64, **limits))
        target = world.add_target("auto")
        target.generate(world.prompts(1), 200)
        return target.coordinator.totals.rollbacks

    assert rollbacks(page=16) == rollbacks(page=1) < 0.7 * rollbacks(can_branch=False)


def test_the_other_guesses_share_the_chance_that_the_first_is_wrong():
    unsure, certain = chances_to_pass(np.array([[0.5, 0.3, 0.2], [1.0, 0.0, 0.0]]))
    first = 0.98 * 0.5**0.6
    assert unsure == pytest.approx(255 * np.array([first, 0.6 * (1 - first), 0.4 * (1 - first)]), abs=1)
    assert certain == [250, 1, 1]


def test_each_token_of_a_reply_has_its_chance_even_if_an_earlier_ask_drafted_it():
    drafter, target = scripted()
    forward = drafter.engine._forward

    def stating(feeds, top):
        stated = ((np.array(feeds.positions)[:, None] + 0.5) / 255 / 0.98) ** (1 / 0.6)
        return forward(feeds, top)._replace(probabilities=stated.repeat(top, axis=1))

    drafter.engine._forward = stating
    target.ask(new_entries([1], length=10))
    assert target.answers()[0].chances == [bytes([10, 11, 12, 13])]
    target.ask(new_entries([1], length=10, tested=2))
    assert target.answers()[0].chances == [bytes([12, 13, 14, 15])]
    assert drafter.engine.step_sizes == [10] + [1] * 5
