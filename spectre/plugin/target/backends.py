"""What each attention backend can verify, and where its verify is known to differ from its decode step."""

from __future__ import annotations

from typing import Any

from spectre.host import (
    MHATokenToKVPool,
    envs,
    get_exec,
    get_spec,
    ragged_verify_compact_enabled,
    require_mlp_sync,
    uses_ssm_state,
)
from spectre.plugin.target.graph_budget import MASKING_BACKENDS
from spectre.plugin.validation import backend_of, needs_one_length
from spectre.settings import SettingsError


def refuse_unverifiable(runner: Any) -> None:
    """Once the model is loaded. The self-check would miss these: most take a long context or an image."""
    model = runner.model_config
    layers = [layer for layer in runner.model.modules() if hasattr(layer, "xai_temperature_len")]
    grows_colder = any(layer.xai_temperature_len > 0 for layer in layers)
    verifies, decodes = _backend_of(get_spec().speculative_attention_mode), _backend_of("decode")
    other_model = "choose another --model-path"
    faults = {
        # Only SGLang's own sampling step records a token in their tables, so even plain rounds are wrong.
        f"a model with n-gram embeddings; {other_model}": model.use_ngram_embedding or model.use_engram,
        f"a model whose window always holds the prompt; {other_model}": runner.prefill_aware_swa,
        # Without a graph, a verify would be given the images again.
        f"a multimodal model that runs through Transformers; {other_model}": type(
            runner.model
        ).__name__.startswith("TransformersMultiModal"),
        "a length for each request with DP attention or all-to-all expert parallelism; "
        "unset SGLANG_RAGGED_VERIFY_MODE": require_mlp_sync() and ragged_verify_compact_enabled(),
        # Not every backend applies these.
        f"this model's attention scaling with {verifies} while {decodes} decodes; "
        "add --speculative-attention-mode decode": verifies != decodes
        and (grows_colder or any(layer.logit_cap for layer in layers)),
        "this model's attention temperature under --enable-deterministic-inference; remove that flag": (
            grows_colder and get_exec().deterministic.enable_deterministic_inference
        ),
    }
    for fault, applies in faults.items():
        if applies:
            raise SettingsError(f"a target cannot verify {fault}")


def prefer_compact(runner: Any) -> None:
    """Before graphs are captured. SGLang takes the layout from the environment, and so may the operator."""
    backend, layout = runner.attn_backend, envs.SGLANG_RAGGED_VERIFY_MODE
    parts = backend, getattr(backend, "prefill_backend", None), getattr(backend, "decode_backend", None)
    obstacles = (
        must_pad(runner),
        # --kv-canary takes every request to have the full width.
        runner.canary_manager is not None,
        get_exec().graph.disable_cuda_graph_padding,
        # For MLA it would copy the layout to the host in every round.
        _backend_of(get_spec().speculative_attention_mode) == "flashinfer",
        # TRT-LLM's kernel for cards other than the largest Blackwells
        any(getattr(part, "is_xqa_impl", False) for part in parts),
    )
    if backend.supports_ragged_verify_graph and not layout.is_set() and not any(obstacles):
        layout.set("compact")


def must_pad(runner: Any) -> bool:
    model = runner.model_config
    # An eager verify's rows are padded for the ranks' exchange, and a compact layout would not be.
    return require_mlp_sync() or needs_one_length(model, uses_ssm_state(model), runner.lora_manager)


def obstacle_to_trees(runner: Any, has_graphs: bool) -> str | None:
    """In words that follow "since". The self-check would miss some of these, and the rest spare a capture."""
    model, modules = runner.model_config, list(runner.model.modules())
    layers = [layer for layer in modules if hasattr(layer, "xai_temperature_len")]
    is_free = not has_graphs and getattr(runner.attn_backend, "verifies_any_width", False)
    unmasked = {_backend_of("prefill"), _backend_of("decode")} - {*MASKING_BACKENDS}
    obstacles = {
        "the ranks pad a verify for their exchange": require_mlp_sync(),
        "the model has recurrent layers, multimodal positions or LoRA": must_pad(runner),
        # Kernels take a row's place for its position.
        "the model's attention has a window, chunks or a temperature": model.attention_chunk_size is not None
        or any((layer.sliding_window_size or 0) > 0 or layer.xai_temperature_len > 0 for layer in layers),
        "each row of a model with experts reads more weights": any(
            hasattr(module, "moe_runner_config") for module in modules
        ),
        "an accepted path is moved only within a plain pool of keys and values": (
            type(runner.token_to_kv_pool) is not MHATokenToKVPool
        ),
        "--kv-canary takes every verify for a chain": runner.canary_manager is not None,
        f"attention backend {min(unmasked, default='')} takes no mask": unmasked and not is_free,
        "they would run without graphs": not has_graphs and not is_free,
        "their rounding depends on their shape, which --enable-deterministic-inference forbids": has_graphs
        and get_exec().deterministic.enable_deterministic_inference,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def has_one_width(runner: Any) -> bool:
    """FlashInfer's Gated DeltaNet kernel spaces a narrower verify's states otherwise than they are read."""
    flags = get_exec().mamba
    kernel = flags.linear_attn_verify_backend or flags.linear_attn_decode_backend or flags.linear_attn_backend
    return uses_ssm_state(runner.model_config) and kernel == "flashinfer"


def unverified_chunk(runner: Any) -> int | None:
    """FlashAttention decodes Llama 4 in chunks, but its verify graphs attend to the whole context."""
    model, names = runner.model_config, {_backend_of("prefill"), _backend_of("decode")}
    return model.attention_chunk_size if model.is_local_attention_model and names & {"fa3", "fa4"} else None


def _backend_of(phase: str) -> str:
    return backend_of(get_exec().kernel, phase)
