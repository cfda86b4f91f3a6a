"""Drafts in the batches of a simulated drafter's own users, against taking turns with them."""

import random

import numpy as np
import pytest

from spectre.draft import tuning
from spectre.link.protocol import Notice, Reply
from spectre.settings import Settings
from spectre.sim.drafter import LocalRequests
from tests.doubles.memory_fleet import World, new_entries, right_drafts, scripted
from tests.doubles.related_asks import RelatedAsks, assert_right_kv
from tests.draft.test_random_asks import ask_at_random, count_right_drafts

STEP = 0.002


def share(drafter, settings=None, **users):
    drafter.service.scheduler.valve.retune(Settings("draft", **settings or {}))
    drafter.local = LocalRequests(**{"batches": 10**6, "seconds": STEP} | users)
    return drafter.local


def run(drafter, batches=10**4):
    """Until the draft work is done. Returns how many of the users' batches that took."""
    local, scheduler = drafter.local, drafter.service.scheduler
    began = local.batches
    while began - local.batches < batches:
        drafter.act()
        if not (scheduler.has_work or drafter.inbox or drafter._pass):
            break
    return began - local.batches


def timed(targets=1, **limits):
    """A drafter that has timed a step of its own."""
    drafter, *targets = scripted(targets, **limits)
    targets[0].ask(new_entries([99]), depth=1)
    targets[0].ask([], depth=0, closed=[99], after=STEP)
    targets[0].answers()
    return drafter, *targets


def test_every_step_of_a_chain_is_mixed_and_no_user_waits():
    drafter, target = timed()
    local, entries = share(drafter), new_entries([1, 2], length=5, tested=2)
    target.ask(entries, depth=6)
    run(drafter)
    (reply,) = target.heard()
    assert reply.drafts == right_drafts(entries, 6) and not reply.shared
    assert [timing[:2] for timing in reply.timings] == [(14, 1), (2, 5)]
    assert drafter.service.scheduler.merged_steps == 6 and max(local.waits) == 0


def test_taking_turns_merges_nothing_and_says_that_it_is_shared():
    drafter, target = timed()
    local, entries = share(drafter, {"take_turns": True}), new_entries([1, 2])
    target.ask(entries, depth=6, fanout=2)
    run(drafter)
    (reply,) = target.heard()
    assert (reply.drafts, reply.shared) == (right_drafts(entries, 6), True)
    assert drafter.service.scheduler.merged_steps == 0 and max(local.waits) > 6 * STEP


def measure(settings, **users):
    """The target's tokens a second, and the p99 wait of its drafter's users in steps."""
    world = World()
    drafter, target = world.add_drafter(), world.add_target("auto", widths=(2, 4, 8))
    target.generate(world.prompts(1), 100)
    drafter.now = max(drafter.now, target.now)
    local = share(drafter, settings, **users)
    speed = sum(target.generate(world.prompts(1, 80), 150) for _ in range(24)) / 24
    return speed, np.percentile(local.waits or [0], 99) / STEP


def test_with_users_always_present_merging_is_better_for_both_sides():
    alone, _ = measure({}, batches=0)
    merged, in_turns = (measure({"take_turns": turns}, token_seconds=STEP / 100) for turns in (False, True))
    assert merged[0] > 0.88 * alone > 1.05 * in_turns[0]
    assert merged[1] == 0 and in_turns[1] > 3


@pytest.mark.parametrize(("priority", "mixes"), [(True, False), (False, True)])
def test_drafts_with_priority_leave_a_batch_that_is_far_slower_than_their_step(priority, mixes):
    drafter, target = timed()
    local, scheduler = (
        share(drafter, {"draft_priority": priority}, seconds=5 * STEP),
        drafter.service.scheduler,
    )
    for number, expected in enumerate((mixes, True)):
        for _ in range(tuning.TIMED_BATCHES):
            run(drafter)
        merged, entries = scheduler.merged_steps, new_entries([number])
        target.ask(entries, depth=6)
        run(drafter)
        (reply,) = target.heard()
        assert reply.drafts == right_drafts(entries, 6)
        assert (scheduler.merged_steps - merged, reply.shared) == (6 * expected, not expected)
        local.seconds = STEP


@pytest.mark.parametrize(("priority", "sizes", "merged"), [(True, [6] * 2, 0), (False, [3] * 4, 4)])
def test_drafts_with_priority_do_not_squeeze_into_too_few_spare_tokens(priority, sizes, merged):
    drafter, target = timed(step_rows=8)
    share(drafter, {"draft_priority": priority}, rows=5)
    target.ask(entries := new_entries(range(6)), depth=2)
    run(drafter)
    assert target.heard()[0].drafts == right_drafts(entries, 2)
    assert (drafter.engine.step_sizes[1:], drafter.service.scheduler.merged_steps) == (sizes, merged)


@pytest.mark.parametrize(("row_cost", "least", "most"), [(0.2, 4, 4), (0.02, 6, 8), (0.001, 32, 32)])
def test_branches_get_the_rows_that_cost_the_users_little(row_cost, least, most):
    drafter, target = timed()
    share(drafter, {"draft_priority": False}, seconds=2 * STEP, token_seconds=2 * STEP * row_cost)
    run(drafter)
    for number in range(30):
        target.ask(
            new_entries([number], tested=4), depth=8, nodes=63, fanout=32, closed=[number - 1][:number]
        )
        run(drafter)
    assert least <= max(target.heard()[-1].timings[1:])[0] <= most


def test_each_side_runs_alone_now_and_then_to_be_timed():
    drafter, target = timed()
    local = share(drafter)
    for number in range(40):
        target.ask(new_entries([number]), depth=16)
        run(drafter)
    assert sum(wait > 0 for wait in local.waits) == 40 * 16 // tuning.MIXES_BETWEEN_TIMINGS
    assert max(local.waits) < 1.1 * STEP


def test_a_short_prompt_is_mixed_in_beside_drafts():
    drafter, target = timed()
    local, entries = share(drafter), new_entries([1]) + new_entries([2], length=60)
    target.ask(entries, depth=4)
    run(drafter)
    _, reply, notice = target.heard()
    assert (reply.drafts, notice) == (right_drafts(entries[:1]), Notice(ready=[2]))
    assert max(local.waits) == 0 and drafter.service.scheduler.prefilled_tokens == 60
    assert_right_kv(drafter.service, drafter.engine.context)


@pytest.mark.parametrize(("take_turns", "in_a_row"), [(False, 1), (True, 10)])
def test_users_wait_out_one_chunk_of_a_long_prompt_at_a_time(take_turns, in_a_row):
    drafter, target = timed(length=10**5)
    target.ask(new_entries([0], length=500), depth=0)  # Chunks grow beyond what mixing could match.
    target.answers()
    local = share(drafter, {"take_turns": take_turns})
    target.ask(new_entries([1], length=30_000), depth=0)
    drafter.engine.prefill_seconds = lambda tokens: 0.02
    run(drafter, batches=2)
    assert max(local.waits) == pytest.approx(in_a_row * 0.02)


@pytest.mark.parametrize(("priority", "steps"), [(True, 3), (True, 10), (False, 1)])
def test_a_users_prefill_waits_for_at_most_k_mixed_steps(priority, steps):
    drafter, target = timed()
    settings = {"draft_priority": priority, "max_draft_priority_steps": steps}
    local, valve = share(drafter, settings, prompt_every=1), drafter.service.scheduler.valve
    target.ask(entries := new_entries([1]), depth=16)
    run(drafter)
    assert target.heard()[0].drafts == right_drafts(entries, 16)
    assert max(held for held, _ in local.chunks) == valve.longest_burst == steps and valve.openings


@pytest.mark.parametrize(
    ("take_turns", "holds", "token_seconds", "longest"),
    [
        (False, True, 0.001, 0.1),
        (True, True, 0.001, 2.0),
        (False, False, 0.001, 2.0),
        (False, True, 2e-5, 0.04),
    ],
    ids=["cut", "taking turns", "no sequence held", "quick enough"],
)
def test_a_users_long_prefill_is_cut_so_that_drafts_get_past_it(take_turns, holds, token_seconds, longest):
    drafter, target = timed()
    if holds:
        target.ask(new_entries([1]))
    users = {"prompt_every": 5, "prompt_tokens": 2000, "token_seconds": token_seconds}
    local = share(drafter, {"take_turns": take_turns}, **users)
    while len(local.chunks) < 30:
        run(drafter)
    # The first is what shows their cost.
    assert max(tokens for _, tokens in local.chunks[1:]) * token_seconds == pytest.approx(longest, rel=0.05)


def test_a_drafter_is_shared_while_a_users_prompt_takes_several_batches():
    drafter, target = timed()
    target.ask(new_entries([1]))
    local = share(drafter, prompt_every=1, prompt_tokens=2000, token_seconds=1e-4)
    while len(local.chunks) < 2:
        run(drafter)
    target.ask(new_entries([2]))
    run(drafter)
    assert target.heard()[-1].shared


@pytest.mark.parametrize("steps_run", [0, 2])
def test_a_mixed_chain_is_finished_alone_when_the_users_leave(steps_run):
    drafter, target = timed()
    local = share(drafter)
    target.ask(entries := new_entries([1, 2], length=3), depth=6)
    run(drafter, batches=steps_run)
    if not steps_run:
        drafter.act()
    assert drafter.service.scheduler.mixed
    local.batches = 0
    assert target.answers()[0].drafts == right_drafts(entries, 6)
    assert drafter.service.scheduler.merged_steps == steps_run


def test_a_newer_ask_cuts_a_mixed_chain_short_and_keeps_its_progress():
    drafter, target = timed()
    share(drafter)
    target.ask(entries := new_entries([1]), depth=8)
    target.ask(entries, depth=8, after=2.5 * STEP)
    run(drafter)
    old, new = target.heard()
    assert old.superseded and new.drafts == right_drafts(entries, 8)
    assert drafter.service.scheduler.merged_steps == 8


def shake(draw, drafter):
    """Runs a little, while users come and go and need memory."""
    local, service = drafter.local, drafter.service
    if draw.random() < 0.1:
        local.batches, local.rows = draw.choice([0, 3, 40]), draw.choice([1, 1, 3, 14, 16])
        local.seconds = draw.choice([STEP, STEP, 4 * STEP])
    for _ in range(draw.randint(0, 8)):
        if drafter.next_time() < float("inf"):
            drafter.act()
        if draw.random() < 0.02 and not drafter._pass:
            service.give_way()


@pytest.mark.parametrize("seed", range(8))
def test_every_draft_is_right_however_users_come_and_go(seed):
    draw = random.Random(seed)
    drafter, *targets = scripted(3, sequences=8, tokens=4096, step_rows=16, page=(1, 16)[seed // 4], rows=20)
    drafter.interruptible = seed % 4 < 2
    share(drafter, {"draft_priority": seed % 2}, batches=50, prompt_every=7)
    texts, asked = {target: {} for target in targets}, {}
    for _ in range(250):
        target = draw.choice(targets)
        paths = ask_at_random(draw, target, texts[target])
        asked[target, target.round] = paths
        shake(draw, drafter)
        assert drafter.service.cache.tokens_held == len(drafter.engine.kv)
    replies = [(t, reply) for t in targets for reply in t.answers() if isinstance(reply, Reply)]
    assert sum(count_right_drafts(reply, asked[t, reply.round]) for t, reply in replies) > 20
    assert drafter.service.scheduler.merged_steps > 20


@pytest.mark.parametrize("seed", range(8))
def test_mixed_prompts_fill_shared_blocks_rightly(seed):
    draw = random.Random(seed)
    drafter, *targets = scripted(2, sequences=8, tokens=1024, step_rows=16, page=(1, 16)[seed % 2], rows=20)
    share(drafter, batches=50)
    service, cache, askers = drafter.service, drafter.service.cache, [RelatedAsks(draw, t) for t in targets]
    for _ in range(300):
        draw.choice(askers).ask()
        shake(draw, drafter)
        if draw.random() < 0.01 and not drafter._pass:
            service.drop_everything()
        assert cache.tokens_held + cache.idle_tokens == len(drafter.engine.kv)
        if not service.scheduler.mixed:
            assert_right_kv(service, drafter.engine.context)
    assert cache.reused_tokens > 200 and service.scheduler.merged_steps > 20
