"""Random LoRA adapters for a tiny Llama, each with a merged checkpoint that computes the same."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def build_adapter(folder, model, *, seed, rank):
    """Returns the adapter's folder, and the merged model's."""
    adapter, merged = folder / "adapter", shutil.copytree(model, folder / "merged")
    random, parts = np.random.default_rng(seed), {}
    weights = {
        name: value.astype(np.float32) for name, value in load_file(model / "model.safetensors").items()
    }
    for name, weight in weights.items():
        if (module := name.removesuffix(".weight")).endswith(_MODULES):
            outputs, inputs = weight.shape
            down = random.standard_normal((rank, inputs), np.float32) / inputs**0.5
            up = random.standard_normal((outputs, rank), np.float32) * 0.3 / rank**0.5
            parts |= {f"base_model.model.{module}.lora_{k}.weight": v for k, v in (("A", down), ("B", up))}
            weight += up @ down
    save_file(weights, merged / "model.safetensors", metadata={"format": "pt"})
    adapter.mkdir()
    save_file(parts, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": _MODULES}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return adapter, merged
