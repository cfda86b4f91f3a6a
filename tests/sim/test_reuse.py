"""Related requests, from a target through its drafters, on the virtual clock."""

import pytest

from spectre.draft.engine import Limits
from spectre.link.events import EventKind
from spectre.target import affinity
from tests.doubles.memory_fleet import OTHER, SCOPE, World, reference


def fleet(drafters=1, mode="hybrid", limits=None, **settings):
    world = World()
    nodes = [world.add_drafter(quality=1.0, limits=limits) for _ in range(drafters)]
    for node in nodes:
        node.engine.prefill_seconds = lambda tokens: 0.001 * tokens
    return world, world.add_target(mode, **settings), nodes


def prefilled(nodes):
    return sum(node.service.scheduler.prefilled_tokens for node in nodes)


def held(target):
    return sorted(len(drafter.sequences) for drafter in target.coordinator.fleet.drafters.values())


def questions(world, document, count):
    return [document + question for question in world.prompts(count, 20)]


@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel", "hybrid", "auto"])
@pytest.mark.parametrize("drafters", [1, 3])
def test_later_questions_are_drafted_from_the_start(mode, drafters):
    world, target, nodes = fleet(drafters, mode)
    (document,) = world.prompts(1, 1500)
    target.generate(questions(world, document, 1), 150, SCOPE)
    before = prefilled(nodes)
    reused = [target.generate([prompt], 40, SCOPE) for prompt in questions(world, document, 4)]
    assert prefilled(nodes) - before < 0.1 * 4 * 1500
    assert min(reused) > 2 * target.generate(questions(world, document, 1), 40, OTHER)
    assert prefilled(nodes) - before > 500


def test_each_chat_goes_back_to_the_drafter_that_has_it():
    world, target, nodes = fleet(3)
    # Too short to be recognised by: only the replies tell them apart.
    chats = questions(world, world.prompts(1, 40)[0], 6)
    for turn in range(3):
        before = prefilled(nodes)
        target.generate(chats, 600, SCOPE)
        assert not turn or prefilled(nodes) - before < 0.1 * sum(map(len, chats))
        target.idle(0.1)
        chats = [chat + reference(chat, 600) + world.prompts(1, 10)[0] for chat in [*chats[1:], chats[0]]]
    assert all(node.service.cache.reused_tokens for node in nodes)


@pytest.mark.parametrize(("keep", "shared"), [(1.0, 1472), (0.2, 256)])
def test_sixteen_at_once_are_prefilled_as_one_even_when_cut(keep, shared):
    world, target, nodes = fleet(context_keep=keep)
    target.generate(questions(world, world.prompts(1, 1500)[0], 16), 400, SCOPE)
    assert nodes[0].service.cache.reused_tokens == 15 * shared
    assert target.coordinator.totals.accepted_tokens > 16 * 100


@pytest.mark.parametrize(
    ("length", "scope", "spread"),
    [(1500, SCOPE, [0, 8]), (70, SCOPE, [4, 4]), (1500, None, [4, 4])],
    ids=["a long prefix", "a short one", "no scope"],
)
def test_requests_stay_together_as_far_as_their_prefix_is_worth_it(length, scope, spread):
    world, target, _ = fleet(2)
    for prompt in questions(world, world.prompts(1, length)[0], 8):
        target.start(prompt, 40, scope)
    assert held(target) == spread


def test_a_much_more_loaded_drafter_loses_its_claim():
    world, target, _ = fleet(2)
    for prompt in questions(world, world.prompts(1, 1500)[0], 40):
        target.start(prompt, 40, SCOPE)
    assert min(held(target)) > 12


def test_a_drafter_that_refuses_loses_its_claim():
    world, target, _ = fleet(2, limits=Limits(sequences=2, tokens=10**5, length=4096, step_rows=16))
    for prompt in questions(world, world.prompts(1, 1500)[0], 4):
        target.start(prompt, 1000, SCOPE)
    for _ in range(80):
        target.run_round()
    assert held(target) == [2, 2]


def test_a_drafter_that_reconnects_has_no_claim():
    world, target, nodes = fleet(2)
    request = target.start(world.prompts(1, 1500)[0], 40, SCOPE)
    drafters, marks = target.coordinator.fleet.drafters.values(), affinity.marks_of(request)
    assert sorted(drafter.seen.count(marks) for drafter in drafters) == [0, len(marks)]
    for node in nodes:
        target.post(target.now, EventKind.UP, node.name)
    target.idle(0.1)
    assert not any(drafter.seen.count(marks) for drafter in drafters)


def test_the_record_of_prefixes_is_bounded_and_forgets_their_ends_first():
    seen, first = affinity.Seen(), list(range(100))
    seen.add(first)
    seen.add(list(range(100, affinity.MOST_MARKS + 30)))
    assert seen.count(first) == 70
