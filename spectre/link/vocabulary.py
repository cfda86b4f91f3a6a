"""A tokenizer's tokens, as the bytes that they stand for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from spectre.link.protocol import MAX_TOKEN_BYTES, fingerprint

# A byte-level vocabulary writes each byte as a visible character. SentencePiece has tokens such as <0x0A>.
_VISIBLE, _STAND_INS = {*range(33, 127), *range(161, 173), *range(174, 256)}, itertools.count(256)
_BYTES = {next(_STAND_INS): byte for byte in range(256) if byte not in _VISIBLE}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    whole: str  # the fingerprint of all its tokens
    tokens: Sequence[bytes] = field(default=(), repr=False)  # by id, and empty for one that no text has
    start: int | None = None  # the token that it puts before every text

    @classmethod
    def of(
        cls, tokens: Mapping[Any, int], added: Collection[str] = (), start: int | None = None
    ) -> Vocabulary:
        """`tokens` are bytes, or as a tokenizer writes them, and include the `added` ones."""
        return cls(fingerprint(texts := _bytes_of(tokens, added)), texts, start)

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> Vocabulary:
        # Not every backend has added tokens, or a first one.
        added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        start = getattr(tokenizer, "bos_token_id", None)
        is_used = start is not None and tokenizer.encode("a")[:1] == [start]
        return cls.of(tokenizer.get_vocab(), added, start if is_used else None)


def _bytes_of(tokens: Mapping[Any, int], added: Collection[str]) -> list[bytes]:
    """How a vocabulary writes a word's leading space tells its kind, whichever library it is from."""
    firsts = [text[:1] for text in tokens]
    is_byte_level = firsts.count("Ġ") > firsts.count("▁")
    texts, fallbacks = [b""] * (max(tokens.values(), default=-1) + 1), {}
    for text, token in tokens.items():
        if isinstance(text, bytes):
            texts[token] = text
        elif is_byte_level:
            texts[token] = text.encode(errors="replace") if text in added else _from_byte_level(text)
        elif match := _FALLBACK.fullmatch(text):
            fallbacks[token] = bytes.fromhex(match[1])
        else:
            texts[token] = text.replace("▁", " ").encode(errors="replace")
    ordinary = {text for text in texts if len(text) == 1}
    for token, text in fallbacks.items():
        texts[token] = b"" if text in ordinary else text
    return [text if len(text) <= MAX_TOKEN_BYTES else b"" for text in texts]


def _from_byte_level(text: str) -> bytes:
    try:
        return text.translate(_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return text.encode(errors="replace")
