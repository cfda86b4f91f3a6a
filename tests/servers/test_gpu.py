"""`pytest -m gpu`: the checks of test_graphs on real cards, in bfloat16, with generated models."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from rigs.servers import Sglang, free_port
from rigs.tiny_models import PARTLY_RIGHT_NOISE, build_tiny_model
from tests.graphs.checks import Judge, serve_from_graphs, stream_mixed_traffic
from tests.servers.merging import merge_in_graphs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

# Rounding to bfloat16 moves these models' logits by a few tenths. A wrong token falls short by about 10.
ROUNDING = 1.5
# A server with default flags takes most of the card, so one that shares it must be told not to.
MODEST = ("--max-total-tokens", 65536)
QUICK = (*MODEST, "--max-running-requests", 32, "--disable-prefill-cuda-graph")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    shape = {"seed": 1, "head_dim": 128, "torch_dtype": "bfloat16"}
    target = build_tiny_model(folder / "target", **shape)
    draft = build_tiny_model(folder / "draft", noise=PARTLY_RIGHT_NOISE, **shape)
    judges = {"judge": Judge(target, ROUNDING), "draft_judge": Judge(draft, ROUNDING)}
    return SimpleNamespace(target=target, draft=draft, logs=folder, **judges)


@contextlib.contextmanager
def serving(models, target_flags, draft_flags, **environment):
    link = ("--spectre-zmq-port", free_port())
    logs = models.logs / f"pair-{link[1]}"
    logs.mkdir()
    with Sglang("drafter", models.draft, logs, *link, "--spectre-role=draft", *draft_flags) as drafter:
        if not target_flags:
            drafter.ready()
        with Sglang(
            "target",
            models.target,
            logs,
            *link,
            "--spectre-role=target",
            *target_flags,
            env=environment,
        ) as target:
            assert target.ready().status()["self_check"] == "passed", target.log[-4000:]
            for notice in target.status()["switched_off"]:
                assert "trees" not in notice or "trtllm_mha takes no mask" in notice, target.log[-4000:]
            with drafter.ready().slowed():
                merge_in_graphs(drafter, link[1], models.draft_judge, streams=6, sequences=4, tokens=48)
            yield target, drafter


def check_every_width(target, drafter, judge, streams):
    # Unslowed, a request would be over before the next had come.
    with target.slowed():
        for mode, width in (("hybrid", 4), ("hybrid", 8), ("serial", 4), ("auto", 8)):
            load = {"streams": streams, "tokens": 96}
            replays = serve_from_graphs(target, drafter, judge, mode=mode, width=width, **load)
            assert max(replays) > 1 if mode == "auto" else replays[width] > 0
        drafter.kill()
        replayed = target.status()["replays"]["1"]
        stream_mixed_traffic(target, judge, streams, tokens=32)
    status = target.status()
    assert status["replays"]["1"] > replayed
    assert status["eager_rounds"] == status["totals"]["internal_errors"] == 0


def test_default_flags_at_a_large_batch(models):
    """Up to 48 streams, or as many as this card's default graphs hold."""
    with serving(models, (), MODEST) as (target, drafter):
        graphs = target.get("/server_info").json()["cuda_graph_config"]["decode"]
        check_every_width(target, drafter, models.judge, streams=min(48, graphs["max_bs"]))


@pytest.mark.parametrize("backend", ["flashinfer", "triton"])
def test_the_backends_that_are_not_the_default_on_large_cards(models, backend):
    flags = (*QUICK, "--attention-backend", backend, "--cuda-graph-max-bs-decode", 32)
    with serving(models, flags, (*flags, "--page-size", 16)) as (target, drafter):
        assert drafter.status()["switched_off"] == []
        check_every_width(target, drafter, models.judge, streams=32)


def test_padding_where_the_default_is_a_length_for_each_request(models):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs a card whose default backend is FA3 or TRT-LLM")
    flags = (*QUICK, "--cuda-graph-max-bs-decode", 32)
    with serving(models, flags, flags, SGLANG_RAGGED_VERIFY_MODE="static") as (target, drafter):
        check_every_width(target, drafter, models.judge, streams=32)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_ranks(models):
    flags = (*QUICK, "--cuda-graph-max-bs-decode", 32)
    with serving(models, (*flags, "--tp-size", 2), flags) as (target, drafter):
        check_every_width(target, drafter, models.judge, streams=32)
