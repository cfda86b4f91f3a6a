"""What loading a data set gives back, and how it fails."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

Messages = list[dict[str, str]]
LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")  # The first that is set applies.


class DataError(Exception):
    """A data set cannot be used. The message is one line: file, line or row, cause and fix."""


@dataclass(frozen=True)
class Request:
    id: str
    messages: Messages
    max_tokens: int | None  # Only a replayed request may have no limit.
    body: dict[str, Any] | None = None  # to replay. `messages` then holds only its text, to measure it by.

    @property
    def path(self) -> str:
        return (
            "/v1/completions" if self.body and self.body.get("messages") is None else "/v1/chat/completions"
        )

    def payload(self) -> dict[str, Any]:
        body = self.body or {"messages": list(self.messages)}
        limits = [name for name in LIMIT_FIELDS if body.get(name) is not None] or ["max_tokens"]
        return body | ({limits[0]: self.max_tokens} if self.max_tokens else {})


@dataclass(frozen=True)
class Workload:
    name: str
    requests: list[Request]
    skipped: dict[str, int]  # Rows left out, by reason.
    shortened: int  # Requests whose prompt was cut in the middle.

    def sampled_at(self, temperature: float | None) -> "Workload":
        """With that in place of each replayed request's own. The others take theirs from the load."""
        if temperature is None:
            return self
        requests = [replace(r, body=r.body and r.body | {"temperature": temperature}) for r in self.requests]
        return replace(self, requests=requests)


@dataclass(frozen=True)
class PromptLimit:
    """A model's context, which must hold the prompt and the output together."""

    context_tokens: int
    count_tokens: Callable[[Messages], int]

    def room(self, request: Request) -> int:
        return self.context_tokens - (request.max_tokens or 0)


@dataclass(frozen=True)
class Skip:
    """Stands in for the request of a well-formed row that cannot be sent."""

    reason: str


def user_message(content: str) -> Messages:
    return [{"role": "user", "content": content}]
