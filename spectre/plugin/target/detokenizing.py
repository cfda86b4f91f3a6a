"""Keeps a reply's text the same wherever its rounds end.

Text that was sent cannot be taken back, and a round may end inside a character or a stop string.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

# What a tokenizer makes of the first bytes of a character.
UNFINISHED = "\ufffd"


def whole_characters(_guess: str, text: str) -> str:
    """The part of an unfinished text that may be sent.

    SGLang's guess can shrink as the text grows, after which it sends the difference a second time.
    """
    return text.rstrip(UNFINISHED)


def hold_unsettled(send: Callable[..., None], output: Any, *, req: Any) -> None:
    """Leaves a request's new tokens for a later round while the next ones could change their text."""
    if req.finished() or not (_is_byte_token(req, -1) or _may_be_in_stop_string(req)):
        send(output, req=req)


def search_at_last_token(req: Any, *args: Any, **kwargs: Any) -> tuple[tuple[Any, int], dict[str, Any]]:
    """Runs are already cut at a stop, and a search of the whole run finds some that plain decoding passes."""
    return (req, 1), {}


def _may_be_in_stop_string(req: Any) -> bool:
    # SGLang asks only for streams, and half a character at either end of its tail hides the stop's start.
    return bool(req.sampling_params.stop_strs) and (
        req.check_match_stop_str_prefix()
        or req.tail_str().endswith(UNFINISHED)
        or _is_byte_token(req, -req._stop_match_tail_len(1))
    )


def _is_byte_token(req: Any, index: int) -> bool:
    return bool(req.output_ids) and req.output_ids[index] in _byte_tokens(req.tokenizer)


@functools.cache
def _byte_tokens(tokenizer: Any) -> frozenset[int]:
    # A fast tokenizer decodes adjacent byte tokens as one, and a single bad byte turns all into U+FFFD.
    if not getattr(tokenizer, "is_fast", False):
        return frozenset()
    vocabulary = tokenizer.get_vocab()
    return frozenset(vocabulary[name] for byte in range(256) if (name := f"<0x{byte:02X}>") in vocabulary)
