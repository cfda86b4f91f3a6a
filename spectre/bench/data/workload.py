"""What loading a data set gives back, and how it fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

Messages = list[dict[str, str]]
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"


class DataError(Exception):
    """A data set cannot be used. The message is one line: file, line or row, cause and fix."""


@dataclass(frozen=True)
class Request:
    id: str
    messages: Messages
    max_tokens: int | None  # Only a replayed request may have no limit.
    body: dict[str, Any] | None = None  # to replay. `messages` then holds only its text, to measure it by.
    arrival: float | None = None  # in seconds, on a trace's clock

    @property
    def path(self) -> str:
        if not self.body or self.body.get("messages") is not None:
            return CHAT
        return RESPONSES if self.body.get("prompt") is None else COMPLETIONS

    def payload(self) -> dict[str, Any]:
        body = self.body or {"messages": list(self.messages)}
        limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
        limit = "max_output_tokens" if self.path == RESPONSES else limit
        return body | ({limit: self.max_tokens} if self.max_tokens else {})


@dataclass(frozen=True)
class Workload:
    name: str
    requests: list[Request]
    skipped: dict[str, int]  # Rows left out, by reason.
    shortened: int  # Requests whose prompt was cut in the middle.

    def sampled_at(self, temperature: float | None) -> "Workload":
        """With that in place of each replayed request's own. The others take theirs from the load."""
        requests = [replace(r, body=r.body and r.body | {"temperature": temperature}) for r in self.requests]
        return self if temperature is None else replace(self, requests=requests)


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


def own_rate(requests: Sequence[Request]) -> float | None:
    """Arrivals a second, if all have times that are not all the same."""
    times = [request.arrival for request in requests if request.arrival is not None]
    span = max(times) - min(times) if len(times) == len(requests) else 0
    return (len(times) - 1) / span if span else None


def user_message(content: str) -> Messages:
    return [{"role": "user", "content": content}]
