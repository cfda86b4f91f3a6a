"""A server's address, and the calls that inspect or retune it between runs."""

import contextlib
import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"  # SGLang 1.0 reads it too.


class BenchError(RuntimeError):
    """A measurement could not be made."""


class HttpError(BenchError):
    def __init__(self, url: str, code: int, text: str) -> None:
        super().__init__(f"{url} answered HTTP {code}: {'set OPENAI_API_KEY' if code == 401 else text[:300]}")
        self.code, self.text = code, text


class NoAnswer(BenchError):
    """The server may have acted on the request."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str = ""
    api_key: str | None = field(default=None, repr=False)
    context_tokens: int | None = None
    opts_out: bool = False  # of drafts, in every request
    cache_salt: str = ""  # put before each request's own
    admin_key: str | None = field(default=None, repr=False)

    @classmethod
    def at(cls, url: str) -> "Endpoint":
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        return cls(url, api_key=os.environ.get("OPENAI_API_KEY"))

    @classmethod
    def discover(cls, url: str, model: str | None = None) -> "Endpoint":
        """A server that someone else runs."""
        bare = cls.at(url)
        try:
            card = next(card for card in bare.call("/v1/models")["data"] if model in (None, card["id"]))
        except (BenchError, StopIteration, KeyError, TypeError) as error:
            if model is not None:
                return replace(bare, model=model)
            unnamed = BenchError(f"{bare.url} lists no model; name one with --model")
            raise error if isinstance(error, BenchError) else unnamed from None
        return replace(bare, model=card["id"], context_tokens=card.get("max_model_len"))

    @property
    def headers(self) -> dict[str, str]:
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise BenchError("the key holds a line break or another character that HTTP cannot carry")
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    @contextlib.contextmanager
    def open(
        self, path: str, body: dict[str, Any] | None, timeout: float
    ) -> Iterator[http.client.HTTPResponse]:
        content = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self.url + path, content, {"Content-Type": "application/json"})
            request.unredirected_hdrs.update(self.headers)
            with _DIRECT.open(request, timeout=timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise HttpError(self.url + path, error.code, error.read().decode(errors="replace")) from None
        except urllib.error.URLError as error:
            raise BenchError(f"cannot reach {self.url}: {error.reason}") from None
        except OSError as error:
            raise NoAnswer(f"{self.url} stopped answering ({error})") from None
        except (http.client.InvalidURL, ValueError) as error:
            raise BenchError(f"{self.url} is not a URL: {error}") from None
        except http.client.HTTPException:
            raise NoAnswer(f"{self.url} gave no whole answer in HTTP") from None

    def call(self, path: str, body: dict[str, Any] | None = None, timeout: float = 120) -> Any:
        with self.open(path, body, timeout) as response:
            text = response.read().decode(errors="replace")
        try:
            return json.loads(text)
        except ValueError:
            return text

    def retune(self, settings: dict[str, Any]) -> None:
        if not all(self.as_admin().call("/set_internal_state", {"server_args": settings})):
            raise BenchError(f"{self.url} refused the settings {settings}")

    def flush_cache(self) -> None:
        self.as_admin().call("/flush_cache?timeout=30", {})

    def as_admin(self) -> "Endpoint":
        return replace(self, api_key=self.admin_key or os.environ.get(ADMIN_KEY_VARIABLE) or self.api_key)

    def server_info(self) -> dict[str, Any]:
        """Empty for a server that is not SGLang."""
        with contextlib.suppress(BenchError):
            return info if isinstance(info := self.call("/server_info"), dict) else {}
        return {}

    def spectre_states(self) -> list[dict[str, Any]]:
        return statuses_in(self.server_info())


def statuses_in(server_info: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each data-parallel rank, in their order. SGLang lists them as they answer."""
    found = [state["spectre"] for state in server_info.get("internal_states", ()) if state.get("spectre")]
    return sorted(found, key=lambda status: status.get("rank", 0))
