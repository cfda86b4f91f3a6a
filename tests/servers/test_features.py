"""Each drafted field and route against plain decoding. Those that need experts are in test_outputs.py."""

import pytest

from rigs.architectures import build_architecture
from rigs.servers import FORKING, Sglang, free_port
from rigs.tiny_adapters import build_adapter
from spectre.host.features import FIELDS, REFUSED_BY_SGLANG, words_of
from tests.doubles.mock_drafter import MockDrafter
from tests.servers.comparisons import PROMPT, ROUTE_CASES, compare, compare_field, fields_on, posted

pytestmark = pytest.mark.server


@pytest.mark.parametrize("name", fields_on("shared"))
def test_a_field(plain, target, mock, name):
    target.retune(mode="ordinary")
    compare_field(plain, target, mock, name)


@pytest.mark.parametrize("path", ROUTE_CASES)
def test_a_route(models, plain, target, mock, path):
    target.retune(mode="ordinary")
    body = ROUTE_CASES[path] | ({} if path == "/generate" else {"model": str(models.target)})
    compare(plain, target, mock, lambda server: posted(server, path, body).json())


@pytest.mark.parametrize("name", [name for name, each in words_of(FIELDS) if each == REFUSED_BY_SGLANG])
def test_a_refused_field_fails_that_request_alone(target, mock, name):
    value, cause = {"beam_width": (2, "beam"), "watermark": ({"enabled": True}, "watermark")}[name]
    reply = target.post(
        "/generate", {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 4, name: value}}
    )
    assert reply.status_code == 400 and cause in reply.text.lower()
    assert len(target.tokens(PROMPT, 4)) == 4


def compare_on(servers, model, folder, *flags):
    port = free_port()
    role = ("--spectre-role=target", f"--spectre-zmq-port={port}", "--spectre-mode=ordinary")
    with (
        MockDrafter(port) as mock,
        Sglang("plain", model, folder, *flags, module=FORKING) as plain,
        Sglang("target", model, folder, *flags, *role, module=FORKING) as target,
    ):
        target.ready().await_drafters(1)
        for name in fields_on(servers):
            compare_field(plain.ready(), target, mock, name)
        assert target.total("internal_errors") == 0


@pytest.mark.exhaustive
def test_the_fields_that_need_seeds_or_strict_thinking(models, tmp_path):
    flags = ("--enable-deterministic-inference", "--enable-strict-thinking", "--reasoning-parser=qwen3")
    compare_on("seeded", models.target, tmp_path, *flags)


@pytest.mark.exhaustive
def test_the_fields_that_need_a_vision_model(tmp_path):
    """This one has no multimodal positions, which would make its verifies padded."""
    compare_on("vision", build_architecture(tmp_path / "model", "gemma4"), tmp_path)


@pytest.mark.exhaustive
def test_the_fields_that_need_an_adapter(models, tmp_path):
    adapter, _ = build_adapter(tmp_path / "a", models.target, seed=0, rank=16)
    compare_on("adapted", models.target, tmp_path, "--lora-paths", f"a={adapter}")
