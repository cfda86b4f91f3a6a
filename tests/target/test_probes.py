"""What width 1 costs the drafter, and how `auto` leaves it again."""

import pytest

from spectre.draft.engine import Limits
from tests.doubles.memory_fleet import World


def crowd(batch, step_rows=4096, step_seconds=0.002):
    world = World()
    limits = Limits(sequences=256, tokens=10**6, length=10**4, step_rows=step_rows)
    drafter = world.add_drafter(quality=0.0, step_seconds=step_seconds, limits=limits)
    drafter.engine.max_rows = 4096
    target = world.add_target("auto", verify=lambda batch, width: 0.03 + 0.005 * width)
    target.submit(world.prompts(batch, 8), 5000, 0.2)
    return drafter, target


def run(target, rounds):
    return [target.run_round() for _ in range(rounds)]


@pytest.mark.parametrize("batch", [1, 10, 128])
def test_probes_are_small_steps_at_any_batch(batch):
    drafter, target = crowd(batch)
    run(target, 64)
    drafter.engine.step_sizes.clear()
    prefilled = drafter.service.scheduler.prefilled_tokens
    run(target, 96)
    sizes = drafter.engine.step_sizes
    assert len(sizes) >= 12
    assert max(sizes) <= 36
    assert sum(sizes) + drafter.service.scheduler.prefilled_tokens - prefilled <= 4 * 100


def test_probes_go_on_when_their_sequences_finish():
    drafter, target = crowd(16)
    run(target, 80)
    drafter.engine.step_sizes.clear()
    for _ in range(3):
        for sequence in target.running[:4]:
            target.coordinator.close(sequence)
        before = target.coordinator.totals.lookaheads
        run(target, 64)
        assert target.coordinator.totals.lookaheads >= before + 12
    assert max(drafter.engine.step_sizes) <= 36


@pytest.mark.parametrize(("step_rows", "step_seconds"), [(4096, 0.002), (32, 0.001)])
def test_auto_returns_to_wide_rounds_at_a_large_batch_without_a_miss(step_rows, step_seconds):
    drafter, target = crowd(128, step_rows, step_seconds)
    run(target, 60)
    assert target.widths[-20:].count(1) > 17
    drafter.engine.quality = 0.9
    drafter.engine.step_sizes.clear()
    last = run(target, 130)[-1]
    assert target.widths[-20:].count(4) > 17
    assert sum(bool(draft.tokens) for draft in last.drafts) > 64
    assert max(drafter.engine.step_sizes) <= 256
    assert target.coordinator.totals.timeouts == target.coordinator.totals.breaker_trips == 0
