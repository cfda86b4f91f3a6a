"""MLA, expert parallelism and DP attention, on the CPU platform and from graphs."""

import pytest

from rigs.servers import together
from rigs.traffic import prompt_of
from spectre.cli import main
from tests.servers import pairs

pytestmark = pytest.mark.server

_EXPERTS, _GROUPS = ("--tp-size=2", "--ep-size=2"), "--attn-dp-size=2"
# Name -> the architecture, whether it replays graphs, and the target's flags
SETUPS = {
    "dp-attention": ("deepseek_v3", False, (*_EXPERTS, _GROUPS)),
    "dp-attention-graphs": ("deepseek_v3", True, ("--tp-size=2", _GROUPS)),
    "dp-attention-of-two-ranks": ("deepseek_v3", False, ("--tp-size=4", _GROUPS)),
    "mla": ("deepseek_v3", False, ()),
    "mla-graphs": ("deepseek_v3", True, ()),
    "experts": ("qwen3_moe", False, _EXPERTS),
}
ALWAYS = ("dp-attention", "dp-attention-graphs")
CONTEXT = 1024


@pytest.fixture(
    scope="module",
    params=[pytest.param(s, marks=[] if s in ALWAYS else pytest.mark.exhaustive) for s in SETUPS],
)
def pair(request, tmp_path_factory):
    name, has_graphs, flags = SETUPS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    with pairs.started_pair(folder, name, has_graphs, target_flags=flags) as pair:
        yield pair


target = pytest.fixture(name="target")(pairs.fresh_target)
drafter = pytest.fixture(name="drafter")(pairs.fresh_drafter)


@pytest.fixture
def groups(target):
    if len(target.server.statuses()) == 1:
        pytest.skip("it has one attention group")
    target.mock.error_rate = 0.2
    return target


def accepted_by_group(server):
    return [status["totals"]["accepted_tokens"] for status in server.statuses()]


def on_groups(server, jobs, count=16):
    """Each job is a group, a prompt and sampling parameters. Also returns which groups accepted drafts."""
    before = accepted_by_group(server)
    replies = together(lambda job: server.generate(job[1], count, {"routed_dp_rank": job[0]}, **job[2]), jobs)
    drafted = [after > earlier for earlier, after in zip(before, accepted_by_group(server), strict=True)]
    return [reply["output_ids"] for reply in replies], drafted


def test_replies_are_exact_with_a_right_a_partly_right_and_a_wrong_drafter(target):
    pairs.assert_exact_with_each_mock(target)


def test_groups_may_be_idle_or_unequal_or_go_without_drafts(groups):
    prompts = [prompt_of(seed, 4 + 9 * seed) for seed in range(4)]
    expected = [pairs.teach(groups, prompt, 16) for prompt in prompts]
    for places, last, drafted in (
        ((0, 0, 0, 0), {}, [True, False]),
        ((1, 1, 1, 1), {}, [False, True]),
        ((0, 1, 1, 1), {"temperature": 1.0, "top_k": 1}, [True, True]),
        ((0, 0, 0, 1), pairs.OPT_OUT, [True, False]),
    ):
        jobs = list(zip(places, prompts, ({}, {}, {}, last), strict=True))
        assert on_groups(groups.server, jobs) == (expected, drafted)


def test_each_group_samples_with_its_own_keys(groups):
    jobs = [(group, prompt_of(group), {"temperature": 0.8, "ignore_eos": True}) for group in (0, 1, 1)]
    replies, _ = on_groups(groups.server, jobs, 8)
    assert [len(reply) for reply in replies] == [8] * 3


def test_a_group_at_the_end_of_its_context_is_not_widened_past_it(groups):
    prompts = [prompt_of(1, CONTEXT - 14), prompt_of(2, 9)]
    expected = [pairs.teach(groups, prompt, 12) for prompt in prompts]
    groups.server.retune(width=8)
    assert on_groups(groups.server, [(0, prompts[0], {}), (1, prompts[1], {})], 12)[0] == expected


def test_auto_and_orders_keep_the_groups_in_step(groups):
    server, prompts = groups.server, [prompt_of(seed) for seed in range(3)]
    expected = [pairs.teach(groups, prompt, 32) for prompt in prompts]
    jobs = [(group, prompt, {}) for group, prompt in zip((0, 1, 1), prompts, strict=True)]
    assert main(["control", server.url, "--speculation", "off"]) == 0
    assert on_groups(server, jobs, 32) == (expected, [False, False])
    assert main(["control", server.url, "--speculation", "on", "--mode", "auto"]) == 0
    with server.accepting_drafts():
        assert on_groups(server, jobs, 32)[0] == expected


def test_a_small_model_of_the_family_drafts_for_a_target(target, drafter):
    pairs.assert_exact_with_the_real_drafter(target, ["hybrid"])
