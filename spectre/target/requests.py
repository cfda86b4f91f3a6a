"""The open requests, and the only code that writes their tokens and limits."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from spectre.link.protocol import Sampling


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]  # committed ones only
    prompt_length: int = 0
    max_length: int = 0  # 0 once it is closed, or if it gets no drafts
    skip_reason: str | None = None  # why it gets none
    is_traffic: bool = False  # What is not, such as warm-up, bears on no diagnosis.
    scope: bytes | None = None  # A drafter shares KV only among requests that have the same.
    sampling: Sampling | None = None
    untracked: int = 0  # Tokens before `tokens`. A skipped request's prompt is not kept, but its KV is read.


class Requests:
    """A request goes by the host's key for it, or else by itself."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Request] = {}

    def open(
        self,
        key: Hashable,
        tokens: list[int],
        count: int,
        skip_reason: str | None = None,
        is_traffic: bool = True,
    ) -> Request:
        """It may grow by `count` tokens."""
        request = Request(tokens, len(tokens), len(tokens) + count, skip_reason, is_traffic)
        self.by_key[request if key is None else key] = request
        return request

    def start(self, requests: Iterable[Request | None], tokens: Iterable[int]) -> None:
        """Takes the token that a prefill sampled for each."""
        for request, token in zip(requests, tokens, strict=False):
            if request is not None:
                request.tokens.append(token)

    def commit(self, requests: Iterable[Request], samples: list[list[int]], counts: list[int]) -> None:
        for request, sampled, count in zip(requests, samples, counts, strict=True):
            request.tokens.extend(sampled[:count])

    def close(self, keys: Iterable[Hashable]) -> list[Request]:
        closed = [self.by_key.pop(key) for key in keys if key in self.by_key]
        for request in closed:
            request.max_length = 0
        return closed
