"""`auto`'s costs follow the batch's context, and count the host time that overlap would have hidden."""

import pytest

from spectre.settings import Settings
from spectre.target.policy.contexts import Contexts
from spectre.target.policy.costs import CostTable
from spectre.target.policy.plain_steps import PlainSteps
from spectre.target.report import report
from spectre.target.requests import Request
from tests.doubles.memory_fleet import ToyTarget, World
from tests.doubles.toy_engine import target_model


@pytest.mark.parametrize("is_ragged", [False, True])
def test_drafts_are_used_while_reading_kv_makes_rows_cheap_and_only_then(is_ragged):
    def verify(batch, width):
        return 0.005 * batch * width + 2e-5 * sum(len(request.tokens) for request in target.running)

    world = World()
    world.add_drafter(quality=0.7, step_seconds=0.0002)
    target = world.add_target("auto", verify=verify, is_ragged=is_ragged)
    shares = []
    for length in (8, 1500, 8):
        requests = target.submit(world.prompts(8, length), 500, 1.0)
        shares.append(sum([target.run_round().width > 1 for _ in range(70)][-30:]) / 30)
        if length > 8:
            plain = target.coordinator.policy.verify.seconds(8)
            assert plain == pytest.approx(verify(8, 1), rel=0.05)
            assert report(target.coordinator)["live"]["predicted_gain"] > 1.4
        target.coordinator.close(*requests)
        target.running = []
    assert max(shares[0], shares[2]) < 0.1 and shares[1] > 0.9


def test_a_batch_that_grows_into_a_band_takes_its_costs_along_with_their_rise_counted_as_kv():
    def seconds(width, length):
        return 0.04 * width + 1.6e-4 * length

    contexts = Contexts(verify := CostTable(), PlainSteps(verify))
    for width in [4] * 20 + [1] * 20:
        verify.observe(8, width, seconds(width, 8))
    for length in range(8, 620):
        grown, _ = contexts.follow([Request([0] * length)] * 8)
        grown.observe(8, 1, seconds(1, length))
    assert grown is not verify and grown.is_settled(8, 4)
    assert grown.seconds(8, 4) == pytest.approx(seconds(4, 620), rel=0.05)


def test_a_band_is_left_only_well_past_its_edge_and_little_kv_is_one_band():
    contexts = Contexts(verify := CostTable(), PlainSteps(verify))

    def follow(batch, length):
        return contexts.follow([Request([0] * length)] * batch)[0]

    assert all(follow(*shape) is verify for shape in ((1, 4000), (64, 10), (64, 560)))
    longer = follow(64, 700)
    assert longer is not verify and follow(64, 480) is longer
    assert follow(64, 300) is verify and follow(64, 900) is longer


def target_with_host(world, verify, is_ragged):
    settings = Settings("target", mode="auto", no_lookup=True)
    return ToyTarget(world, settings, (2, 4), target_model, verify, is_ragged, lambda batch: 0.008)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_probes_are_rarer_where_each_exposes_the_host_but_still_find_a_drafter_that_improves(is_ragged):
    world = World()
    drafter = world.add_drafter(quality=0.0)
    target = target_with_host(world, lambda batch, width: 0.02, is_ragged)
    assert target.generate(world.prompts(2), 2000) > 0.98 * 2 / 0.02
    target.start(world.prompts(1)[0], 3000)
    for quality in (0.0, 0.9):
        drafter.engine.quality = quality
        widths = [target.run_round().width for _ in range(700)]
    assert widths[-50:].count(1) < 10


def test_the_first_draft_of_a_ragged_round_is_not_charged_for_the_overlap_that_is_already_lost():
    world = World()
    world.add_drafter(quality=0.9)
    target = target_with_host(world, lambda batch, width: 0.02, is_ragged=True)
    target.generate(world.prompts(4), 200)
    policy = target.coordinator.policy
    assert policy.verify.seconds(policy.batch) == pytest.approx(0.02)
    assert policy.costs.seconds[0] == pytest.approx(0.028)
