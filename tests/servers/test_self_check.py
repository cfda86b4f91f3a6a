"""A target finds the mistakes that are planted in its verifies, and then gives right replies without them."""

import contextlib

import pytest

from rigs.architectures import ARCHITECTURES, build_architecture
from rigs.servers import FORKING, Sglang, free_port, together
from rigs.traffic import prompt_of
from spectre.cli import main
from tests.doubles.mock_drafter import MockDrafter
from tests.graphs.checks import Judge
from tests.graphs.controls import GRAPHS, Controls
from tests.servers.pairs import OPT_OUT

pytestmark = pytest.mark.server
FAILED = "failed, so switched off "


@contextlib.contextmanager
def target_of(model, folder, *flags, **options):
    port = free_port()
    flags = ("--spectre-role=target", f"--spectre-zmq-port={port}", *flags)
    with MockDrafter(port) as mock, Sglang("target", model, folder, *flags, **options) as server:
        server.mock = mock
        yield server.ready()


def with_graphs(model, folder, mistakes, *flags):
    controls = Controls.create(folder / "controls", mistakes=mistakes)
    return target_of(model, folder, *GRAPHS, *flags, **controls.options)


def assert_right_replies(target, judge, widths):
    prompts = [prompt_of(seed, 5 + 14 * seed) for seed in range(3)]
    for prompt in prompts:
        target.mock.learn(prompt + target.tokens(prompt, 12, **OPT_OUT))
    target.mock.error_rate = 0.2
    target.await_drafters(1)
    for width in widths:
        target.retune(mode="ordinary", width=width)
        replies = together(lambda prompt: target.tokens(prompt, 12), prompts)
        for prompt, reply in zip(prompts, replies, strict=True):
            judge.check(prompt, reply)
    assert target.total("internal_errors") == 0


@pytest.mark.parametrize(
    ("mistakes", "switched_off", "left"),
    [
        (
            {"compact": "stale buffer", "8": "frozen value", "16": "wrong mask", "64": "wrong move"},
            "width 8, trees of width 64, trees of width 16",
            4,
        ),
        pytest.param(
            {"compact": "frozen value", "4": "wrong padding"}, "width 4", 8, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_the_compact_layout_goes_first_and_then_the_width(models, tmp_path, mistakes, switched_off, left):
    with with_graphs(
        models.target, tmp_path, mistakes, "--attention-backend=fa3", "--enable-metrics"
    ) as target:
        outcome = f"{FAILED}the compact layout, {switched_off}"
        assert target.status()["self_check"] == outcome and outcome in target.log
        with target.accepting_drafts():
            assert_right_replies(target, Judge(models.target, 1e-4), (4, 8))
        assert target.status()["replays"].keys() == {"1", str(left)}
        gauges = [line for line in target.get("/metrics").text.splitlines() if "spectre_self_check{" in line]
        assert ['outcome="failed"' in line for line in gauges if line.endswith(" 1.0")] == [True]


def test_with_no_width_left_no_prompt_reaches_a_drafter(tmp_path, capsys):
    model = build_architecture(tmp_path / "model", "gemma3_text")
    with with_graphs(model, tmp_path, {"4": "wrong width", "8": "no window"}) as target:
        assert target.status()["self_check"] == f"{FAILED}width 4, width 8 and all drafts"
        assert target.status()["switched_off"][-1].startswith(
            "trees of drafts, since the model's attention has a window"
        )
        assert main(["control", target.url, "--speculation", "on"])
        assert "self-check" in capsys.readouterr().err
        assert_right_replies(target, Judge(model, 1e-3, is_triton=True), (4, 8))
        assert target.status()["replays"].keys() == {"1"} and not target.mock.asks


def test_two_ranks_find_recurrent_states_of_another_request_or_an_earlier_round(tmp_path):
    model = build_architecture(tmp_path / "model", "qwen3_next")
    with target_of(model, tmp_path, "--tp-size=2", module="tests.doubles.faulty_states_server") as target:
        assert target.status()["self_check"] == f"{FAILED}width 2, width 4 and all drafts"
        assert "could not run" not in target.log
        assert_right_replies(target, Judge(model, 1e-3), (2, 4))


def test_it_leaves_no_kv_and_no_statistics(models, tmp_path):
    """The idle check of SGLang stops a server whose pools do not add up."""
    with target_of(
        models.target, tmp_path, "--skip-server-warmup", "--dtype=bfloat16", module=FORKING
    ) as target:
        status = target.status()
        assert status["self_check"] == "passed" and not any(status["totals"].values())
        assert not (status["eager_rounds"] or any(status["rounds"].values()) or target.mock.asks)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_family_raises_a_false_alarm_in_bfloat16(tmp_path, name):
    model = build_architecture(tmp_path / "model", name)
    with target_of(model, tmp_path, "--dtype=bfloat16", module=FORKING) as target:
        assert target.status()["self_check"] == "passed", target.log[-4000:]
