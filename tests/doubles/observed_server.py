"""SGLang's server, on graphs if a test asks, with two outputs that a CPU or a stock model would not give."""

import os
import runpy
from pathlib import Path

import torch


def likeliest_tokens(config):
    """For --forward-hooks. It stands for a model from outside SGLang, once a file exists."""

    def hook(module, inputs, output):
        if Path(config["once"]).exists():
            output.customized_info = {"likeliest": output.next_token_logits.argmax(dim=1).tolist()}

    return hook


def _unpin_routed_experts(*args, **kwargs):
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **options: torch.empty(shape, dtype=dtype)


if __name__ == "__main__":
    server = "tests.graphs.server" if "GRAPH_CONTROLS" in os.environ else "rigs.forking_server"
    runpy.run_module(server)  # It names its platform, which must come before SGLang is imported.
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(
        "sglang.srt.managers.scheduler.Scheduler.init_memory_pools", _unpin_routed_experts, HookType.BEFORE
    )
    runpy.run_module(server, run_name="__main__")
