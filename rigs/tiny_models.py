"""Tiny random Llama checkpoints that a real SGLang server loads in a moment, built without a network."""

import itertools
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCAB_SIZE = 512
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_ID = 2
# A model with this noise picks the noiseless model's greedy token about three times in four.
PARTLY_RIGHT_NOISE = 0.06

HIDDEN, INTERMEDIATE, HEADS, KV_HEADS = 128, 256, 4, 2
LOGIT_SPREAD = 5.0

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build_tiny_model(
    path,
    *,
    seed,
    layers=2,
    vocab_padding=0,
    context=2048,
    tokenizer_variant=0,
    noise=0.0,
    head_dim=32,
    **config,
) -> Path:
    """Write a model folder at `path`. Its greedy output is printable ASCII and never ends by itself.

    `noise` perturbs the weights of the same seed, `vocab_padding` appends unused embedding rows, and
    each `tokenizer_variant` is a different tokenizer of the same size. `config` goes into config.json.
    """
    folder = Path(path)
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "config.json": _config(layers, VOCAB_SIZE + vocab_padding, context, head_dim) | config,
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": EOS_ID},
        "tokenizer.json": _tokenizer(tokenizer_variant),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": SPECIAL_TOKENS[1],
            "eos_token": SPECIAL_TOKENS[EOS_ID],
            "pad_token": SPECIAL_TOKENS[0],
            "model_max_length": context,
            "clean_up_tokenization_spaces": False,
            "chat_template": CHAT_TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    weights = _weights(seed, layers, vocab_padding, noise, head_dim)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _config(layers, vocab_size, context, head_dim):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "vocab_size": vocab_size,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": EOS_ID,
        "torch_dtype": "float16",
    }


def _weights(seed, layers, vocab_padding, noise, head_dim):
    signal, perturbation = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])

    def normal(*shape):
        return signal.standard_normal(shape) + noise * perturbation.standard_normal(shape)

    def linear(outputs, inputs, gain=1.0):
        return normal(outputs, inputs) * gain / inputs**0.5

    def norm():
        return 1 + 0.1 * normal(HIDDEN)

    padding = ((0, vocab_padding), (0, 0))
    head = linear(VOCAB_SIZE, HIDDEN, LOGIT_SPREAD)
    # Special tokens and unprintable bytes stay unlikely, so replies run to their limit and decode cleanly.
    first_byte = len(SPECIAL_TOKENS)
    head[: first_byte + ord(" ")] *= 0.1
    head[first_byte + ord("~") + 1 : first_byte + 256] *= 0.1
    weights = {
        "model.embed_tokens.weight": np.pad(normal(VOCAB_SIZE, HIDDEN), padding),
        "lm_head.weight": np.pad(head, padding),
        "model.norm.weight": norm(),
    }
    for index in range(layers):
        layer = {
            "input_layernorm": norm(),
            # Sharp attention makes the output depend on which token sits where.
            "self_attn.q_proj": linear(HEADS * head_dim, HIDDEN, 1.5),
            "self_attn.k_proj": linear(KV_HEADS * head_dim, HIDDEN, 1.5),
            "self_attn.v_proj": linear(KV_HEADS * head_dim, HIDDEN),
            "self_attn.o_proj": linear(HIDDEN, HEADS * head_dim),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": linear(INTERMEDIATE, HIDDEN),
            "mlp.up_proj": linear(INTERMEDIATE, HIDDEN),
            "mlp.down_proj": linear(HIDDEN, INTERMEDIATE),
        }
        weights |= {f"model.layers.{index}.{name}.weight": value for name, value in layer.items()}
    return {name: value.astype(np.float16) for name, value in weights.items()}


def _byte_symbols():
    """The character that stands for each byte in a byte-level BPE vocabulary."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    substitutes = itertools.count(256)
    return [chr(byte if byte in visible else next(substitutes)) for byte in range(256)]


def _tokenizer(variant):
    symbols = _byte_symbols()
    letters = "etaoinshrdlucmfwyp"
    pairs = list(itertools.product([symbols[ord(" ")], *letters], letters))
    order = np.random.default_rng(variant).permutation(len(pairs))
    merges = [pairs[index] for index in order[: VOCAB_SIZE - len(SPECIAL_TOKENS) - len(symbols)]]
    tokens = [*SPECIAL_TOKENS, *symbols, *("".join(pair) for pair in merges)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": token, **flags} for i, token in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges},
    }
