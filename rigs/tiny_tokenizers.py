"""A tiny model of another family: the same weights, under a SentencePiece tokenizer with other ids."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from rigs.tiny_models import SPECIAL_TOKENS, VOCAB_SIZE, _byte_symbols, build_tiny_model

OWN_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
ORDER = [0, 1, 2, *range(VOCAB_SIZE - 1, 2, -1)]  # For each of its ids, the byte-level model's, and back.


def sentencepiece_tokenizer(tokens):
    """A tokenizer.json as Llama 2's, with a fallback to bytes. `tokens` begin with the special ones."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    merges = [list(token) for token in tokens if len(token) == 2 and all(map(vocabulary.get, token))]
    space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": token, **flags} for i, token in enumerate(OWN_SPECIAL_TOKENS)],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
    }


def build_sentencepiece_model(path, **options) -> Path:
    """It has none of the byte-level model's special tokens, so it has to split those."""
    folder = build_tiny_model(path, **options)
    texts = list(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    byte_of = {symbol: byte for byte, symbol in enumerate(_byte_symbols())}

    def respell(text):
        if text in SPECIAL_TOKENS:
            return OWN_SPECIAL_TOKENS[SPECIAL_TOKENS.index(text)]
        spelled = bytes(map(byte_of.get, text))
        return spelled.decode().replace(" ", "▁") if 32 <= spelled[0] < 127 else f"<0x{spelled[0]:02X}>"

    tokenizer = sentencepiece_tokenizer([respell(texts[token]) for token in ORDER])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= dict(zip(("pad_token", "bos_token", "eos_token"), OWN_SPECIAL_TOKENS, strict=True))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = np.ascontiguousarray(weights[name][ORDER])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
