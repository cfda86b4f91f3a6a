"""What a drafter launches for an ask: steps of bounded size, and the engine's own times."""

import pytest

from spectre.draft.engine import Limits
from spectre.settings import MODES, Settings
from spectre.sim.drafter import LocalRequests
from tests.doubles.memory_fleet import World, new_entries, prompt_of, right_drafts, scripted
from tests.doubles.toy_engine import reference


def test_an_ask_starts_with_the_catch_up():
    drafter, target = scripted()
    entries = new_entries([1, 2], length=5, tested=2)
    target.ask(entries)
    (reply,) = target.answers()
    assert drafter.engine.step_sizes == [14, 2, 2, 2]
    assert (reply.round, reply.drafts, reply.superseded, reply.shared) == (
        1,
        right_drafts(entries),
        False,
        False,
    )
    assert reply.timings == [(14, 1, pytest.approx(0.00228)), (2, 3, pytest.approx(3 * 0.00204))]


def test_targets_share_steps_until_the_first_has_its_drafts():
    drafter, first, second = scripted(2)
    short, long = new_entries([1, 2], length=3), new_entries([3], length=2)
    first.ask(short, depth=2)
    second.ask(long, depth=5)
    assert first.answers()[0].drafts == right_drafts(short, 2)
    assert second.heard()[0].drafts == right_drafts(long, 5)
    assert drafter.engine.step_sizes == [8, 3, 1, 1, 1]
    held = drafter.service.targets.values()
    assert [(target.steps, target.rows) for target in held] == [(2, 8), (5, 6)]
    assert (drafter.service.scheduler.steps, drafter.service.scheduler.drafted_tokens) == (5, 14)


@pytest.mark.parametrize(("has_queue", "steps"), [(False, 2), (True, 3)])
def test_a_newer_ask_waits_only_for_the_steps_that_were_launched_and_keeps_their_progress(has_queue, steps):
    drafter, target = scripted()
    drafter.interruptible = not has_queue
    entries = new_entries([1])
    target.ask(entries, depth=8)
    target.ask(entries, depth=8, after=0.003)
    old, new = target.answers()
    assert old.superseded and not old.drafts and drafter.service.faults.superseded_asks == 1
    assert (old.timings[0][1], drafter.engine.step_sizes) == (steps, [1] * 8)
    assert new.drafts == right_drafts(entries, 8)


def test_a_surviving_lookahead_is_continued_and_a_wrong_one_rolled_back():
    drafter, target = scripted()
    prompt = prompt_of(1, 6)
    right = reference(prompt, 12)
    target.ask([(1, 0, prompt, [])])
    target.answers()
    target.ask([(1, 6, right[:1], right[1:4])])
    assert target.answers()[0].drafts == [(1, 10, right[4:8])]
    other = [*right[1:3], (right[3] + 1) % 97]
    target.ask([(1, 7, other, [])])
    assert target.answers()[0].drafts == [(1, 10, reference(prompt + right[:1] + other, 4))]
    assert drafter.engine.step_sizes == [6, 1, 1, 1] + [1] * 8


def test_times_are_the_engines_and_leave_out_a_wait_behind_another_forward():
    drafter, target = scripted()
    engine = drafter.engine

    def queued(call):
        def wait_and_call(*arguments):
            drafter.now += 0.2
            return call(*arguments)

        return wait_and_call

    engine.launch, engine.prefill = queued(engine.launch), queued(engine.prefill)
    target.ask(new_entries([1]) + new_entries([2], length=300))
    _, reply, _ = target.answers()
    assert reply.timings == [(1, 4, pytest.approx(4 * 0.00202))]
    assert engine.chunks == [[64], [96], [140]]
    assert drafter.service.scheduler.busy_seconds == pytest.approx(4 * 0.00202 + 3 * 0.002)


def test_a_timer_that_says_zero_still_gives_a_legal_reply():
    drafter, target = scripted()
    drafter.engine.step_seconds = 0.0
    target.ask(new_entries([1]))
    assert 0 < target.answers()[0].timings[0][2] < 1e-4


def test_a_column_larger_than_a_step_is_shared_fairly():
    drafter, heavy, light = scripted(2, step_rows=8)
    many, few = new_entries(range(20), length=3), new_entries([1, 2])
    heavy.ask(many, depth=2)
    light.ask(few, depth=2)
    for _ in range(2):
        drafter.service.read()
        drafter.service.step()
    assert light.heard()[0].drafts == right_drafts(few, 2)
    assert heavy.answers()[0].drafts == right_drafts(many, 2)
    assert drafter.engine.step_sizes == [8] * 8 + [8, 8, 4]


def test_a_catch_up_longer_than_a_step_survives_newer_asks():
    drafter, target = scripted(step_rows=8)
    entries = new_entries([1, 2], length=20)
    for _ in range(5):
        target.ask(entries, depth=1)
        drafter.service.read()
        drafter.service.step()
    assert [reply.superseded for reply in target.heard()] == [True] * 4 + [False]
    target.ask(entries, depth=1)
    assert target.answers()[-1].drafts == right_drafts(entries, 1)
    assert sum(drafter.engine.step_sizes) <= 42


@pytest.mark.parametrize("mode", MODES)
def test_no_step_exceeds_a_small_graph(mode):
    world = World()
    drafter = world.add_drafter(limits=Limits(48, 10**6, 10**5, step_rows=8), step_seconds=2e-4, rows=200)
    target = world.add_target(mode, widths=(2, 4, 8))
    for batch in (1, 12):
        target.generate(world.prompts(batch), 40)
    assert max(drafter.engine.step_sizes) == 8
    assert target.coordinator.totals.accepted_tokens > 200


def test_drafts_pause_when_a_prefill_chunk_is_due():
    drafter, target = scripted()
    target.ask(new_entries([1]) + new_entries([2], length=41), depth=12)
    for _ in range(9):
        drafter.service.read()
        drafter.service.step()
    assert (len(drafter.engine.step_sizes), drafter.engine.chunks) == (8, [[41]])
    assert [type(message).__name__ for message in target.answers()] == ["Notice", "Notice", "Reply"]


def test_a_chunk_runs_once_in_eight_steps_even_after_a_long_run_without_one():
    drafter, target = scripted(chunk=32)
    target.ask(new_entries([1]), depth=12)
    target.answers()
    target.ask(new_entries([2]) + new_entries([3], length=200), depth=16)
    forwards = []
    for _ in range(18):
        drafter.service.read()
        drafter.service.step()
        forwards.append((len(drafter.engine.chunks), len(drafter.engine.step_sizes) - 12))
    assert [forwards[at] for at in (0, 8, 9, 17)] == [(1, 0), (1, 8), (2, 8), (2, 16)]


def test_prefill_chunks_count_toward_a_burst():
    drafter, target = scripted(chunk=32)
    target.ask(new_entries([1], length=1000), depth=0)
    drafter.service.run(local_present=True)
    assert len(drafter.engine.chunks) == drafter.service.scheduler.valve.longest_burst == 10


@pytest.mark.parametrize(("priority", "burst"), [(True, 3), (True, 10), (False, 1)])
@pytest.mark.parametrize("interruptible", [True, False])
def test_the_valve_bounds_the_wait_of_a_simulated_drafters_users(priority, burst, interruptible):
    world = World()
    drafter = world.add_drafter()
    drafter.interruptible = interruptible
    valve = drafter.service.scheduler.valve
    steps = max(burst, 3)
    valve.retune(Settings("draft", draft_priority=priority, max_draft_priority_steps=steps, take_turns=True))
    target = world.add_target("ordinary", widths=(16,))
    drafter.now, drafter.local = target.now, LocalRequests(batches=10**6, seconds=0.005)
    target.generate(world.prompts(2, length=3), 100)
    assert burst * 0.002 < max(drafter.local.waits) <= burst * 0.002 * 1.4
    assert valve.longest_burst == burst
    assert valve.openings > 0
    assert target.coordinator.totals.accepted_tokens > 20
