"""The budget of each text that `auto` lets a drafter see."""

from dataclasses import replace
from itertools import groupby

import pytest

from spectre.draft.engine import Limits
from spectre.policy.context import BUDGETS, FIRST_BUDGET, NO_BUDGET, cut_of
from tests.doubles.memory_fleet import SCOPE, World
from tests.sim.scenarios import Conditions, Serving

# A step reads 10,000 tokens of context in the time that it takes without any.
CROWD = Conditions(users=16, prompt=6000, reply=3000, draft_kv_seconds=1.6e-7, cut_quality=0.92)


def context_of(target):
    return target.coordinator.policy.context


def views(target):
    return [placement.length for placement in target.coordinator.fleet.placements.of.values()]


def budgets(serving, rounds):
    return [(serving.gain(1), context_of(serving.target).view.budget)[1] for _ in range(rounds)]


def slowed_by_context(quality=0.9, **limits):
    world = World()
    drafter = world.add_drafter(quality, limits=Limits(48, 10**6, 10**5, 64)._replace(**limits))
    drafter.engine.context_seconds = 2e-6
    return world, drafter, world.add_target("auto")


@pytest.mark.parametrize("budget", [17, 512, 8144])
def test_a_view_has_more_than_half_the_budget_and_moves_once_in_half_a_budget(budget):
    cuts = {length: cut_of(10, length, 1.0, budget) for length in range(10, 5 * budget)}
    assert all(skip == 0 for length, (_, skip) in cuts.items() if length <= budget)
    assert all(budget / 2 < n - skip <= budget for n, (_, skip) in cuts.items() if n > budget)
    assert len(set(cuts.values())) <= 10


@pytest.mark.parametrize("length", [4000, 40_000])
def test_a_given_share_is_the_papers_rule_however_long_the_reply(length):
    assert cut_of(4000, length, 0.1, NO_BUDGET) == (200, 3600)


@pytest.mark.parametrize(("keep", "seen"), [(1.0, 6000), (0.5, 3000)])
def test_a_given_share_holds_under_any_load(keep, seen):
    serving = Serving(replace(CROWD, users=4), context_keep=keep)
    serving.gain(100)
    placements = serving.target.coordinator.fleet.placements.of.values()
    assert {p.request.prompt_length - p.skip for p in placements} == {seen}


def test_the_budget_follows_the_load_and_rests_in_between():
    serving, whole = Serving(CROWD), Serving(CROWD, context_keep=1.0)
    assert budgets(serving, 150)[-1] <= 1024 and whole.gain(150)
    assert serving.gain(100) > 1.3 * whole.gain(100)
    assert len(list(groupby(budgets(serving, 300)))) <= 2
    serving.change(replace(CROWD, users=1, draft_kv_seconds=2e-9))
    assert min(budgets(serving, 600)[250:]) >= 4096 and min(views(serving.target)) > 2048


def test_a_fresh_server_does_not_prefill_long_prompts_whole():
    serving = Serving(replace(CROWD, prompt=30_000))
    serving.gain(150)
    assert serving.drafter.service.scheduler.prefilled_tokens < 2 * FIRST_BUDGET * CROWD.users


def test_a_crowd_is_cut_as_it_arrives():
    serving = Serving(replace(CROWD, users=1, draft_kv_seconds=1e-8))
    assert budgets(serving, 300)[-1] >= 4096
    serving.change(replace(CROWD, users=48, draft_kv_seconds=1e-8))
    serving.target.submit([[number + at for at in range(6000)] for number in range(47)], 1000, 0.0)
    before = serving.drafter.service.scheduler.prefilled_tokens
    serving.gain(60)
    assert len(views(serving.target)) == 48
    assert serving.drafter.service.scheduler.prefilled_tokens - before < 48 * 6000 / 2


def test_long_replies_are_cut_again_by_turns_and_cheaply():
    world, drafter, target = slowed_by_context(quality=1.0)
    requests = [target.start(prompt, 5000) for prompt in world.prompts(8, 50)]
    for _ in range(20):
        target.run_round()
    placements, unready, longest = target.coordinator.fleet.placements.of.values(), [], []
    while len(target.running) == 8:
        unready.append(sum(not placement.ready for placement in placements))
        longest.append(max(views(target)))
        target.run_round()
    assert 0 < max(unready) <= 2 and sum(unready) < 0.05 * 8 * len(unready)
    assert max(longest[len(longest) // 2 :]) < 1100 and len(unready) < 5000 / 2.5
    assert drafter.service.scheduler.prefilled_tokens < 1.2 * sum(len(request.tokens) for request in requests)


def test_short_requests_stay_whole_beside_long_ones():
    world, _, target = slowed_by_context()
    short, long = (target.start(world.prompts(1, length)[0], 300) for length in (100, 9000))
    for _ in range(70):
        target.run_round()
    placements, policy = target.coordinator.fleet.placements.of, target.coordinator.policy
    assert placements[short].skip == 0 and placements[long].length <= FIRST_BUDGET
    status, share = policy.context.status(policy.state), sum(views(target)) / len(short.tokens + long.tokens)
    assert status["context_budget"] in BUDGETS and status["context_keep"] == pytest.approx(share, abs=0.05)


def test_questions_of_any_length_share_a_cut_document():
    world, drafter, target = slowed_by_context()
    (document,) = world.prompts(1, 9000)
    target.generate([document], 600, SCOPE)
    target.generate([document], 20, SCOPE)
    before, budget = drafter.service.scheduler.prefilled_tokens, context_of(target).view.budget
    for length in (5, 20, 35, 50):
        target.generate([document + world.prompts(1, length)[0]], 20, SCOPE)
    assert budget < 9000 and drafter.service.scheduler.prefilled_tokens - before < 4 * 70


@pytest.mark.parametrize("hurts", [False, True])
def test_a_cut_that_costs_too_much_acceptance_is_taken_back(hurts):
    serving = Serving(replace(CROWD, draft_kv_seconds=5e-8, reply=6000, cut_quality=0.3 if hurts else 1.0))
    is_cut = [budget < CROWD.prompt for budget in budgets(serving, 600)[300:]]
    assert is_cut == [not hurts] * 300


@pytest.mark.parametrize(("limit", "drafted"), [({"tokens": 9000}, 8), ({"sequences": 6}, 6)])
def test_a_full_drafter_gets_a_budget_that_fits_everyone_if_that_helps(limit, drafted):
    world, drafter, target = slowed_by_context(**limit)
    drafter.engine.context_seconds = 0.0
    for prompt in world.prompts(8, 2000):
        target.start(prompt, 3000)
    for _ in range(400):
        target.run_round()
    (held,) = target.coordinator.fleet.usable
    assert held.count_ready() >= drafted - 1 and len(held.sequences) >= drafted
    assert drafted == 8 or context_of(target).view.budget > BUDGETS[0]
