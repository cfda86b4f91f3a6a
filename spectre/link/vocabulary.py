"""What a server tells its peer about its tokenizer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from spectre.link.protocol import MAX_ADDED_BYTES, MAX_ADDED_TOKENS, fingerprint


@dataclass(frozen=True)
class Vocabulary:
    whole: str  # the fingerprint of all its tokens
    base: str | None = None  # and that of all but the added ones
    added: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, tokens: Mapping[str, int], added: Mapping[str, int]) -> Vocabulary:
        """`tokens` includes `added`."""
        base = {text: token for text, token in tokens.items() if text not in added}
        # With no base there is nothing to show that two tokenizers are related.
        return cls(fingerprint(tokens), fingerprint(base) if base else None, dict(added))

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> Vocabulary:
        # Not every backend has added tokens.
        added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        return cls.of(tokenizer.get_vocab(), added)

    def shares_base(self, base: str | None) -> bool:
        return base is not None and base == self.base

    def added_for_wire(self) -> dict[str, int]:
        """A token that is left out costs only wrong guesses."""
        fitting = (item for item in self.added.items() if len(item[0].encode()) <= MAX_ADDED_BYTES)
        return dict(islice(fitting, MAX_ADDED_TOKENS))
