"""LoRA on a target, against Transformers with each adapter merged in."""

import contextlib
from types import SimpleNamespace

import pytest

from rigs.servers import FORKING, Sglang, free_port, together
from rigs.tiny_adapters import build_adapter
from rigs.traffic import prompt_of
from tests.doubles.mock_drafter import MockDrafter
from tests.doubles.penalised import penalised_reply
from tests.graphs.controls import GRAPHS, Controls
from tests.servers.pairs import DRAFTERS

pytestmark = pytest.mark.server

COUNT = 12
# On graphs each of SGLang's kernels for LoRA runs under Triton's interpreter.
BACKENDS = ["default", "csgmv", pytest.param("triton", marks=pytest.mark.exhaustive)]


@pytest.fixture(scope="module", params=BACKENDS)
def adapted(request, models, tmp_path_factory):
    folder, port, has_graphs = tmp_path_factory.mktemp("adapters"), free_port(), request.param != "default"
    flags, options = (
        ["--spectre-role=target", f"--spectre-zmq-port={port}", "--lora-paths"],
        {"module": FORKING},
    )
    replies = {None: penalised_reply(models.target, prompt_of(1, 9), COUNT)}
    for seed, name in enumerate("ab"):
        adapter, merged = build_adapter(folder / name, models.target, seed=seed, rank=16 * (1 + seed))
        flags.append(f"{name}={adapter}")
        replies[name] = penalised_reply(merged, prompt_of(1, 9), COUNT)
    assert len(set(map(tuple, replies.values()))) == 3
    if has_graphs:
        flags += [*GRAPHS, f"--lora-backend={request.param}"]
        options = Controls.create(folder / "controls").options
    with MockDrafter(port) as mock, Sglang("adapted", models.target, folder, *flags, **options) as server:
        server.ready().await_drafters(1)
        yield SimpleNamespace(server=server, mock=mock, replies=replies, has_graphs=has_graphs)


@pytest.mark.parametrize(("mode", "width", "error_rate"), [*DRAFTERS, ("auto", 8, 0)])
def test_two_adapters_and_the_base_model_are_exact_in_one_batch(adapted, mode, width, error_rate):
    server, mock, prompt = adapted.server, adapted.mock, prompt_of(1, 9)
    mock.reset()
    for reply in adapted.replies.values():
        mock.learn(prompt + reply)
    mock.error_rate, mock.wrong = error_rate, error_rate == 1
    server.retune(mode=mode, width=width)
    with server.accepting_drafts() if error_rate < 1 else contextlib.nullcontext():
        replies = together(lambda name: server.generate(prompt, COUNT, {"lora_path": name}), adapted.replies)
    assert [reply["output_ids"] for reply in replies] == list(adapted.replies.values())
    status = server.status()
    assert status["totals"]["internal_errors"] == 0
    assert not adapted.has_graphs or (str(width) in status["replays"] and not status["eager_rounds"])
