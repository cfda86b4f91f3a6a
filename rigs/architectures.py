"""Tiny random checkpoints of architectures other than Llama's, with the same tokenizer."""

import json
from pathlib import Path

import torch

from rigs.tiny_models import EOS_ID, LOGIT_SPREAD, VOCAB_SIZE, build_tiny_model

_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": EOS_ID,
}
_GATED_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
# By Transformers' name for each.
ARCHITECTURES = {
    "qwen3_next": _GATED_DELTA | _EXPERTS,
    "qwen3_5_text": _GATED_DELTA,
}


def build_architecture(path, name, *, seed=1, noise=0.0) -> Path:
    """`noise` perturbs the weights of the same seed."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = build_tiny_model(path, seed=seed, context=_SHAPE["max_position_embeddings"])
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **_SHAPE | ARCHITECTURES[name]))
    signal, perturbation = (torch.Generator().manual_seed(2 * seed + stream) for stream in (0, 1))
    with torch.no_grad():
        for label, weight in model.named_parameters():
            drawn = torch.randn(weight.shape, generator=signal)
            drawn += noise * torch.randn(weight.shape, generator=perturbation)
            if label.endswith("A_log"):
                # Slow decay, so that a wrong state shows many tokens later.
                weight.copy_(drawn - 3)
            elif weight.ndim == 1:
                weight.add_(0.1 * drawn)
            else:
                weight.copy_(drawn if "embed" in label else drawn / weight.shape[-1] ** 0.5)
        head = model.get_output_embeddings().weight
        head[EOS_ID + 1 :] *= LOGIT_SPREAD
        head[: EOS_ID + 1] = 0
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_ID}))
    return folder
