"""Sliding-window and multimodal models in both roles, on the CPU platform and from graphs."""

import pytest

from rigs.architectures import WINDOW
from rigs.traffic import prompt_of
from tests.doubles.raw_target import RawTarget, assert_branches_continue_as_the_drafter_would
from tests.servers import pairs

pytestmark = pytest.mark.server

NAMES = ("gemma3_text", "gemma4", "gpt_oss", "mistral3", "qwen3_vl")
ALWAYS = ("gemma4-graphs", "gpt_oss-eager", "mistral3-eager")
SETUPS = [f"{name}-{way}" for name in NAMES for way in ("eager", "graphs")]


@pytest.fixture(
    scope="module",
    params=[pytest.param(s, marks=[] if s in ALWAYS else pytest.mark.exhaustive) for s in SETUPS],
)
def pair(request, tmp_path_factory):
    name, way = request.param.split("-")
    with pairs.started_pair(tmp_path_factory.mktemp(request.param), name, way == "graphs") as pair:
        yield pair


target = pytest.fixture(name="target")(pairs.fresh_target)
drafter = pytest.fixture(name="drafter")(pairs.fresh_drafter)


def test_replies_are_exact_with_a_right_a_partly_right_and_a_wrong_drafter(target):
    pairs.assert_exact_with_each_mock(target)


def test_a_drafter_rolls_back_and_branches_past_its_window(drafter):
    prompt, wrong = prompt_of(1, 3 * WINDOW), prompt_of(2, 7)
    with RawTarget(drafter.port) as target:
        target.prefill(0, prompt)
        for delta, tested in (([], wrong), ([wrong[0], 40], [])):
            drafter.judge.check(
                prompt + delta + tested, target.drafts_after(0, len(prompt), delta, tested, 8)
            )
    assert_branches_continue_as_the_drafter_would(drafter.server, drafter.port, (WINDOW - 2, 3 * WINDOW))


def test_a_small_model_of_the_family_drafts_for_a_target(target, drafter):
    pairs.assert_exact_with_the_real_drafter(target, ["hybrid"])
