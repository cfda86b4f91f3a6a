"""Tiny random checkpoints of architectures other than Llama's, with the same tokenizer."""

import json
from pathlib import Path

import torch

from rigs.tiny_models import EOS_ID, LOGIT_SPREAD, VOCAB_SIZE, build_tiny_model

WINDOW = 16
VISION_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
_PIXTRAL_TOKENS = ("[IMG]", "[IMG_BREAK]", "[IMG_END]")
_GEMMA_TOKENS = ("image", "boi", "eoi", "audio", "boa", "eoa", "video")
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}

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
_VISION = {
    "vocab_size": VOCAB_SIZE + len(VISION_TOKENS),
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
# By Transformers' name for each.
ARCHITECTURES = {
    "qwen3_next": _GATED_DELTA | _EXPERTS,
    "qwen3_5": _GATED_DELTA | _VISION | {"partial_rotary_factor": 1.0},
    "qwen3_vl": _VISION,
    "gemma3_text": _WINDOWS | {"tie_word_embeddings": True},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    # As E2B: wider full layers, layers that read another's KV, and an embedding for each layer
    "gemma4": _WINDOWS
    | {
        "vocab_size": VOCAB_SIZE + len(_GEMMA_TOKENS),
        "vocab_size_per_layer_input": VOCAB_SIZE + len(_GEMMA_TOKENS),
        "hidden_size_per_layer_input": 16,
        "tie_word_embeddings": True,
        "global_head_dim": 64,
        "num_kv_shared_layers": 2,
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    # MLA, a dense first layer, and then a shared expert beside groups of routed ones
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 16,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "rope_parameters": _YARN,
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    # Ministral 3
    "mistral3": {"model_type": "ministral3", "vocab_size": VOCAB_SIZE + len(_PIXTRAL_TOKENS)},
}
_KEPT_IN_FLOAT32 = {"qwen3_5": ("A_log", "linear_attn.norm.weight")}


def build_architecture(path, name, *, seed=1, noise=0.0, **shape) -> Path:
    """`noise` perturbs the weights of the same seed."""
    folder = build_tiny_model(path, seed=seed, context=_SHAPE["max_position_embeddings"])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)  # Transformers draws some biases itself.
        model = _BUILDERS.get(name, _text_only)(folder, name, _SHAPE | ARCHITECTURES[name] | shape)
    signal, perturbation = (torch.Generator().manual_seed(2 * seed + stream) for stream in (0, 1))
    with torch.no_grad():
        for label, weight in model.named_parameters():
            drawn = torch.randn(weight.shape, generator=signal)
            drawn += noise * torch.randn(weight.shape, generator=perturbation)
            if label.endswith("A_log"):
                # Slow decay, so that a wrong state shows many tokens later.
                weight.copy_(drawn - 3)
            elif label.endswith("sinks"):
                weight.copy_(drawn)
            elif weight.ndim == 1:
                weight.add_(0.1 * drawn)
            else:
                weight.copy_(drawn if "embed_tokens" in label else drawn / _inputs(weight) ** 0.5)
        head = model.get_output_embeddings().weight
        # A large tied head would only repeat its input.
        head[EOS_ID + 1 :] *= 0.03 if model.config.tie_word_embeddings else LOGIT_SPREAD
        head[: EOS_ID + 1] = head[VOCAB_SIZE:] = 0
    _save_in_bfloat16(model, folder, _KEPT_IN_FLOAT32.get(name, ()))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_ID}))
    return folder


def _save_in_bfloat16(model, folder, kept):
    """As the published checkpoints are. SGLang builds some layers in the type that the config names."""
    exact = {label: weight.data for label, weight in model.named_parameters() if label.endswith(kept)}
    model.to(torch.bfloat16)
    for label, weight in exact.items():
        model.get_parameter(label).data = weight
    for part in model.config.sub_configs:
        if (config := getattr(model.config, part)) is not None:
            config.dtype = torch.bfloat16
    model.save_pretrained(folder)


def _inputs(weight):
    """Three dimensions are experts' matrices or a convolution of one channel. Five are image patches."""
    return weight[0].numel() if weight.ndim > 3 else weight.shape[-1]


def _text_only(folder, name, shape):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **shape))


def _with_qwen_vision(folder, name, shape):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(VISION_TOKENS), special_tokens=True)
    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    pixels = {"size": {"shortest_edge": 64**2, "longest_edge": 128**2}}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches, **pixels),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches),
    ).save_pretrained(folder)
    vision = {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_heads": 2,
        "num_position_embeddings": 16,
    }
    vision |= {"out_hidden_size": shape["hidden_size"], "deepstack_visual_indexes": [0]}
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    ids = {name: VOCAB_SIZE + index for index, name in enumerate(names)}
    return _multimodal(name, shape, vision, **ids)


def _with_pixtral(folder, name, shape):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(_PIXTRAL_TOKENS), special_tokens=True)
    images = transformers.PixtralImageProcessor(size={"longest_edge": 64})
    transformers.PixtralProcessor(images, tokenizer, spatial_merge_size=2).save_pretrained(folder)
    vision = _TOWER | {"head_dim": 32, "image_size": 64, "patch_size": 16}
    return _multimodal(name, shape, vision, image_token_index=VOCAB_SIZE)


def _with_gemma_vision(folder, name, shape):
    import transformers

    tokens = {f"{kind}_token": f"<|{kind}|>" for kind in _GEMMA_TOKENS}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens)
    parts = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4ImageProcessor()
    transformers.Gemma4Processor(*parts, tokenizer, transformers.Gemma4VideoProcessor()).save_pretrained(
        folder
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    return _multimodal(name, shape, _TOWER | {"num_key_value_heads": 2, "head_dim": 32}, **ids)


def _multimodal(name, shape, vision, **ids):
    import transformers

    config = transformers.AutoConfig.for_model(
        name, text_config=shape, vision_config=vision, tie_word_embeddings=shape["tie_word_embeddings"], **ids
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


_BUILDERS = {
    "qwen3_5": _with_qwen_vision,
    "qwen3_vl": _with_qwen_vision,
    "gemma4": _with_gemma_vision,
    "mistral3": _with_pixtral,
}
