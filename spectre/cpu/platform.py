"""The platform object that SGLang consults, and the server defaults that suit a CPU."""

import os
from typing import Any

import torch

from spectre.cpu import ATTENTION_BACKEND
from spectre.cpu.startup import shorten_imports
from spectre.host import CpuDeviceMixin, PlatformCapabilities, PlatformEnum, SRTPlatform
from spectre.host.release import refusal, tables


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    # SGLang's own CPU identity would send it to kernels that only its CPU build contains.
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(supports_triton=os.environ.get("TRITON_INTERPRET") == "1")

    def __init__(self) -> None:
        # SGLang chooses its platform among its first imports, long before it loads plugins.
        shorten_imports()

    def get_device(self, device_id: int | None = 0) -> str:
        return "cpu"

    def get_default_attention_backend(self) -> str:
        return ATTENTION_BACKEND

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        # SGLang's built-in algorithms need kernels that have no torch version.
        return algorithm.upper() == "SPECTRE"

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CPU

    def apply_server_args_defaults(self, server_args: Any) -> None:
        require_hooks()

    def post_load_model(self, model: torch.nn.Module) -> None:
        from spectre.cpu.model_tuning import tune_model

        require_hooks()
        tune_model(model)


def require_hooks() -> None:
    """Stop if a hook did not take: SGLang only logs that, and would fail later for no clear reason."""
    from spectre.host import HookRegistry

    if reason := refusal():
        raise RuntimeError(f"SPECTRE's CPU platform: {reason}")
    for target in tables.CPU_HOOKS:
        if f"sglang.{target}" not in HookRegistry._patched:
            raise RuntimeError(
                f"SPECTRE's CPU platform needs sglang {tables.VERSION}: it could not hook {target}"
            )
