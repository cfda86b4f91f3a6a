"""A drafter whose state can only be copied. The toy engine checks the state that each forward begins from."""

import pytest

from spectre.draft import tuning
from spectre.draft.engine import Limits
from spectre.link.protocol import Notice
from spectre.settings import MODES
from spectre.sim.network import Wire
from tests.doubles.memory_fleet import SCOPE, World, prompt_of, scripted
from tests.doubles.toy_engine import VOCAB, reference

LIMITS = Limits(sequences=48, tokens=10**6, length=10**5, step_rows=64, is_recurrent=True)
PROMPT = prompt_of(1, 100)


def prefilled(targets=1):
    drafter, *targets = scripted(targets, is_recurrent=True)
    for target in targets:
        target.ask([(0, 0, PROMPT, [])], depth=0, scope=SCOPE)
        assert target.answers()[-1] == Notice(ready=[0])
    return drafter, *targets


def drafts_after(target, start, delta, tested, **options):
    target.ask([(0, start, delta, tested)], **options)
    (reply,) = target.answers()
    ((_, _, tokens),) = reply.drafts
    return tokens


@pytest.mark.parametrize("accepted", range(4))
def test_a_repair_at_width_4_feeds_no_token_again(accepted):
    drafter, target = prefilled()
    tested = drafts_after(target, len(PROMPT), [], [], depth=3)
    drafts_after(target, len(PROMPT), [], tested, depth=4, fanout=4)
    delta = [*tested[:accepted], (reference(PROMPT, 4)[accepted] + 1) % VOCAB]
    steps = drafter.service.scheduler.steps
    assert drafts_after(target, len(PROMPT), delta, [], depth=3) == reference(PROMPT + delta, 3)
    assert drafter.service.scheduler.steps == steps + 3


@pytest.mark.parametrize("accepted", range(16))
def test_a_rollback_past_the_copies_catches_up_from_an_earlier_one(accepted):
    _, target = prefilled()
    tested = drafts_after(target, len(PROMPT), [], [], depth=15)
    drafts_after(target, len(PROMPT), [], tested, depth=16)
    delta = [*tested[:accepted], (reference(PROMPT, 16)[accepted] + 1) % VOCAB]
    assert drafts_after(target, len(PROMPT), delta, []) == reference(PROMPT + delta, 4)


def test_a_long_gap_costs_two_forwards_and_a_rollback_into_it_only_the_drafts():
    drafter, target = prefilled()
    scheduler, delta, tested = drafter.service.scheduler, prompt_of(2, 20), prompt_of(3, 15)
    steps = scheduler.steps
    assert drafts_after(target, len(PROMPT), delta, tested) == reference(PROMPT + delta + tested, 4)
    assert scheduler.steps == steps + 2 + 4
    text, computed = PROMPT + delta, scheduler.prefilled_tokens
    assert drafts_after(target, len(text), [*tested[:9], 0], []) == reference([*text, *tested[:9], 0], 4)
    assert scheduler.prefilled_tokens == computed + 10


def test_taking_back_committed_tokens_is_a_prefill_in_chunks():
    drafter, target = prefilled()
    drafts_after(target, len(PROMPT), [], [])
    target.ask([(0, 90, PROMPT[90:95], [])])
    answers = target.answers()
    assert Notice(prefilling=[0]) in answers and answers[-1] == Notice(ready=[0])
    assert drafts_after(target, 95, [], []) == reference(PROMPT[:95], 4)
    assert not drafter.service.cache.reused_tokens


def test_a_target_that_is_always_behind_leaves_steps_for_another():
    drafter, hasty, patient = prefilled(2)
    patient.ask([(0, len(PROMPT), [], [])])
    for turn in range(8):
        hasty.ask([(0, len(PROMPT), [], prompt_of(turn + 5, tuning.CATCH_UP_STEPS + 5))])
        drafter.service.read()
        drafter.service.step()
    (reply,) = patient.heard()
    assert reply.drafts == [(0, len(PROMPT), reference(PROMPT, 4))]


@pytest.mark.parametrize("mode", MODES)
def test_it_speeds_a_target_up_about_as_an_ordinary_drafter_does(mode):
    def speed(limits):
        world = World()
        world.add_drafter(quality=0.8, limits=limits)
        return world.add_target(mode).generate(world.prompts(4), 300)

    assert speed(LIMITS) > 0.85 * speed(LIMITS._replace(is_recurrent=False))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", MODES)
def test_a_faulty_network_and_copied_drafts_never_leave_a_wrong_state(mode, seed):
    world = World(seed, Wire(loss=0.04 * seed, duplication=0.1, jitter=0.02 * (seed % 3)))
    drafter = world.add_drafter(limits=LIMITS._replace(step_rows=(64, 3)[seed % 2], chunk=40))
    target = world.add_target(mode, widths=(2, 4, 8), no_lookup=seed < 2)
    target.generate(world.prompts(6), 200)
    assert target.coordinator.totals.accepted_tokens > 50
    target.idle(20)
    assert not drafter.engine.rows
