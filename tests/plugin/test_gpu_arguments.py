"""What SGLang decides for a target before it starts, on cards that this machine only pretends to have."""

from types import SimpleNamespace
from unittest import mock

import pytest

import spectre
from rigs.architectures import build_architecture
from rigs.servers import free_port
from rigs.tiny_models import build_tiny_model


def resolved(model, role="target", **flags):
    args = spectre.server_args(role, model_path=str(model), zmq_port=free_port(), **flags)
    args.resolve_once()
    return args


def plain(model, **flags):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    return ServerArgs(model_path=str(model), **flags)


@pytest.mark.parametrize("flags", [{}, {"page_size": 64, "speculative_eagle_topk": 1}], ids=["bare", "paged"])
@pytest.mark.parametrize(("card", "backend"), [("sm100", "trtllm_mha"), ("hopper_with_cuda_12_3", "fa3")])
def test_a_target_gets_plain_servings_attention_backend(models, card, backend, flags):
    from sglang.srt.arg_groups import attention_hook, model_override_base

    hardware = SimpleNamespace(
        is_sm100=False,
        is_hopper_with_cuda_12_3=False,
        is_hip=False,
        is_mlu=False,
        is_sail=False,
        has_flashinfer=True,
    )
    setattr(hardware, f"is_{card}", True)
    chosen = []

    def handle_attention_backend_compatibility(args):
        with (
            mock.patch.object(model_override_base, "get_platform", lambda: hardware),
            mock.patch.object(model_override_base, "current_platform", mock.Mock(is_out_of_tree=bool)),
        ):
            model = SimpleNamespace(hf_config=mock.Mock(architectures=[]), has_asymmetric_kv=False)
            model.has_attention_sinks = False
            model.head_dim = model.v_head_dim = model.swa_head_dim = model.swa_v_head_dim = 128
            chosen.append(model_override_base.get_default_attn_backend(args, False, model))

    with mock.patch.object(
        attention_hook, "handle_attention_backend_compatibility", handle_attention_backend_compatibility
    ):
        plain(models.target, page_size=flags.get("page_size")).resolve_once()
        resolved(models.target, **flags)
    assert chosen == [backend, backend]


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [
        ({"attention_backend": "flashinfer"}, True),
        ({"attention_backend": "triton", "prefill_attention_backend": "flashinfer"}, True),
        ({"attention_backend": "triton", "decode_attention_backend": "flashinfer"}, False),
        ({"attention_backend": "triton"}, False),
    ],
)
def test_flashinfer_may_not_verify_a_sliding_window(tmp_path, flags, is_refused):
    model = build_tiny_model(tmp_path, seed=1, attention_chunk_size=32)
    if is_refused:
        with pytest.raises(spectre.SettingsError, match="use --attention-backend triton"):
            resolved(model, **flags)
    else:
        assert resolved(model, **flags).speculative_algorithm == "SPECTRE"


def test_a_sliding_window_that_triton_decodes_is_verified_by_triton(tmp_path):
    model = build_tiny_model(tmp_path, seed=1, attention_chunk_size=32)
    with pytest.raises(spectre.SettingsError, match="choose one --attention-backend"):
        resolved(model, prefill_attention_backend="fa3", decode_attention_backend="triton")


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_a_backend_that_pads_is_refused_the_compact_layout(models, monkeypatch, backend):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "compact")
    with pytest.raises(spectre.SettingsError, match="unset SGLANG_RAGGED_VERIFY_MODE"):
        resolved(models.target, attention_backend=backend)
    assert resolved(models.draft, "draft", attention_backend=backend)._spectre.role == "draft"


def test_a_recurrent_model_is_a_narrower_target(tmp_path, monkeypatch):
    from sglang.srt.arg_groups.overrides import resolving_view

    model = build_architecture(tmp_path, "qwen3_next")
    for flags, width in (({}, 4), ({"speculative_num_steps": 7}, 8)):
        assert resolving_view(resolved(model, **flags)).speculative_num_draft_tokens == width
    assert resolved(model, "draft")._spectre.role == "draft"
    with pytest.raises(spectre.SettingsError, match="draft role does not support --enable-linear-replayssm"):
        resolved(model, "draft", enable_linear_replayssm=True)
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "compact")
    with pytest.raises(spectre.SettingsError, match="unset SGLANG_RAGGED_VERIFY_MODE"):
        resolved(model)


def test_a_window_that_shows_only_in_the_loaded_model_is_refused_too(models):
    from sglang.srt.runtime_context import get_context

    from spectre.plugin.target import worker

    loaded = SimpleNamespace(model_runner=SimpleNamespace(sliding_window_size=4095, device="cpu"))
    with (
        get_context().override_server_args(attention_backend="flashinfer"),
        mock.patch.object(worker, "Lockstep"),
        pytest.raises(spectre.SettingsError, match="sliding-window"),
    ):
        worker.SpectreWorker(resolved(models.target), 0, 0, loaded)


@pytest.mark.parametrize(("backend", "index_bytes"), [("triton", 8), (None, 0)])
@pytest.mark.parametrize(("mode", "graphs", "rows"), [("auto", 92, 1024), ("hybrid", 72, 1024)])
def test_graphs_are_few_and_their_memory_is_set_aside(models, mode, graphs, rows, backend, index_bytes):
    from sglang.srt.arg_groups import cuda_graph_hook, memory_hook
    from sglang.srt.arg_groups.overrides import resolving_view

    from spectre.plugin.target.graph_budget import batch_sizes, captured_widths

    target, other = (
        resolved(models.target, mode=mode, attention_backend=backend, max_running_requests=256),
        plain(models.target),
    )
    other.resolve_once()
    sizes = cuda_graph_hook.generate_decode_cuda_graph_batch_sizes(target, 256)
    assert sizes == cuda_graph_hook.generate_decode_cuda_graph_batch_sizes(other, 256)
    widths = captured_widths(resolving_view(target).speculative_num_draft_tokens, target._spectre)
    captured = [(size, width) for width in widths for size in batch_sizes(sizes, width, widths)]
    assert len(captured) == graphs and max(size * width for size, width in captured) == rows
    for args in (target, other):
        decode = resolving_view(args).cuda_graph_config.decode
        decode.backend, decode.bs, decode.max_bs = "full", [*sizes, 512], 512
    indices = (len(widths) - 1) * rows * 1024 * index_bytes / 2**20
    if backend and mode == "auto":  # Three widths of trees, each of 128 rows with their masks
        indices += 3 * 128 * 1024 * (index_bytes + 1) / 2**20
    extra = memory_hook.reserve_for_graph_mb(target) - memory_hook.reserve_for_graph_mb(other)
    assert extra == 2 * (rows - 256) + indices == target._spectre_reserve_mb
