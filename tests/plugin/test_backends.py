"""What a target does about backends and models whose verify differs from their decode step."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest

from spectre import SettingsError


@pytest.fixture
def server(monkeypatch):
    """Gives a loaded model's runner, on a server with these flags."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_context

    load_plugins()
    from spectre.plugin.target import backends

    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "")  # so that it is put back
    monkeypatch.delenv("SGLANG_RAGGED_VERIFY_MODE")
    monkeypatch.setattr(backends, "uses_ssm_state", lambda model: model.is_recurrent)
    monkeypatch.setattr(backends, "require_mlp_sync", lambda: False)
    overrides = []

    def start(flags=None, layer=None, backend=None, **facts):
        overrides.append(get_context().override_server_args(**{"attention_backend": "fa3", **(flags or {})}))
        overrides[-1].__enter__()
        untrue = "is_recurrent model_is_mrope use_ngram_embedding use_engram is_local_attention_model"
        model = dict.fromkeys(untrue.split(), False) | {"context_len": 99999, "attention_chunk_size": 8192}
        usual = {"xai_temperature_len": -1, "logit_cap": 0, "sliding_window_size": -1}
        attention = SimpleNamespace(**usual | (layer or {}))
        return SimpleNamespace(
            model_config=SimpleNamespace(**model | facts),
            model=SimpleNamespace(modules=lambda: [attention]),
            attn_backend=SimpleNamespace(**{"supports_ragged_verify_graph": True, **(backend or {})}),
            lora_manager=None,
            canary_manager=None,
            prefill_aware_swa=False,
            decode_cuda_graph_runner=None,
        )

    yield start
    for override in overrides:
        override.__exit__(None, None, None)


def widths_of(runner, captured):
    from spectre.plugin.target.widths import Widths

    with mock.patch.object(Widths, "_build"):
        return Widths(runner, captured)


@pytest.mark.parametrize(
    ("setup", "is_compact"),
    [
        ({}, True),
        ({"backend": {"supports_ragged_verify_graph": False}}, False),
        ({"backend": {"prefill_backend": SimpleNamespace(is_xqa_impl=True)}}, False),
        ({"flags": {"attention_backend": "flashinfer"}}, False),
        ({"flags": {"disable_cuda_graph_padding": True}}, False),
        ({"is_recurrent": True}, False),
        ({"model_is_mrope": True}, False),
    ],
)
def test_a_length_for_each_request_is_the_default_where_it_can_run(server, setup, is_compact):
    from spectre.plugin.target.backends import prefer_compact

    prefer_compact(runner := server(**setup))
    assert widths_of(runner, [1, 4, 8]).is_ragged == is_compact


@pytest.mark.parametrize(
    ("setup", "changes", "obstacle"),
    [
        ({}, {}, None),
        ({"flags": {"attention_backend": "flashinfer"}}, {}, None),
        ({"flags": {"decode_attention_backend": "trtllm_mha"}}, {}, "trtllm_mha takes no mask"),
        ({"flags": {"enable_deterministic_inference": True}}, {}, "rounding"),
        ({"is_recurrent": True}, {}, "recurrent"),
        ({"model_is_mrope": True}, {}, "multimodal"),
        ({}, {"lora_manager": object()}, "LoRA"),
        ({"layer": {"sliding_window_size": 127}}, {}, "window"),
        ({"layer": {"xai_temperature_len": 1024}}, {}, "temperature"),
        ({"attention_chunk_size": 8192}, {}, "chunks"),
        ({"layer": {"moe_runner_config": None}}, {}, "experts"),
        ({}, {"token_to_kv_pool": object()}, "plain pool"),
        ({}, {"canary_manager": object()}, "--kv-canary"),
    ],
)
def test_what_keeps_a_server_to_chains(server, setup, changes, obstacle):
    from spectre.host import MHATokenToKVPool
    from spectre.plugin.target.backends import obstacle_to_trees

    runner = server(**{"attention_chunk_size": None} | setup)
    vars(runner).update({"token_to_kv_pool": object.__new__(MHATokenToKVPool)} | changes)
    found = obstacle_to_trees(runner, has_graphs=True)
    assert obstacle in found if obstacle else found is None
    assert obstacle_to_trees(runner, has_graphs=False)


@pytest.mark.parametrize(
    ("mode", "given", "on_a_cpu", "with_graphs"),
    [
        ("auto", {}, [2, 3, 4, 5, 6, 8, 12, 16], [16, 32, 64]),
        ("auto", {"speculative_num_draft_tokens": 16}, [2, 3, 4, 5, 6, 8, 12, 16], [16]),
        ("auto", {"speculative_num_steps": 6}, [2, 3, 4, 5, 6, 7], []),
        ("hybrid", {}, [], []),
    ],
)
def test_only_auto_has_trees_and_none_is_wider_than_a_given_width(server, mode, given, on_a_cpu, with_graphs):
    from spectre.plugin.target import widths
    from spectre.plugin.target.graph_budget import widest_of, widest_tree
    from spectre.settings import Settings

    args = SimpleNamespace(**{"speculative_num_draft_tokens": None, "speculative_num_steps": None} | given)
    runner, settings = server(backend={"verifies_any_width": True}), Settings("target", mode=mode)
    for runner.decode_cuda_graph_runner, expected in ((None, on_a_cpu), (mock.Mock(), with_graphs)):
        with (
            mock.patch.object(widths, "obstacle_to_trees", return_value=None),
            mock.patch.object(widths.Widths, "_build_narrow"),
        ):
            room = widths.Widths(runner, [1, widest_of(args, settings)], widest_tree(args, settings)).trees
        assert list(room.largest_batches) == expected and bool(room.why_none) != bool(expected)


def test_the_operator_can_still_choose_padding(server, monkeypatch):
    from spectre.plugin.target.backends import prefer_compact

    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "static")
    prefer_compact(runner := server())
    assert widths_of(runner, [1, 4, 8]).usable == [1, 4, 8]


@pytest.mark.parametrize(
    ("flags", "longest"),
    [
        ({}, 8192),
        ({"attention_backend": "triton", "decode_attention_backend": "fa4"}, 8192),
        ({"attention_backend": "trtllm_mha"}, 99999),
    ],
)
def test_llama_4_is_verified_only_within_its_first_chunk_on_flash_attention(server, flags, longest):
    widths = widths_of(server(flags, is_local_attention_model=True), [1, 4])
    assert widths.longest_sequence == longest and bool(widths.switched_off) == (longest == 8192)


def test_a_context_shorter_than_the_chunk_still_ends_the_verifies(server):
    assert widths_of(server(is_local_attention_model=True, context_len=4096), [1, 4]).longest_sequence == 4096


@pytest.mark.parametrize(
    ("flags", "usable"),
    [
        ({}, [1, 2, 4]),
        ({"linear_attn_decode_backend": "flashinfer"}, [1, 4]),
        ({"linear_attn_backend": "flashinfer"}, [1, 4]),
        ({"linear_attn_backend": "flashinfer", "linear_attn_verify_backend": "triton"}, [1, 2, 4]),
    ],
)
def test_flashinfers_recurrent_kernel_verifies_only_at_its_buffers_width(server, flags, usable):
    assert widths_of(server(flags, is_recurrent=True), [1, 2, 4]).usable == usable


PAIR = {"decode_attention_backend": "trtllm_mha"}


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ({"use_ngram_embedding": True}, "n-gram embeddings"),
        ({"flags": PAIR, "layer": {"logit_cap": 30}}, "--speculative-attention-mode decode"),
        ({"flags": PAIR | {"speculative_attention_mode": "decode"}, "layer": {"logit_cap": 30}}, None),
        ({"flags": PAIR}, None),
        ({"layer": {"xai_temperature_len": 1024}}, None),
        (
            {"flags": {"enable_deterministic_inference": True}, "layer": {"xai_temperature_len": 8}},
            "temperature",
        ),
    ],
)
def test_what_no_short_probe_would_show_is_refused(server, setup, cause):
    from spectre.plugin.target.backends import refuse_unverifiable

    runner = server(**setup)
    if cause is None:
        assert refuse_unverifiable(runner) is None
    else:
        with pytest.raises(SettingsError, match=cause):
            refuse_unverifiable(runner)


def test_the_log_gives_the_reserve_in_tokens(server, caplog):
    from spectre.plugin.target.graph_budget import log_reserve

    scheduler = mock.Mock(max_total_num_tokens=10240, server_args=SimpleNamespace(_spectre_reserve_mb=2048))
    scheduler.token_to_kv_pool_allocator.get_kvcache().mem_usage = 2.5
    with caplog.at_level(logging.INFO):
        log_reserve(scheduler)
    assert "2.0 GB" in caplog.text and "about 8192 tokens of KV; the pool has 10240" in caplog.text
