"""The experiments' own ways to load a server."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

import aiohttp

from spectre.bench.client import Load, LocalTraffic, Reply, open_session, send_all, stream
from spectre.bench.data import Request
from spectre.bench.endpoint import Endpoint
from spectre.bench.fleet import Deployment
from spectre.bench.meter import Cell, Meter, Trial


class Sustained(Meter):
    """A user whose reply has ended asks again, untimed, so the batch stays full until the last one ends."""

    def run_trial(
        self,
        cell: Cell,
        deployment: Deployment,
        requests: Sequence[Request],
        number: int,
        on_reply: Callable[[], None],
    ) -> Trial:
        """The drafter keeps its cache too, since in service its prefill is hidden behind the target's."""
        return super().run_trial(cell, replace(deployment, is_launched=False), requests, number, on_reply)

    @staticmethod
    def send(
        endpoint: Endpoint,
        requests: Sequence[Request],
        load: Load,
        local: LocalTraffic | None = None,
        on_reply: Callable[[], None] = lambda: None,
    ) -> tuple[list[Reply], list[Reply]]:
        unanswered = {request.id for request in requests}

        async def user(session: aiohttp.ClientSession, request: Request) -> Reply:
            timed = await stream(session, endpoint, request, load)
            unanswered.remove(request.id)
            on_reply()
            if not unanswered:
                # Hanging up would leave them running for seconds, into the next system's turn.
                await asyncio.to_thread(endpoint.as_admin().call, "/abort_request", {"abort_all": True})
            while unanswered:
                await stream(session, endpoint, request, load)
            return timed

        async def users() -> list[Reply]:
            async with open_session() as session:
                return list(await asyncio.gather(*(user(session, request) for request in requests)))

        return asyncio.run(users()), []


class SeenBefore(Meter):
    """Both servers have already read the text that the prompts share."""

    def warm_up(self, cell: Cell, deployment: Deployment) -> None:
        text = cell.workload.requests[0].messages[0]["content"].rpartition("\n")[0]
        messages = [{"role": "user", "content": f"{text}\nSummarize the text in a paragraph."}]
        tokens = self.warmup_tokens if cell.system.is_spectre else 2
        send_all(deployment.target, [Request("first", messages, tokens)], cell.load)
