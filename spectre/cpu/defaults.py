"""Server settings that suit a CPU. Each yields to an explicit flag."""

import os
from collections.abc import Callable
from typing import Any

from spectre.cpu import ATTENTION_BACKEND
from spectre.host import declare_resolution, model_config_of, resolving_view

OVERLAP_VARIABLE = "SPECTRE_CPU_OVERLAP"  # SGLang has no flag that asks for its overlap scheduler.
_SOURCE = "platform:spectre_cpu"
_KV_POOL_BYTES = 2 << 30
_KV_POOL_TOKENS = (2048, 16384)
_RECURRENT_STATES = 80  # With the prefix cache and overlap, a running request takes five.
_LISTED_BACKENDS_ONLY = ("GptOss", "Gemma4")
_WHEN_UNSET = {
    "attention_backend": ATTENTION_BACKEND,
    "max_running_requests": 64,
    # A decode server's other choice is a pool of pinned memory.
    "disaggregation_decode_retraction_backup": "cpu_tensor",
    # Prefill is no faster per token in larger chunks, and a chunk stalls every running request.
    "chunked_prefill_size": 256,
}


def declare_defaults(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Wrap SGLang's step that fills in missing values, which comes before anything reads ours."""
    given = resolving_view(server_args)
    defaults: dict[str, Any] = {
        name: value for name, value in _WHEN_UNSET.items() if getattr(given, name) is None
    }
    if os.environ.get(OVERLAP_VARIABLE) != "1":
        defaults["disable_overlap_schedule"] = True  # With no device to run ahead of, it only adds latency.
    if given.dtype == "auto":
        defaults["dtype"] = "float32"
    if given.lora_backend == "csgmv" and not os.environ.get("TRITON_INTERPRET"):
        defaults["lora_backend"] = "torch_native"  # in place of SGLang's default, which needs Triton
    # Recurrent layers must keep their last inputs in the model's own type, and SGLang assumes bfloat16.
    os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", defaults.get("dtype", given.dtype))
    declare_resolution(
        server_args,
        _SOURCE,
        sleep_on_idle=True,
        disable_cuda_graph=True,
        **defaults,
    )
    previous(server_args)


def admit_attention_backend(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Wrap SGLang's step that holds some models to a list of backends, for features that ours has too."""
    (architecture, *_) = model_config_of(server_args).hf_config.architectures
    given = resolving_view(server_args)
    if architecture.startswith("GptOss") and given.moe_runner_backend == "auto":
        # It would choose a runner that lays the experts out for a GPU's kernels.
        declare_resolution(server_args, _SOURCE, moe_runner_backend="triton")
    if not (given.attention_backend == ATTENTION_BACKEND and architecture.startswith(_LISTED_BACKENDS_ONLY)):
        return previous(server_args)
    declare_resolution(server_args, _SOURCE, attention_backend="triton")
    previous(server_args)
    declare_resolution(server_args, _SOURCE, attention_backend=ATTENTION_BACKEND)


def declare_kv_pool(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Wrap SGLang's memory step, which would fill most of a machine that other servers share."""
    given = resolving_view(server_args)
    if given.mem_fraction_static is None:
        # Only a ceiling: the number of tokens sizes the pool.
        declare_resolution(server_args, _SOURCE, mem_fraction_static=0.95)
        if given.max_mamba_cache_size is None:
            declare_resolution(server_args, _SOURCE, max_mamba_cache_size=_RECURRENT_STATES)
        if given.max_total_tokens is None:
            declare_resolution(
                server_args, _SOURCE, max_total_tokens=_pool_tokens(model_config_of(server_args))
            )
    previous(server_args)


def _pool_tokens(model: Any) -> int:
    per_layer = 2 * model.get_total_num_kv_heads() * model.head_dim * model.dtype.itemsize
    fewest, most = _KV_POOL_TOKENS
    return max(fewest, min(most, _KV_POOL_BYTES // (per_layer * model.num_hidden_layers)))
