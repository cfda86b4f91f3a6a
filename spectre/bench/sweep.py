"""Runs cells, each one system under one load, and saves every one as it finishes."""

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from spectre.bench import metrics
from spectre.bench.client import Load, NativeTraffic, Reply, filler_requests, send_all
from spectre.bench.data import Request, Workload
from spectre.bench.endpoint import BenchError, Endpoint
from spectre.bench.fleet import Deployment, Fleet
from spectre.bench.metrics import Metrics, Prices
from spectre.bench.results import Results
from spectre.bench.systems import Conditions, System
from spectre.launch.servers import LaunchError, Server

BRIEF_WARMUP_TOKENS = 4
CAPACITY_REQUESTS = 6
CACHE_NOTES = {
    "flush": "Each SGLang server's prefix cache was flushed before every run.",
    "prime": "Before every run each prompt was put in the server's prefix cache, identically for every "
    "system, so first-token times leave out the target's prefill. A drafter's prefill counts as decoding.",
    "keep": "Prefix caches were left alone, so later runs may have found their prompts cached.",
}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Cell:
    system: System
    workload: Workload
    load: Load
    conditions: Conditions = field(default_factory=Conditions)
    repeat: int = 0

    @cached_property
    def identity(self) -> dict[str, Any]:
        prompts = [(list(request.messages), request.max_tokens) for request in self.workload.requests]
        return {
            "system": str(self.system),
            "variant": str(self.conditions),
            "conditions": asdict(self.conditions),
            "workload": self.workload.name,
            "requests_digest": _digest(prompts),
            "load": asdict(self.load),
            "repeat": self.repeat,
        }

    def __str__(self) -> str:
        parts = [self.workload.name, f"concurrency {self.load.concurrency}", self.system, self.conditions]
        return ", ".join(filter(None, map(str, parts)))


@dataclass(frozen=True)
class Method:
    prefix_cache: Literal["flush", "prime", "keep"] = "flush"
    warmup_tokens: int = 32
    native_tokens: int = 16
    prices: Prices = field(default_factory=Prices)
    draft_prices: Prices = field(default_factory=Prices)

    def warmup_tokens_for(self, system: System) -> int:
        """Retuning makes `auto` forget its costs, so it gets time to learn them again."""
        learns = system.kind in ("auto", "server")
        return self.warmup_tokens if learns else min(self.warmup_tokens, BRIEF_WARMUP_TOKENS)

    def notes(self) -> list[str]:
        return [
            CACHE_NOTES[self.prefix_cache],
            f"An untimed warm-up preceded every run, of up to {self.warmup_tokens} tokens a request.",
        ]


def _succeeded(replies: list[Reply]) -> list[Reply]:
    if all(reply.error for reply in replies):
        raise BenchError(f"every request failed: {replies[0].error}")
    return replies


class Meter:
    """Measures one cell at a time."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._drafter_alone: Metrics = {}

    def measure(self, cell: Cell, deployment: Deployment, on_reply: Callable[[], None]) -> dict[str, Any]:
        target, method = deployment.target, self._method
        native = self._native_traffic(cell.conditions, deployment.drafter)
        self._warm_up(cell, deployment)
        before = target.spectre_states()
        replies, native_replies = send_all(target, cell.workload.requests, cell.load, native, on_reply)
        figures = metrics.client_metrics(
            _succeeded(replies), native_replies, deployment.devices, method.prices, method.draft_prices
        )
        figures |= metrics.speculation_metrics(before, target.spectre_states())
        if cell.conditions.native_share:
            figures |= self._drafter_alone
        return {
            **cell.identity,
            "skipped_rows": dict(cell.workload.skipped),
            "shortened_rows": cell.workload.shortened,
            "metrics": figures,
            "requests": metrics.request_records(replies),
        }

    def _warm_up(self, cell: Cell, deployment: Deployment) -> None:
        target, load = deployment.target, replace(cell.load, rate=None)
        tokens = self._method.warmup_tokens_for(cell.system)
        source: Sequence[Request] = cell.workload.requests
        if self._method.prefix_cache == "prime":
            # Again for every cell: a cached prompt costs one step, and an evicted one is restored.
            _succeeded(send_all(target, [Request(r.id, r.messages, 1) for r in source], load)[0])
        else:
            source = list(itertools.islice(filler_requests(tokens), min(len(source), load.concurrency)))
        if tokens:
            warmup = [
                Request(r.id, r.messages, min(tokens, r.max_tokens)) for r in source[: load.concurrency]
            ]
            _succeeded(send_all(target, warmup, load)[0])
        if self._method.prefix_cache == "flush" and deployment.can_flush:
            target.flush_cache()

    def _native_traffic(self, conditions: Conditions, drafter: Endpoint | None) -> NativeTraffic | None:
        if drafter is None or not (conditions.native_qps or conditions.native_share):
            return None
        qps = conditions.native_qps or conditions.native_share * self._capacity(drafter)
        return NativeTraffic(drafter, qps, self._method.native_tokens)

    def _capacity(self, drafter: Endpoint) -> float:
        """The requests a second that the drafter serves one after another, with no drafting to do."""
        if not self._drafter_alone:
            requests = list(
                itertools.islice(filler_requests(self._method.native_tokens), CAPACITY_REQUESTS + 1)
            )
            replies = _succeeded(send_all(drafter, requests, Load(ignore_eos=True))[0][1:])
            busy = [reply.chunk_times[-1] - reply.sent for reply in replies if not reply.error]
            self._drafter_alone = metrics.latency_metrics(replies, "native_alone_")
            self._drafter_alone["native_capacity_qps"] = len(busy) / sum(busy)
        return self._drafter_alone["native_capacity_qps"] or 0.0


def run_sweep(jobs: Sequence[tuple[Cell, Results]], fleet: Fleet, method: Method, console: Console) -> int:
    """Measure the cells that their results lack, and return how many failed. The rest still run."""

    def stage_of(job: tuple[Cell, Results]) -> tuple[int, str]:
        return fleet.stage_of(job[0].system, job[0].conditions)

    # The sort is stable, so systems stay interleaved within a stage.
    pending = sorted((job for job in jobs if not job[1].has(job[0].identity)), key=stage_of)
    meter, failures = Meter(method), 0
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "requests", TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as progress:
        bar = progress.add_task("", total=sum(len(cell.workload.requests) for cell, _ in pending))

        def show_starting(waiting: Sequence[Server]) -> None:
            progress.update(bar, description="starting " + ", ".join(s.spec.name for s in waiting))

        try:
            for _, members in itertools.groupby(pending, key=stage_of):
                stage = list(members)
                needs = list(dict.fromkeys((cell.system, cell.conditions) for cell, _ in stage))
                for index, (cell, results) in enumerate(stage):
                    try:
                        # For every cell, so that a server that died costs one cell and a restart.
                        fleet.prepare(needs, show_starting)
                        progress.update(bar, description=escape(str(cell)))
                        with fleet.deploy(cell.system, cell.conditions) as deployment:
                            record = meter.measure(cell, deployment, lambda: progress.advance(bar))
                    except LaunchError as error:
                        failures += len(stage) - index
                        console.print(f"skipping {len(stage) - index} runs: {error}", markup=False)
                        break
                    except BenchError as error:
                        failures += 1
                        console.print(f"{cell}: {error}", markup=False)
                    else:
                        results.add(record)
                        console.print(f"{cell}: {_headline_of(record)}", markup=False)
        finally:
            fleet.close()
    return failures


def _headline_of(record: dict[str, Any]) -> str:
    figures = record["metrics"]
    line = f"{figures['decode_tokens_per_second'] or 0:.2f} decode tok/s in {figures['seconds']:.0f} s"
    if length := figures.get("accepted_length"):
        line += f", accepted length {length:.2f}"
    if errors := [request["error"] for request in record["requests"] if "error" in request]:
        line += f"; {len(errors)} failed, the first with {errors[0]}"
    return line
