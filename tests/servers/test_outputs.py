"""All that a forward gives for each token against plain decoding, in each layout of a verify."""

import json
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from rigs.architectures import ARCHITECTURES, build_architecture
from rigs.servers import Sglang, free_port
from rigs.traffic import prompt_of
from spectre.host.release import VERSION
from tests.doubles.mock_drafter import MockDrafter
from tests.graphs.controls import Controls
from tests.servers.comparisons import compare_field, fields_on
from tests.servers.ragged import assert_alike, ragged_rounds

pytestmark = pytest.mark.server

SERVER = "tests.doubles.observed_server"
# A verify of all these requests has more rows than a chunk.
FLAGS = ("--chunked-prefill-size=72", "--max-running-requests=16")
RETURNS = ("--enable-return-hidden-states", "--enable-return-routed-experts")
GRAPHS = ("--disable-prefill-cuda-graph", "--cuda-graph-bs-decode", 1, 16)
LAYOUTS = {
    "ragged": (),
    "padded": ("--enable-lora", "--max-lora-rank=8", "--lora-target-modules", "o_proj"),  # LoRA always pads.
    "padded-graphs": ("--attention-backend=triton", *GRAPHS),
    "ragged-graphs": ("--attention-backend=fa3", *GRAPHS),
}
PROMPTS = [prompt_of(seed, 4 + seed) for seed in range(1, 13)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    with patch.dict(ARCHITECTURES, qwen3_moe=experts):
        model = build_architecture(folder / "model", "qwen3_moe")
    marker = folder / "customized"
    hook = {"target_modules": ["logits_processor"], "hook_factory": f"{SERVER}:likeliest_tokens"}
    flags = (*FLAGS, *RETURNS, "--forward-hooks", json.dumps([hook | {"config": {"once": str(marker)}}]))
    # Under overlap, plain decoding counts a token late for its penalties.
    with Sglang("plain", model, folder, *flags, "--disable-overlap-schedule", module=SERVER) as server:
        yield SimpleNamespace(server=server, model=model, folder=folder, flags=flags, marker=marker)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.exhaustive] if LAYOUTS[name] else []) for name in LAYOUTS],
)
def target(request, plain):
    name, port = request.param, free_port()
    flags, env = LAYOUTS[name], Controls.create(plain.folder / name).environment if "graphs" in name else {}
    flags += ("--spectre-role=target", f"--spectre-zmq-port={port}", "--spectre-mode=ordinary")
    flags += ("--speculative-num-draft-tokens=8", *plain.flags)
    with (
        MockDrafter(port) as mock,
        Sglang(name, plain.model, plain.folder, *flags, env=env, module=SERVER) as server,
    ):
        plain.server.ready()
        server.mock = mock
        server.ready().await_drafters(1)
        yield server
        status = server.status()
        assert status["totals"]["internal_errors"] == 0 and status["self_check"] == "passed"
        assert ("graphs" in name) == bool(status["replays"]) != bool(status["eager_rounds"])


def teach(plain, target):
    replies = [reply["output_ids"] for reply in plain.server.generate(PROMPTS, 24)]
    target.mock.reset()
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        target.mock.learn(prompt + reply)
    target.mock.error_rate = 0.15
    return replies


def from_both(plain, target, ask):
    """`ask` gets a server, and a stop that ends one reply inside a run."""
    stop = [teach(plain, target)[1][9]]
    for server in (plain.server, target):
        server.flush()  # A cached prompt has no hidden states.
    with ragged_rounds(target):
        got = ask(target, stop)
    return got, ask(plain.server, stop)


def test_every_output_is_plain_decodings(plain, target):
    request = {
        "return_hidden_states": True,
        "return_routed_experts": True,
        "return_logprob": True,
        "top_logprobs_num": 2,
        "token_ids_logprob": [40, 41],
        "return_sampling_mask": [index == 2 for index in range(len(PROMPTS))],
    }
    got, expected = from_both(
        plain, target, lambda server, stop: server.generate(PROMPTS, 24, request, stop_token_ids=stop)
    )
    assert all(
        reply["meta_info"]["hidden_states"] and reply["meta_info"]["routed_experts"] for reply in expected
    )
    assert expected[2]["meta_info"]["output_token_sampling_mask"] and len(expected[1]["output_ids"]) <= 10
    assert_alike(got, expected)


def test_the_last_hidden_state_is_that_of_the_last_token(plain, target):
    body = {
        "model": "any",
        "prompt": PROMPTS,
        "temperature": 0,
        "max_tokens": 24,
        "return_hidden_states": "last",
    }
    got, expected = from_both(
        plain,
        target,
        lambda server, stop: server.post("/v1/completions", body | {"stop_token_ids": stop}).json(),
    )
    assert all(choice["hidden_states"] for choice in expected["choices"])
    assert_alike(got, expected)


@pytest.mark.parametrize("name", fields_on("experts"))
def test_a_field(plain, target, name):
    compare_field(plain.server, target, target.mock, name)


@pytest.mark.skipif(VERSION == "0.5.23", reason="its plain decoding ignores such a seed too")
def test_a_seed_holds_without_deterministic_inference(plain, target):
    compare_field(plain.server, target, target.mock, "sampling_seed")


def test_a_model_that_returns_customized_info_has_one_for_each_token(plain, target):
    """It comes last, since it ends drafting."""
    if target.status()["replays"]:
        pytest.skip("a replay runs no hook")
    teach(plain, target)
    plain.marker.touch()
    try:
        for reply in target.generate(PROMPTS, 24):
            assert reply["meta_info"]["likeliest"] == reply["output_ids"]
    finally:
        plain.marker.unlink()
    assert "customized_info" in target.status()["switched_off"][-1]
