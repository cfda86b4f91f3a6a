"""Sliding-window and multimodal models in both roles, on the CPU platform and from graphs."""

import functools

import pytest

from rigs.architectures import WINDOW
from rigs.traffic import prompt_of
from tests.doubles.raw_target import RawTarget
from tests.servers import pairs

pytestmark = pytest.mark.server

NAMES = ("gemma3_text", "gemma4", "gpt_oss", "mistral3", "qwen3_vl")
ALWAYS = ("gemma4-graphs", "gpt_oss-eager")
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


@pytest.mark.parametrize("length", [WINDOW - 2, 3 * WINDOW])
def test_a_drafter_rolls_back_and_branches_past_its_window(drafter, length):
    """Wrong KV only lowers acceptance, so no check of replies could notice it."""
    prompt, wrong = prompt_of(1, length), prompt_of(2, 7)
    check = functools.partial(drafter.judge.check, prefilled=length)
    with RawTarget(drafter.port) as target:
        target.prefill(0, prompt)
        check(prompt + wrong, target.drafts_after(0, length, [], wrong, 8))
        text = [*prompt, wrong[0], 40]
        check(text, tested := target.drafts_after(0, length, text[length:], [], 3, rows=1))
        drafts = target.look_ahead(0, len(text), tested, depth=6, rows=4)
    assert len(drafts) > 3
    for _, position, tokens in drafts:
        check((text + tested)[:position] + tokens[:1], tokens[1:])


def test_a_small_model_of_the_family_drafts_for_a_target(target, drafter):
    pairs.assert_exact_with_the_real_drafter(target, ["hybrid"])
