"""`auto` against plain decoding and the best fixed plan, with the settings that users get."""

from dataclasses import replace

import pytest

from tests.sim.scenarios import CPU, SCENARIOS, Conditions, Serving, best_fixed_gain

RECOVERY_ROUNDS = 100


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * ("padded" in name)) for name in SCENARIOS]
)
def test_auto_is_near_the_best_fixed_plan_soon_after_each_change(name):
    serving = Serving(SCENARIOS[name][0])
    for stage in SCENARIOS[name]:
        rounds = 150 if stage.users > 16 else 400
        serving.change(stage)
        assert serving.gain(RECOVERY_ROUNDS) > 0.9, stage
        assert serving.gain(rounds) > max(0.95 * best_fixed_gain(stage, rounds // 2), 0.98), stage


@pytest.mark.parametrize(("users", "least"), [(1, 2.0), (4, 1.2)])
def test_a_cold_cpu_gains_in_its_first_reply(users, least):
    conditions = Conditions(CPU, users, first_run=1.2, reply=80)
    assert sum(Serving(conditions, seed=seed).gain(tokens=80) for seed in range(4)) > 4 * least


@pytest.mark.parametrize(
    "stage",
    [
        Conditions(CPU, users=4, reply=80, drafter_slowdown=9),
        Conditions(CPU, users=4, reply=80, quality=0.0),
        Conditions(replace(CPU, verify=lambda batch, width: 0.04 * batch * width), users=16, reply=80),
    ],
    ids=["too slow", "always wrong", "batch too large"],
)
def test_a_drafter_that_does_not_pay_is_left_nearly_idle(stage):
    serving = Serving(stage)
    serving.gain(300)
    scheduler, began = serving.drafter.service.scheduler, serving.target.now
    busy = scheduler.busy_seconds
    serving.gain(600)
    assert scheduler.busy_seconds - busy < 0.15 * (serving.target.now - began)


def test_exploration_saves_up_no_credit_while_speculation_is_off():
    serving = Serving(Conditions(CPU, users=4, reply=80, quality=0.0))
    coordinator = serving.target.coordinator
    coordinator.switch(False)
    serving.gain(1000)
    assert coordinator.policy.credit <= 3


def test_the_kv_of_requests_that_get_no_drafts_is_part_of_a_verifys_cost():
    serving = Serving(Conditions(users=1))
    skipped = serving.target.coordinator.requests.open(None, [1], 0, "opted_out")
    skipped.untracked = 30_000
    serving.target.prefill([skipped], 0.0)
    assert serving.target.run_round().shape.kv_tokens > 30_000
