"""Gives SGLang's tool-call and reasoning parsers the chunks that plain decoding would have given them.

What they make of a text depends on its chunks: most drop whatever shares one with the start of a call.
So the HTTP process cuts such streams anew, which also undoes any joining of chunks while it was behind.
"""

from __future__ import annotations

import contextlib
import functools
from array import array
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextvars import ContextVar
from typing import Any

from spectre.host import (
    PER_TOKEN_META_INFO,
    PROMPT_TAIL_LEN,
    Req,
    decode_without_hf_kwargs,
    find_printable_text,
    get_serving,
)
from spectre.plugin.target.detokenizing import UNFINISHED

Chunk = dict[str, Any]
_COUNTS = ("completion_tokens", "reasoning_tokens", "output_token_logprobs_length")

# Set in the task that serves a request, since a route hands the tokenizer manager nothing that says so.
_is_parsed = ContextVar("is_parsed", default=False)


def note_chat(serving: Any, _adapted: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """/v1/messages streams through the chat route too."""
    has_reasoning = serving.reasoning_parser and request.separate_reasoning
    _is_parsed.set(
        bool(has_reasoning or serving._tool_call_parsing_active(request) or serving._encoding_output())
    )


def note_responses(serving: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """A required call is parsed even on a server with no parser, and SGLang 1.0 may load tools later."""
    has_tools = request.tools or serving._tool_call_parsing_enabled(request, [])
    _is_parsed.set(bool(serving.reasoning_parser or has_tools or serving._encoding_output()))


def prepare(manager: Any, tokenized_obj: Any, *args: Any, **kwargs: Any) -> None:
    state = manager.rid_to_state.get(tokenized_obj.rid)
    if _is_parsed.get() and tokenized_obj.stream and state is not None and manager.tokenizer is not None:
        state._spectre_chunks = PlainChunks(manager.tokenizer, tokenized_obj)


def cut_anew(
    stream: AsyncGenerator[Chunk, None], _manager: Any, obj: Any, state: Any, request: Any = None
) -> AsyncGenerator[Chunk, None]:
    plain = getattr(state, "_spectre_chunks", None)
    return stream if plain is None else plain.of(stream)


class PlainChunks:
    """Plays a reply a token at a time, only to learn where its chunks end. The text is never made anew."""

    def __init__(self, tokenizer: Any, request: Any) -> None:
        params, serving = request.sampling_params, get_serving()
        self._interval = params.stream_interval or serving.stream_interval
        self._is_incremental = serving.incremental_streaming_output
        self._lengths = _TextLengths(tokenizer, request.input_ids, params.skip_special_tokens)
        self._played: list[int] = []
        self._req = Req(request.rid, "", array("q"), params)
        self._req.tokenizer, self._req.output_ids = tokenizer, self._played
        # What has arrived, and how much of it was passed on
        self._text = ""
        self._ids: list[int] = []
        self._per_token: defaultdict[str, list[Any]] = defaultdict(list)
        self._sent_tokens = self._sent_characters = 0

    async def of(self, stream: AsyncGenerator[Chunk, None]) -> AsyncGenerator[Chunk, None]:
        async with contextlib.aclosing(stream):
            async for chunk in stream:
                for piece in self.cut(chunk):
                    yield piece

    def cut(self, chunk: Chunk) -> Iterator[Chunk]:
        self._take(chunk)
        meta = chunk["meta_info"]
        arrived, is_last = meta["completion_tokens"], meta["finish_reason"] is not None
        for token in self._ids[len(self._played) : arrived - is_last]:
            self._played.append(token)
            if not self._is_due():
                continue
            count = len(self._played)
            end = self._lengths.after(
                self._played[self._sent_tokens :], self._text if count == arrived else None
            )
            counts = {name: min(meta[name], count) for name in _COUNTS if name in meta}
            piece = {**chunk, "meta_info": {**meta, **counts, "finish_reason": None}}
            yield self._fill(piece, count, min(max(end, self._sent_characters), len(self._text)))
        if is_last:
            yield self._fill(chunk, len(self._ids), len(self._text)) if self._is_incremental else chunk

    def _take(self, chunk: Chunk) -> None:
        if not self._is_incremental:
            self._text, self._ids = chunk["text"], chunk["output_ids"]
            return
        self._text += chunk["text"]
        self._ids += chunk["output_ids"]
        for name in chunk["meta_info"].keys() & PER_TOKEN_META_INFO:
            self._per_token[name] += chunk["meta_info"][name]

    def _is_due(self) -> bool:
        is_enough = not self._sent_tokens or len(self._played) - self._sent_tokens >= self._interval
        return is_enough and not self._req.check_match_stop_str_prefix()

    def _fill(self, piece: Chunk, tokens: int, characters: int) -> Chunk:
        if self._is_incremental:
            new = slice(self._sent_tokens, tokens)
            piece["text"], piece["output_ids"] = (
                self._text[self._sent_characters : characters],
                self._ids[new],
            )
            piece["meta_info"] |= {name: values[new] for name, values in self._per_token.items()}
        else:
            piece["text"], piece["output_ids"] = self._text[:characters], self._played
        self._sent_tokens, self._sent_characters = tokens, characters
        return piece


class _TextLengths:
    """How much text SGLang's detokenizer has sent after each chunk. It decodes each behind the last."""

    def __init__(self, tokenizer: Any, prompt: Any, skips_special: bool) -> None:
        self._tokenizer, self._skips_special = tokenizer, skips_special
        self._before = self._known(prompt[-PROMPT_TAIL_LEN:])
        self._unsettled: list[int] = []
        self._settled = 0

    def after(self, tokens: list[int], true_text: str | None) -> int:
        """Invalid bytes decode differently in other chunks, so `true_text` sets the length right again."""
        self._unsettled += self._known(tokens)
        new = self._decode(self._before + self._unsettled)[len(self._decode(self._before)) :]
        if not new or new.endswith(UNFINISHED):
            return self._settled + len(find_printable_text(new))
        self._before, self._unsettled = self._unsettled, []
        self._settled = self._settled + len(new) if true_text is None else len(true_text)
        return self._settled

    def _known(self, tokens: Any) -> list[int]:
        size = _size(self._tokenizer)
        return [token if 0 <= token < size else 0 for token in tokens]

    def _decode(self, tokens: list[int]) -> str:
        if getattr(self._tokenizer, "is_fast", False):
            return self._tokenizer.decode(tokens, skip_special_tokens=self._skips_special)
        return decode_without_hf_kwargs(self._tokenizer, tokens, self._skips_special)


@functools.cache
def _size(tokenizer: Any) -> int:
    return len(tokenizer) if hasattr(tokenizer, "__len__") else tokenizer.vocab_size
