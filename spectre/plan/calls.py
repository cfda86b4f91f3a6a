"""Calls that generate. They are asynchronous so that Ctrl-C closes them, which makes a server stop too."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp

from spectre.bench.client import open_session
from spectre.bench.endpoint import BenchError
from spectre.plan.server import Server

Call = tuple[str, dict[str, Any]]  # a path and a body


class Refused(BenchError):
    """The server is well, but would not take this request."""


async def _check(server: Server, response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        problem = f"{response.url} answered HTTP {response.status}: {(await response.text())[:300]}"
        raise Refused(f"{server.flag}: {problem}") if response.status == 400 else server.error(problem)


def _run(server: Server, work: Any) -> Any:
    try:
        return asyncio.run(work)
    except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
        cause = str(error) or type(error).__name__
        raise server.error(f"{server.endpoint.url} stopped answering ({cause}); see its log") from None


def post_all(
    server: Server,
    calls: Sequence[Call],
    in_flight: int,
    on_reply: Callable[[], None] = lambda: None,
    on_second: Callable[[], None] = lambda: None,
) -> list[Any]:
    """Each call's answer, or its `Refused`."""

    async def post(session: aiohttp.ClientSession, slots: asyncio.Semaphore, call: Call) -> Any:
        url, headers = server.endpoint.url + call[0], server.endpoint.headers
        async with slots, session.post(url, json=call[1], headers=headers) as response:
            try:
                await _check(server, response)
                answer = json.loads(await response.read())
            except Refused as refusal:
                answer = refusal
        on_reply()
        return answer

    async def tick() -> None:
        while True:
            await asyncio.sleep(1)
            on_second()

    async def post_each() -> list[Any]:
        slots = asyncio.Semaphore(in_flight)
        async with open_session() as session:
            ticker = asyncio.create_task(tick())
            try:
                return await asyncio.gather(*(post(session, slots, call) for call in calls))
            finally:
                ticker.cancel()

    return _run(server, post_each())


def stream_times(server: Server, body: dict[str, Any]) -> list[dict[int, float]]:
    """For each request of a batch, the seconds from sending until it had so many tokens."""

    async def stream() -> list[dict[int, float]]:
        times: list[dict[int, float]] = [{} for _ in body["input_ids"]]
        url, headers = f"{server.endpoint.url}/generate", server.endpoint.headers
        async with open_session() as session:
            began = time.perf_counter()
            async with session.post(url, json=body | {"stream": True}, headers=headers) as response:
                await _check(server, response)
                async for line in response.content:
                    if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                        now, event = time.perf_counter(), json.loads(payload)
                        if "error" in event:
                            raise server.error(f"a timed request failed: {event['error']}")
                        count = event["meta_info"]["completion_tokens"]
                        times[event.get("index", 0)].setdefault(count, now - began)
        if not all(times):
            raise server.error("a timed request ended without tokens; see the server's log")
        return times

    return _run(server, stream())
