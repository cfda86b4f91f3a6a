"""Everything that the platform changes in SGLang beyond what the platform interface offers."""

import pkgutil
from typing import Any

from spectre.cpu import ATTENTION_BACKEND
from spectre.cpu.defaults import admit_attention_backend, declare_defaults, declare_kv_pool
from spectre.cpu.startup import prepare_worker_environment
from spectre.host import HookRegistry, HookType, choices, register_resolution_hook
from spectre.host.release import tables


def skip(*args: Any, **kwargs: Any) -> None:
    """Replace a step that does not apply to a CPU."""


def narrow_weights(model: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    from spectre.cpu import model_tuning, precision

    precision.compute_in(model, model_config.dtype)
    model_tuning.narrow_weights(model, getattr(model_config.hf_text_config, "dtype", None))


def keep_torch_off_cuda(*args: Any, **kwargs: Any) -> None:
    """In a scheduler only. Some of SGLang's code takes the device that torch was built for, which is CUDA."""
    import torch

    find_module = torch.get_device_module
    torch.get_device_module = lambda device=None: find_module(device or "cpu")  # type: ignore[assignment]
    torch.cuda.Event = torch.cpu.Event  # type: ignore[assignment, misc]
    torch.cuda.current_stream = torch.cpu.current_stream  # type: ignore[assignment]
    torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore[assignment, method-assign, misc]


def copy_kv_with_torch(pool: Any) -> None:
    pool.use_native_move_kv_cache = True


def refuse_weight_update(*args: Any, **kwargs: Any) -> str:
    return "SPECTRE's CPU platform packs weights at start-up: restart the server to change them."


def last_slots(*args: Any, **kwargs: Any) -> Any:
    from spectre.host import get_last_loc_torch

    return get_last_loc_torch(*args, **kwargs)


def all_gather(group: Any, output: Any, input: Any) -> None:
    group._all_gather_into_tensor(output, input)


def reduce_scatter(group: Any, output: Any, input: Any) -> None:
    group._reduce_scatter_tensor(output, input)


def copy_rows(*args: Any, **kwargs: Any) -> None:
    from spectre.host import memcpy_cpu

    memcpy_cpu(*args, **kwargs)


def mask_tokens(logits: Any, vocab_mask: Any) -> None:
    from xgrammar import apply_token_bitmask_inplace

    apply_token_bitmask_inplace(logits, vocab_mask, backend="cpu")


def _create_attention_backend(model_runner: Any) -> Any:
    from spectre.cpu.attention_backend import CpuAttentionBackend

    return CpuAttentionBackend(model_runner)


def register_hooks() -> None:
    from spectre.host import register_attention_backend

    prepare_worker_environment()
    register_attention_backend(ATTENTION_BACKEND)(_create_attention_backend)
    choices.add_attention_backend_choices([ATTENTION_BACKEND])
    choices.add_deterministic_attention_backend_choices([ATTENTION_BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([ATTENTION_BACKEND])
    register_resolution_hook("handle_missing_default_values")(declare_defaults)
    register_resolution_hook("handle_model_specific_adjustments")(admit_attention_backend)
    register_resolution_hook("handle_gpu_memory_settings")(declare_kv_pool)
    for target, (kind, name) in tables.CPU_HOOKS.items():
        HookRegistry.register(f"sglang.{target}", pkgutil.resolve_name(f"spectre.cpu.{name}"), HookType[kind])
