"""Finds how long a prompt may be for a model, without importing transformers."""

import json
from pathlib import Path

from tokenizers import Tokenizer

from spectre.bench.data.workload import Messages, PromptLimit

# Without a tokenizer, err towards too many tokens: English has about four bytes to one.
CAUTIOUS_BYTES_PER_TOKEN = 2
# Room for a chat template's default system prompt and role markers, and for the drafts under test.
TEMPLATE_TOKENS = 64
TURN_TOKENS = 8


def model_file(model: str, name: str) -> Path | None:
    if Path(model).is_dir():
        return path if (path := Path(model, name)).exists() else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, name))
    except Exception:  # The hub client has many errors, and all of them mean that there is no such file.
        return None


def prompt_limit(model: str | None, context_tokens: int | None) -> PromptLimit | None:
    """None if neither the caller nor the model's configuration gives a context length."""
    if context_tokens is None and model and (config := model_file(model, "config.json")):
        context_tokens = json.loads(config.read_bytes()).get("max_position_embeddings")
    if context_tokens is None:
        return None

    path = model_file(model, "tokenizer.json") if model else None
    tokenizer = Tokenizer.from_file(str(path)) if path else None

    def count_text(text: str) -> int:
        encoded = text.encode(errors="replace")  # The tokenizer refuses a lone surrogate.
        if tokenizer is None:
            return len(encoded) // CAUTIOUS_BYTES_PER_TOKEN
        return len(tokenizer.encode(encoded.decode()).ids)

    def count_tokens(messages: Messages) -> int:
        return TEMPLATE_TOKENS + sum(TURN_TOKENS + count_text(message["content"]) for message in messages)

    return PromptLimit(context_tokens, count_tokens)
