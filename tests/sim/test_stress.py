"""A drafter that is full, slow on a long prompt, or told to forget, on the virtual clock."""

import pytest

from spectre.draft.engine import Limits
from spectre.link import protocol
from spectre.link.events import EventKind
from spectre.sim.network import Wire
from tests.doubles.memory_fleet import SCOPE, World
from tests.doubles.toy_engine import VOCAB


def drafter_with(world, tokens, sequences=8, slots=2**22, **limits):
    limits = Limits(sequences, tokens, min(tokens, 2**17), step_rows=16, **limits)
    return world.add_drafter(quality=1.0, step_seconds=0.0005, limits=limits, slots=slots)


def tokens_sent(target):
    asks = [m for m in map(protocol.Decoder(VOCAB).decode, target.sent) if isinstance(m, protocol.Ask)]
    return sum(len(new) for ask in asks for _, _, new, _ in ask.entries)


def run(rounds, *targets):
    for _ in range(rounds):
        min(targets, key=lambda target: target.now).run_round()


def is_drafted(target, request):
    placement = target.coordinator.fleet.placements.of.get(request)
    return bool(placement and placement.ready)


def finish(target, request):
    target.running.remove(request)
    target.coordinator.close(request)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("spectre.target.placements.MAX_FEED_TOKENS", 6554)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("mode", ["hybrid", "auto"])
@pytest.mark.parametrize(
    "limits",
    [
        {"tokens": 19_000},
        {"tokens": 19_000, "is_recurrent": True},
        {"tokens": 10**5, "slots": 19_000},
        {"tokens": 10**5, "sequences": 1},
    ],
    ids=["share", "recurrent", "pool", "rows"],
)
def test_a_prompt_without_room_is_never_prefilled_and_is_sent_again_only_once_it_fits(mode, limits):
    world = World()
    drafter, target = drafter_with(world, **limits), world.add_target(mode, context_keep=1.0)
    first, *others = [target.start(prompt, 10**4, SCOPE) for prompt in world.prompts(3, 10_000)]
    run(40, target)
    sent = tokens_sent(target)
    run(200, target)
    assert tokens_sent(target) - sent <= 200 * 4
    assert drafter.service.scheduler.prefilled_tokens < 10_200
    assert [is_drafted(target, request) for request in (first, *others)] == [True, False, False]
    finish(target, first)
    run(100, target)
    assert sorted(is_drafted(target, request) for request in others) == [False, True]
    assert tokens_sent(target) - sent < 12_000


@pytest.mark.usefixtures("small_pieces")
def test_prompts_in_pieces_need_room_only_for_what_they_do_not_share():
    world = World()
    drafter_with(world, 21_000)
    target, (document,) = world.add_target("hybrid"), world.prompts(1, 20_000)
    requests = [target.start(document + question, 500, SCOPE) for question in world.prompts(3, 20)]
    run(30, target)
    assert all(is_drafted(target, request) for request in requests)


def test_sequences_that_outgrow_the_share_do_not_take_turns_at_it():
    world = World()
    drafter, target = drafter_with(world, 8320), world.add_target("hybrid")
    for prompt in world.prompts(6, 2000):
        target.start(prompt, 10**4)
    run(400, target)
    assert drafter.service.scheduler.prefilled_tokens < 4 * 2100
    assert tokens_sent(target) < 6 * 2000 + 4 * 400 * 4


@pytest.mark.parametrize("limits", [{"sequences": 3, "tokens": 8000}, {"tokens": 9000, "slots": 6500}])
def test_a_prompt_that_cannot_fit_does_not_keep_evicting_another_targets(limits):
    world = World()
    drafter = drafter_with(world, **limits)
    settled, late = world.add_target("parallel", widths=(2,)), world.add_target("parallel", widths=(2,))
    for prompt in world.prompts(3, 1700):
        settled.start(prompt, 10**4)
    run(10, settled)
    late.now = settled.now
    late.start(world.prompts(1, 4000 if "slots" in limits else 7000)[0], 10**4)
    run(300, settled, late)
    assert drafter.service.admission.evictions <= 1


def test_a_target_that_was_refused_still_gets_its_share_back():
    world = World()
    drafter = drafter_with(world, 10**5, sequences=4, slots=0)
    heavy, light = world.add_target("hybrid"), world.add_target("hybrid")
    for target, count in ((heavy, 6), (light, 2)):
        target.now = drafter.now
        for prompt in world.prompts(count, 50):
            target.start(prompt, 10**4)
    run(20, heavy, light)
    drafter.engine.max_slots = 10**5
    run(60, heavy)
    light.now = heavy.now
    run(200, heavy, light)
    assert all(is_drafted(light, request) for request in light.running)


def test_a_dropped_sequence_is_sent_once_more_however_many_asks_were_on_their_way():
    world = World(wire=Wire(delay=0.045))
    drafter, target = drafter_with(world, 10**5), world.add_target("parallel")
    target.idle(1)
    target.start(world.prompts(1, 5000)[0], 10**4)
    run(30, target)
    drafter.service.drop_everything()
    run(30, target)
    assert 2 * 5000 < tokens_sent(target) < 3 * 5000


def slow_on_long_contexts(world, pair_seconds):
    """Attention takes that long for each token and each before it."""
    drafter = drafter_with(world, 2**17, chunk=256)
    engine, prefill = drafter.engine, drafter.engine.prefill
    engine.context_seconds, engine.longest_chunk = pair_seconds, 0.0

    def timed(chunks):
        seconds = 0.001 + pair_seconds * sum(start * len(tokens) for _, start, tokens in chunks)
        engine.prefill_seconds = lambda _: seconds
        engine.longest_chunk = max(engine.longest_chunk, seconds)
        return prefill(chunks)

    engine.prefill = timed
    return drafter


def test_chunks_shrink_as_the_context_grows_before_any_step_was_timed():
    world = World()
    drafter, target = slow_on_long_contexts(world, 2e-6), world.add_target("hybrid")
    target.start(world.prompts(1, 5000)[0], 10)
    target.idle(60)
    assert drafter.service.scheduler.prefilled_tokens == 5000
    assert drafter.engine.longest_chunk < 0.5


@pytest.mark.parametrize("mode", ["ordinary", "parallel", "auto"])
@pytest.mark.parametrize("pair_seconds", [2e-6, 5e-5], ids=["slow chunks", "the least chunk takes seconds"])
def test_a_drafter_that_prefills_a_long_prompt_trips_no_breaker(mode, pair_seconds):
    world = World()
    drafter = slow_on_long_contexts(world, pair_seconds)
    targets = [world.add_target(mode, context_keep=1.0, verify=lambda *_: 0.2) for _ in range(2)]
    owner, bystander = targets
    bystander.start(world.prompts(1, 10)[0], 10**5)
    owner.now = bystander.now
    owner.generate(world.prompts(1, 10), 30)
    (document,) = world.prompts(1, 2500)
    # Each reply ends before the drafter has the prompt, and the next one finds what it has so far.
    while (
        not drafter.service.cache.reused_tokens or not owner.running or not is_drafted(owner, *owner.running)
    ):
        if not owner.running:
            owner.start(document + world.prompts(1, 50)[0], 100, SCOPE)
        run(1, *targets)
        assert owner.now < 2000
    owner.running[0].max_length += 100
    run(40, *targets)
    assert [target.coordinator.totals.breaker_trips for target in targets] == [0, 0]


def test_the_time_to_read_a_prompt_is_no_miss():
    world = World()
    drafter, target = drafter_with(world, 10**5), world.add_target("parallel")
    target.start([1, 2, 3], 10**4)
    run(20, target)
    drafter.engine.open_seconds = 0.5
    target.start(world.prompts(1, 5000)[0], 100)
    run(60, target)
    assert target.coordinator.totals.breaker_trips == 0


@pytest.mark.parametrize("pair_seconds", [2e-6, 5e-5])
def test_a_drafter_that_dies_in_a_chunk_trips_the_breaker_while_prompts_keep_coming(pair_seconds):
    world = World()
    drafter, target = slow_on_long_contexts(world, pair_seconds), world.add_target("ordinary")
    target.generate(world.prompts(1, 10), 30)
    target.start(world.prompts(1, 5000)[0], 10**5)
    while drafter.service.scheduler.prefilled_tokens < 2000:
        target.idle(0.5)
    totals = target.coordinator.totals
    drafter.paused, died, waited = True, target.now, totals.draft_wait_seconds
    while not totals.breaker_trips:
        target.start(world.prompts(1, 100)[0], 3)
        target.run_round()
        assert target.now - died < 2.5 + 3 * 32 * 2000 * pair_seconds
    assert totals.draft_wait_seconds - waited < 0.1


def with_idle_and_live_kv(world):
    drafter = drafter_with(world, 10**5)
    target, other = world.add_target("hybrid"), world.add_target("hybrid")
    other.generate(world.prompts(1, 90), 6, SCOPE)
    other.idle(0.1)
    kept, target.now = len(drafter.engine.kv), other.now
    target.generate(world.prompts(2, 300), 20, SCOPE)
    target.start(world.prompts(1, 300)[0], 1000, SCOPE)
    run(20, target)
    assert drafter.service.cache.idle_tokens > kept > 0 and drafter.service.cache.sequences == 1
    return drafter, target, kept


@pytest.mark.parametrize("is_lost", [False, True])
def test_with_speculation_off_a_drafter_holds_no_kv_of_that_target(is_lost):
    world = World()
    drafter, target, others = with_idle_and_live_kv(world)
    world.wire.loss = is_lost
    target.coordinator.switch(False)
    world.wire.loss = 0
    target.idle(1.1 if is_lost else 0.01)
    assert len(drafter.engine.kv) == drafter.service.cache.idle_tokens == others


def test_a_late_word_to_forget_spares_what_came_after_it_and_is_applied_once():
    world = World()
    drafter, target, others = with_idle_and_live_kv(world)
    finish(target, *target.running)
    world.wire.loss = 1
    target.coordinator.fleet.recall()
    world.wire.loss = 0
    prefilled = drafter.service.scheduler.prefilled_tokens
    target.generate(world.prompts(1, 70), 400, SCOPE)
    assert drafter.service.cache.idle_tokens == others
    assert drafter.service.scheduler.prefilled_tokens - prefilled < 2 * 70
    target.idle(3)
    assert drafter.service.cache.idle_tokens == others + 448


@pytest.mark.parametrize("how", ["drained", "removed", "removed unnoticed"])
def test_a_drafter_that_is_out_of_use_holds_no_kv(how):
    world = World()
    drafter, target, others = with_idle_and_live_kv(world)
    if how == "drained":
        world.wire.loss = 1
        drafter.service.drain(True)
        world.wire.loss = 0
        run(5, target)
    else:
        target.coordinator.fleet.remove(drafter.name)
        drafter.inbox.clear()
        if how == "removed":
            drafter.post(drafter.now, EventKind.DOWN, target.name)
        else:
            drafter.now += 121
        drafter.service.run(local_present=False)
    assert len(drafter.engine.kv) == (others if how == "removed" else 0)
