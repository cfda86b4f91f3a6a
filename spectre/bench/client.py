"""Streams requests to an OpenAI-compatible server and times them.

SGLang's own load generator is not used: importing it costs over 15 s and 1 GB, which on a small
machine comes out of the servers being measured.
"""

import asyncio
import itertools
import json
import random
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import aiohttp

from spectre.bench.data.workload import RESPONSES, Request, own_rate, user_message
from spectre.bench.endpoint import Endpoint
from spectre.settings import CONSENT_HEADER

SILENCE_LIMIT_SECONDS = 1800
LOCAL_TOKENS = 16
BASELINE = "baseline"  # Opts out of drafts, and keeps the request out of the target's diagnosis and gain.
_TOPICS = ("tides", "vaccines", "compilers", "volcanoes", "inflation", "bridges", "glaciers", "chess")
_Item = TypeVar("_Item")
OnReply = Callable[[], None]


@dataclass(frozen=True)
class Load:
    concurrency: int = 1
    rate: float | None = None  # Arrivals a second; None sends as fast as slots free up.
    temperature: float = 0.0
    seed: int = 0
    ignore_eos: bool = False

    def __str__(self) -> str:
        parts = [f"concurrency {self.concurrency}"]
        parts += [f"{self.rate:.4g} req/s"] if self.rate else []
        parts += [f"temperature {self.temperature:g}"] if self.temperature else []
        return ", ".join(parts)


@dataclass
class Reply:
    id: str
    sent: float
    chunk_times: list[float] = field(default_factory=list)
    choices: dict[int, str] = field(default_factory=dict)  # The chunks of several come interleaved.
    prompt_tokens: int = 0
    tokens: int = 0
    error: str | None = None
    is_sampled: bool = False

    @property
    def text(self) -> str:
        return "\0".join(text for _, text in sorted(self.choices.items()))

    @property
    def decode_seconds(self) -> float:
        return self.chunk_times[-1] - self.chunk_times[0]

    def shifted(self, seconds: float) -> "Reply":
        return replace(self, sent=self.sent + seconds, chunk_times=[t + seconds for t in self.chunk_times])


@dataclass(frozen=True)
class LocalTraffic:
    """The drafter's own users."""

    endpoint: Endpoint
    qps: float
    trial: int = 0


def split(items: Sequence[_Item], size: int, count: int) -> list[Sequence[_Item]]:
    """Into at least one batch. The last takes what is left over."""
    return [items[a:b] for a, b in itertools.pairwise([0, *range(size, count * size, size), len(items)])]


def filler_requests(max_tokens: int) -> Iterator[Request]:
    """Short prompts that never repeat, so no run finds them in a prefix cache."""
    for topic in itertools.cycle(_TOPICS):
        tag = f"{uuid.uuid4().int % 10**6:06d}"
        yield Request(tag, user_message(f"Note {tag}. Explain {topic} in detail."), max_tokens)


def _text_of(choice: dict[str, Any]) -> str:
    """A tool call's id is left out, since it is random."""
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning")
    parts = [choice.get("text"), reasoning, delta.get("content")]
    for call in delta.get("tool_calls") or ():
        parts += map((call.get("function") or {}).get, ("name", "arguments"))
    return "".join(filter(None, parts))


def _absorb(reply: Reply, event: dict[str, Any], now: float) -> None:
    kind, whole = event.get("type", ""), event.get("response") or event  # as /v1/responses streams them
    if kind.endswith(".delta") and event.get("delta"):
        event = {"choices": [{"text": event["delta"]}]}
    elif kind in ("response.completed", "response.incomplete"):
        event = {"choices": [{"finish_reason": kind}]}
    if error := whole.get("error") or (kind == "error" and whole):
        reply.error = str(error.get("message", error) if isinstance(error, dict) else error)
    for choice in event.get("choices") or ():
        text, index = _text_of(choice), choice.get("index", 0)
        reply.choices[index] = reply.choices.get(index, "") + text
        # A role-only chunk may precede the prefill. The last token, if it ends the text, shows no text.
        if text or choice.get("finish_reason"):
            reply.chunk_times.append(now)
    if usage := whole.get("usage"):
        reply.prompt_tokens = usage.get("prompt_tokens") or usage.get("input_tokens", 0)
        reply.tokens = usage.get("completion_tokens") or usage.get("output_tokens", 0)


def body_of(endpoint: Endpoint, request: Request, load: Load) -> dict[str, Any]:
    body: dict[str, Any] = request.payload() | {"model": endpoint.model, "stream": True}
    if request.path != RESPONSES:
        body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}
    if request.body is None:
        # With no seed, as most traffic has none, and a target samples seeded requests in another way.
        body["temperature"] = load.temperature
    if load.ignore_eos:
        body["ignore_eos"] = True
    if endpoint.opts_out:
        body["custom_params"] = (body.get("custom_params") or {}) | {"spectre": BASELINE}
    if endpoint.cache_salt:
        body["cache_salt"] = f"{endpoint.cache_salt}{body.get('cache_salt') or ''}"
    return body


def open_session() -> aiohttp.ClientSession:
    # A kept-alive connection can be closed by the server just as it is reused.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=60, sock_read=SILENCE_LIMIT_SECONDS)
    # It bounds a line, and the events of a response repeat its instructions, tools and whole output.
    return aiohttp.ClientSession(connector=connector, timeout=timeout, read_bufsize=1 << 26)


async def stream(session: aiohttp.ClientSession, endpoint: Endpoint, request: Request, load: Load) -> Reply:
    url, body = endpoint.url + request.path, body_of(endpoint, request, load)
    reply = Reply(request.id, time.perf_counter(), is_sampled=body.get("temperature") != 0)
    # A router would drop the body's field.
    headers = {**endpoint.headers, CONSENT_HEADER: BASELINE} if endpoint.opts_out else endpoint.headers
    try:
        async with session.post(url, json=body, headers=headers) as response:
            if response.status != 200:
                reply.error = f"HTTP {response.status}: {(await response.text())[:300]}"
                return reply
            async for line in response.content:
                if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                    _absorb(reply, json.loads(payload), time.perf_counter())
    except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
        reply.error = f"{type(error).__name__}: {error}"
    if not reply.error and not (reply.tokens and reply.chunk_times):
        reply.error = "the stream ended without tokens or without a usage count"
    return reply


async def _send_local(
    session: aiohttp.ClientSession, local: LocalTraffic, seed: int, started: list[asyncio.Task[Reply]]
) -> None:
    arrivals = random.Random(seed + (local.trial << 32))
    if local.trial:  # A request at the start of every short trial would add to the rate.
        await asyncio.sleep(arrivals.expovariate(local.qps))
    for request in filler_requests(LOCAL_TOKENS):
        started.append(asyncio.create_task(stream(session, local.endpoint, request, Load(ignore_eos=True))))
        await asyncio.sleep(arrivals.expovariate(local.qps))


def _delays(requests: Sequence[Request], load: Load) -> list[float]:
    """Poisson arrivals, or a trace's own, hurried or slowed to the load's rate."""
    if load.rate and (own := own_rate(requests)):
        first = min(times := [request.arrival or 0.0 for request in requests])
        return [(each - first) * own / load.rate for each in times]
    draws = random.Random(load.seed)
    gaps = (draws.expovariate(load.rate) if load.rate else 0.0 for _ in requests[1:])
    return list(itertools.accumulate(gaps, initial=0.0))


def send_all(
    endpoint: Endpoint,
    requests: Sequence[Request],
    load: Load,
    local: LocalTraffic | None = None,
    on_reply: OnReply = lambda: None,
) -> tuple[list[Reply], list[Reply]]:
    """The replies to `requests`, and those to the local traffic that ran beside them."""
    slots = asyncio.Semaphore(load.concurrency)

    async def send(session: aiohttp.ClientSession, request: Request, delay: float) -> Reply:
        await asyncio.sleep(delay)
        arrived = time.perf_counter()
        async with slots:
            reply = await stream(session, endpoint, request, load)
        on_reply()
        # A user who arrives on a schedule also waits for the slot.
        return replace(reply, sent=arrived) if load.rate else reply

    async def send_each() -> tuple[list[Reply], list[Reply]]:
        async with open_session() as session:
            started: list[asyncio.Task[Reply]] = []
            sender = asyncio.create_task(_send_local(session, local, load.seed, started)) if local else None
            delays = _delays(requests, load)
            replies = await asyncio.gather(*map(send, itertools.repeat(session), requests, delays))
            if sender:
                sender.cancel()
            # Dropping unfinished local requests would hide exactly the starved ones.
            return list(replies), list(await asyncio.gather(*started))

    return asyncio.run(send_each())
