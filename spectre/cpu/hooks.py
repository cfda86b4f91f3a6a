"""Everything that the platform changes in SGLang beyond what the platform interface offers."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from spectre.cpu.defaults import declare_defaults, declare_kv_pool
from spectre.cpu.kernels import assign_request_slots, murmur_hash32
from spectre.cpu.platform import ATTENTION_BACKEND
from spectre.cpu.startup import prepare_worker_environment, read_quantization_from_cache
from spectre.cpu.threads import set_rank_threads


def _skip(*args: Any, **kwargs: Any) -> None:
    """Replace a step that does not apply to a CPU."""


def _narrow_weights(model: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    from spectre.cpu.model_tuning import narrow_weights

    narrow_weights(model, getattr(model_config.hf_text_config, "dtype", None))


def _copy_kv_with_torch(pool: Any) -> None:
    pool.use_native_move_kv_cache = True


def _refuse_weight_update(*args: Any, **kwargs: Any) -> str:
    return "SPECTRE's CPU platform packs weights at start-up: restart the server to change them."


def _last_slots(*args: Any, **kwargs: Any) -> Any:
    from sglang.srt.mem_cache.allocation import get_last_loc_torch

    return get_last_loc_torch(*args, **kwargs)


def _create_attention_backend(model_runner: Any) -> Any:
    from spectre.cpu.attention_backend import CpuAttentionBackend

    return CpuAttentionBackend(model_runner)


# Targets are relative to the sglang package.
_HOOKS: dict[str, tuple[HookType, Callable[..., Any]]] = {
    "srt.configs.model_config.ModelConfig._parse_quant_hf_config": (
        HookType.AROUND,
        read_quantization_from_cache,
    ),
    "srt.utils.numa_utils.init_threads_binding": (HookType.REPLACE, set_rank_threads),
    # On AMX and ARM hosts this calls into the CPU build of sgl_kernel.
    "srt.distributed.bootstrap._init_cpu_threads_env": (HookType.REPLACE, _skip),
    "srt.model_loader.loader._initialize_model": (HookType.AFTER, _narrow_weights),
    "srt.model_executor.model_runner_components.weight_updater._unsupported_derived_weight_cache_error": (
        HookType.REPLACE,
        _refuse_weight_update,
    ),
    "srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": (
        HookType.REPLACE,
        _copy_kv_with_torch,
    ),
    "srt.mem_cache.allocation.assign_req_to_token_pool_func": (HookType.REPLACE, assign_request_slots),
    # SGLang picks the torch version by the attention backend's name.
    "srt.mem_cache.allocation.get_last_loc": (HookType.REPLACE, _last_slots),
    "kernels.ops.sampling.murmur_hash.murmur_hash32": (HookType.REPLACE, murmur_hash32),
    # It would send matrix products to Triton kernels.
    "srt.model_executor.model_runner.ModelRunner.maybe_enable_batch_invariant_mode": (
        HookType.REPLACE,
        _skip,
    ),
}


def register_hooks() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    prepare_worker_environment()
    register_attention_backend(ATTENTION_BACKEND)(_create_attention_backend)
    choices.add_attention_backend_choices([ATTENTION_BACKEND])
    choices.add_deterministic_attention_backend_choices([ATTENTION_BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([ATTENTION_BACKEND])
    register_resolution_hook("handle_missing_default_values")(declare_defaults)
    register_resolution_hook("handle_gpu_memory_settings")(declare_kv_pool)
    for target, (kind, hook) in _HOOKS.items():
        HookRegistry.register(f"sglang.{target}", hook, kind)


def require_hooks() -> None:
    """Stop if a hook did not take: SGLang only logs that, and would fail later for no clear reason."""
    if missing := [target for target in _HOOKS if f"sglang.{target}" not in HookRegistry._patched]:
        raise RuntimeError(f"SPECTRE's CPU platform needs sglang 0.5.23: it could not hook {missing[0]}")
