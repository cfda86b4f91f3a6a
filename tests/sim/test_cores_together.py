"""The target's and the drafter's policy, end to end in memory."""

import pytest

from spectre.draft.engine import Limits
from spectre.link.events import EventKind
from spectre.link.vocabulary import Vocabulary
from spectre.settings import MODES
from spectre.sim.network import Wire
from spectre.target.report import diagnose
from tests.doubles.memory_fleet import World
from tests.doubles.toy_engine import reference


def assert_empty(drafter):
    assert drafter.service.cache.sequences == 0
    assert drafter.service.cache.tokens_held == 0
    assert not drafter.engine.rows and not drafter.engine.kv


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("mode", "is_ragged"), [*((mode, False) for mode in MODES), ("auto", True)])
def test_a_faulty_network_never_changes_a_token_or_leaks(mode, is_ragged, seed):
    world = World(seed, Wire(loss=0.04 * (seed % 4), duplication=0.1, jitter=0.02 * (seed % 3)))
    small = Limits(sequences=5, tokens=700, length=192, step_rows=12, chunk=40)
    drafters = [world.add_drafter(limits=small if seed % 2 else None) for _ in range(1 + seed % 3 // 2)]
    # On the worst of these links, `auto` drafts only for a slow target.
    seconds = 0.1 if mode == "auto" else 0.02
    target = world.add_target(mode, (2, 4, 8), lambda *_: seconds, is_ragged, no_lookup=seed < 4)
    jobs = []
    for _ in range(400):
        chance = world.random.random()
        if not target.running or chance < 0.08:
            (prompt,), count = world.prompts(1), world.random.randint(2, 120)
            jobs.append((prompt, count, target.start(prompt, count)))
        elif chance < 0.09:
            target.coordinator.close(target.running.pop(0))
        elif chance < 0.10:
            world.random.choice(drafters).service.drop_everything()
        else:
            target.run_round()
    while target.running:
        target.run_round()
    for prompt, count, sequence in jobs:
        output = sequence.tokens[len(prompt) :]
        assert output == reference(prompt, count)[: len(output)]
    assert target.coordinator.totals.accepted_tokens > 50
    target.idle(20)
    for drafter in drafters:
        assert_empty(drafter)


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("mode", MODES)
def test_a_perfect_drafter_has_every_draft_accepted(mode, batch):
    world = World()
    world.add_drafter(quality=1.0)
    target = world.add_target(mode)
    assert target.generate(world.prompts(batch), 300) > 2.6 * batch / 0.02
    totals = target.coordinator.totals
    assert totals.accepted_tokens == totals.drafted_tokens
    assert totals.rollbacks == totals.timeouts == 0


def test_a_finished_sequence_that_runs_one_more_round_gets_no_drafts():
    world = World()
    world.add_drafter(quality=1.0)
    target = world.add_target("ordinary")
    finished, _ = (target.start(prompt, 100) for prompt in world.prompts(2))
    while not target.run_round().plan.is_plain:
        pass
    while target.run_round().plan.is_plain:  # The first timed step is cold, so more follow.
        pass
    finished.max_length = len(finished.tokens)
    assert [len(draft.tokens) for draft in target.run_round().drafts] == [0, 3]


def speed(mode, batch=1, count=1500, target=None, **drafter):
    world = World()
    world.add_drafter(**drafter)
    node = world.add_target(mode, **(target or {}))
    return node.generate(world.prompts(batch), count), node


def test_parallel_never_waits_while_drafting_hides_behind_the_verify():
    _, target = speed("parallel")
    assert target.coordinator.totals.draft_wait_seconds == 0
    assert target.coordinator.totals.rollbacks > 0


def test_hybrid_waits_at_batch_one_and_not_at_a_large_batch_with_a_good_drafter():
    _, alone = speed("hybrid", quality=0.6)
    _, crowd = speed("hybrid", batch=24, count=300, quality=0.99, step_seconds=0.003)
    assert alone.coordinator.rounds["ordinary"] > alone.coordinator.rounds["parallel"] > 0
    assert crowd.coordinator.rounds["parallel"] > 5 * crowd.coordinator.rounds["ordinary"]


def test_late_lookaheads_are_counted_apart_from_wrong_guesses():
    _, target = speed("ordinary", quality=1.0, step_seconds=0.01)
    assert target.coordinator.totals.late_lookaheads > 100
    assert target.coordinator.totals.rollbacks == 0


def test_branches_make_lookaheads_survive_more_often():
    hybrid_speed, hybrid = speed("hybrid", step_seconds=0.004)
    auto_speed, auto = speed("auto", step_seconds=0.004)
    assert auto.coordinator.policy.current.fanout > 1
    assert auto.coordinator.totals.rollbacks < 0.7 * hybrid.coordinator.totals.rollbacks
    assert auto_speed > hybrid_speed


def test_auto_asks_for_one_short_chain_only_while_the_drafter_has_users():
    world = World()
    drafter = world.add_drafter(quality=0.9)
    target = world.add_target("auto", widths=(2, 4, 8))
    target.start(world.prompts(1)[0], 2000)
    plans = []
    for has_users, rounds in ((False, 100), (True, 4), (False, 4)):
        drafter.service.scheduler.valve.observe(drafter.now, has_users)
        for _ in range(rounds):
            target.run_round()
        plan = target.coordinator.policy.current
        plans.append((plan.width, plan.fanout > 1))
    assert plans == [(8, True), (4, False), (8, True)]


@pytest.mark.parametrize(
    ("drafter", "verify", "diagnosis"),
    [
        ({"quality": 0.0}, lambda batch, width: 0.02 + 0.002 * width, "low acceptance"),
        ({"step_seconds": 0.04}, lambda batch, width: 0.02, "drafter too slow"),
        ({}, lambda batch, width: 0.02 * width, "verify too costly"),
    ],
)
def test_auto_decodes_plainly_when_drafts_do_not_pay_and_says_why(drafter, verify, diagnosis):
    rate, target = speed("auto", target={"verify": verify}, **drafter)
    assert rate > 0.97 / verify(1, 1)
    assert diagnose(target.coordinator) == diagnosis


@pytest.mark.parametrize("mode", MODES)
def test_the_breaker_stops_waits_on_a_silent_drafter_and_drafting_resumes(mode):
    world = World()
    drafter = world.add_drafter()
    target = world.add_target(mode)
    target.generate(world.prompts(2), 100)
    totals = target.coordinator.totals
    drafter.paused = True
    target.generate(world.prompts(2), 100)
    target.idle(0.1)
    sequence = target.start([1, 2, 3], 2000)
    drafter.paused, drafter.now = False, target.now
    for _ in range(30):
        target.run_round()
    drafter.paused, waited = True, totals.draft_wait_seconds
    for _ in range(200):
        target.run_round()
    assert target.coordinator.fleet.drafters[0].state == "unresponsive"
    assert totals.draft_wait_seconds - waited < 0.1
    drafter.paused, drafter.now, accepted = False, target.now, totals.accepted_tokens
    for _ in range(150):
        target.run_round()
    assert totals.accepted_tokens > accepted + 30
    assert sequence.tokens[3:] == reference([1, 2, 3], len(sequence.tokens) - 3)


def test_a_drafter_that_never_answers_an_ask_opens_the_breaker():
    world = World()
    drafter = world.add_drafter()
    target = world.add_target("parallel")
    drafter.paused = True
    target.generate(world.prompts(1), 200)
    assert target.coordinator.totals.breaker_trips == 1


def test_probes_at_a_large_batch_do_not_trip_the_breaker():
    _, target = speed("auto", batch=40, count=200, target={"verify": lambda batch, width: 0.01 * width})
    assert target.widths[-100:].count(1) > 90
    assert target.coordinator.totals.timeouts == 0


def test_sequences_spread_stay_put_and_move_when_a_drafter_leaves():
    world = World()
    first, second = world.add_drafter(), world.add_drafter()
    target = world.add_target("hybrid")
    for prompt in world.prompts(8):
        target.start(prompt, 400)
    placements = target.coordinator.fleet.placements.of
    homes = [(p.drafter, p.number) for p in map(placements.get, target.running)]
    for _ in range(30):
        target.run_round()
    assert [(p.drafter, p.number) for p in map(placements.get, target.running)] == homes
    assert first.service.cache.sequences == second.service.cache.sequences == 4
    first.service.leave()
    for _ in range(10):
        target.run_round()
    assert second.service.cache.sequences == 8
    assert_empty(first)


def test_a_faster_drafter_gets_more_sequences():
    world = World()
    fast, slow = world.add_drafter(step_seconds=0.001), world.add_drafter(step_seconds=0.003)
    target = world.add_target("hybrid")
    target.generate(world.prompts(4), 100)
    for prompt in world.prompts(12):
        target.start(prompt, 100)
    target.run_round()
    assert fast.service.cache.sequences >= 2 * slow.service.cache.sequences > 0


def test_a_flooding_target_gives_way_and_a_vanished_one_is_reclaimed():
    world = World()
    drafter = world.add_drafter(limits=Limits(sequences=8, tokens=10**5, length=4096, step_rows=16))
    flood, light = world.add_target("ordinary"), world.add_target("ordinary")
    for target, count in ((flood, 40), (light, 4)):
        target.now = drafter.now
        for prompt in world.prompts(count):
            target.start(prompt, 500)
    for _ in range(200):
        min(flood, light, key=lambda target: target.now).run_round()
    held = drafter.service.targets
    assert len(held[flood.name].held.sequences) == len(held[light.name].held.sequences) == 4
    drafter.post(drafter.now, EventKind.DOWN, flood.name)
    drafter.inbox = [entry for entry in drafter.inbox if entry[2].kind == EventKind.DOWN]
    drafter.service.read()
    assert drafter.service.cache.sequences == 4
    drafter.now += 1000
    drafter.service.read()
    assert_empty(drafter)


def test_a_different_tokenizer_is_refused_on_both_sides_and_sees_no_token(caplog):
    world = World()
    drafter = world.add_drafter(vocabulary=Vocabulary("f" * 16))
    target = world.add_target("hybrid")
    target.generate(world.prompts(1), 200)
    assert diagnose(target.coordinator) == "tokenizer mismatch"
    assert not any(b"ask" in frame for frame in target.sent)
    assert_empty(drafter)
    assert sum("tokenizer differs" in record.message for record in caplog.records) == 2


@pytest.mark.parametrize("length", [2_000, 20_000, 200_000, 1_000_000])
def test_messages_do_not_grow_with_the_context(length):
    world = World()
    world.add_drafter(limits=Limits(sequences=4, tokens=2**21, length=2**21, step_rows=16), step_seconds=1e-5)
    target = world.add_target("hybrid")
    target.start([7, 8, 9, 10] * (length // 4), 1000)
    for _ in range(40):
        target.run_round()
    target.sent.clear()
    accepted = target.coordinator.totals.accepted_tokens
    for _ in range(20):
        target.run_round()
    assert target.coordinator.totals.accepted_tokens > accepted
    assert max(map(len, target.sent)) < 100


def test_compression_sends_only_the_ends_of_a_long_prompt():
    world = World()
    drafter = world.add_drafter()
    target = world.add_target("hybrid", context_keep=0.1)
    (prompt,) = world.prompts(1, 4000)
    target.start(prompt, 100)
    for _ in range(5):
        target.run_round()
    (held,) = drafter.service.targets[target.name].held.sequences.values()
    assert held.tokens[:400] == prompt[:200] + prompt[-200:]
    assert target.coordinator.totals.accepted_tokens > 0


def test_a_drafter_with_a_short_context_keeps_drafting_a_long_reply():
    world = World()
    world.add_drafter(quality=1.0, limits=Limits(sequences=4, tokens=4096, length=128, step_rows=16))
    target = world.add_target("ordinary")
    assert target.generate(world.prompts(1, 500), 600) > 2 / 0.02


def test_auto_finds_out_cheaply_that_wide_rounds_do_not_pay():
    def verify(batch, width):
        return 0.05 * batch * (0.1 + 0.9 * width)

    rate, target = speed("auto", batch=16, count=400, target={"widths": (1, 2, 3, 4, 8), "verify": verify})
    assert max(target.widths) < 8
    assert rate > 0.99 * 16 / verify(16, 1)


@pytest.mark.parametrize("stall", [0.03, 0.06, 2.0])
def test_a_stalled_width_is_tried_again_soon_however_long_the_stall(stall):
    stalls, world = [stall], World()

    def verify(batch, width):
        return 0.02 + (stalls.pop() if width > 1 and stalls else 0.0)

    world.add_drafter()
    target = world.add_target("auto", verify=verify)
    target.start(world.prompts(1)[0], 400)
    widths = [target.run_round().width for _ in range(60)]
    assert not stalls and widths[-20:].count(4) > 10
