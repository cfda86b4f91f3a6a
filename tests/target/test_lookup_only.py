"""A target that has no drafters by choice is healthy, and its status names only true causes."""

import pytest

from spectre.target.report import report
from tests.doubles.memory_fleet import World
from tests.target.test_lookup import (
    TOKENS,
    WIDTHS,
    _only_prompts_are_copied,  # noqa: F401
    copying,
    gpu_verify,
)


def alone(verify=gpu_verify, mode="auto", no_lookup=False):
    return World().add_target(mode, WIDTHS, verify, no_lookup=no_lookup, drafters=("none",))


def dear_verify(batch, width):
    return 0.02 * batch * width


@pytest.mark.parametrize(
    ("verify", "prompts", "diagnosis"),
    [
        (gpu_verify, [copying], "helping"),
        (gpu_verify, [lambda: [1, 2, 3]], "little to copy"),
        (dear_verify, [copying], "verify too costly"),
        (dear_verify, [copying] * 8, "batch too large"),
    ],
)
def test_the_diagnosis_is_that_of_lookup(verify, prompts, diagnosis):
    target = alone(verify)
    assert report(target.coordinator)["diagnosis"] == "not measured"
    target.generate([prompt() for prompt in prompts], TOKENS)
    status = report(target.coordinator)
    assert (status["diagnosis"], status["lookup_only"]) == (diagnosis, True)
    assert "no drafter" not in status["last_minute"]["held_back"]


@pytest.mark.parametrize("without_lookup", [{"mode": "hybrid"}, {"no_lookup": True}])
def test_with_no_lookup_either_a_drafter_is_missing(without_lookup):
    target = alone(**without_lookup)
    target.generate([copying()], TOKENS)
    status = report(target.coordinator)
    assert (status["diagnosis"], status["lookup_only"]) == ("no drafter", False)


def test_a_drafter_is_missed_only_while_the_operator_names_one():
    target = alone()
    for expects, diagnosis in ((True, "no drafter"), (False, "helping")):
        target.coordinator.expect_drafters(expects)
        target.generate([copying()], TOKENS)
        assert report(target.coordinator)["diagnosis"] == diagnosis
