"""Warms a server up, times one trial on it, and joins a cell's trials into its record."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from spectre.bench import metrics
from spectre.bench.client import Load, LocalTraffic, OnReply, Reply, filler_requests, send_all, split
from spectre.bench.data.workload import RESPONSES, Request, Workload
from spectre.bench.endpoint import BenchError
from spectre.bench.fleet import Deployment
from spectre.bench.metrics import Metrics, Prices
from spectre.bench.systems import System

BRIEF_WARMUP_TOKENS = 4
CACHE_NOTES = {
    "flush": "Each SGLang server's prefix cache was flushed before every trial.",
    "prime": "Before every trial each prompt was put in the server's prefix cache, identically for every "
    "system, so first-token times leave out the target's prefill. A drafter that was launched for the run "
    "was flushed, so its prefill counts as decoding.",
    "keep": "Prefix caches were left alone, so later trials may have found their prompts cached.",
}
_TRIAL_RATES = (metrics.DECODE_RATE, metrics.USER_RATE, metrics.TOTAL_RATE)


@dataclass(frozen=True)
class Cell:
    """One pass of one system over a workload."""

    system: System
    workload: Workload
    load: Load
    repeat: int = 0
    is_whole: bool = False  # It is one trial, since no system takes turns with it.

    @cached_property
    def identity(self) -> dict[str, Any]:
        prompts = [(r.body or list(r.messages), r.max_tokens) for r in self.workload.requests]
        return {
            "system": str(self.system),
            "variant": self.system.variant,
            "workload": self.workload.name,
            "requests_digest": metrics.digest(json.dumps(prompts, sort_keys=True))[:12],
            "load": asdict(self.load),
            "repeat": self.repeat,
        }

    def batches(self) -> list[Sequence[Request]]:
        """The fewest requests that fill the server. To cut a schedule short would hide its queue."""
        requests, size = self.workload.requests, self.load.concurrency
        return split(requests, size, 1 if self.is_whole or self.load.rate else len(requests) // size)

    def __str__(self) -> str:
        return f"{self.workload.name}, {self.load}, {self.system.label}"


@dataclass(frozen=True)
class Trial:
    replies: list[Reply]
    local: list[Reply]
    states_before: list[dict[str, Any]]
    states_after: list[dict[str, Any]]
    devices: int | None

    def rates(self) -> Metrics:
        """Empty if a request failed, since the others then had a lighter load."""
        if any(reply.error for reply in self.replies):
            return {}
        figures = metrics.client_metrics(self.replies, [], None, Prices(), Prices())
        return {name: figures[name] for name in _TRIAL_RATES}


@dataclass(frozen=True)
class Meter:
    """Results store its fields, and a resumed sweep must share them."""

    prefix_cache: Literal["flush", "prime", "keep"] = "flush"
    warmup_tokens: int = 32
    prices: Prices = field(default_factory=Prices)
    draft_prices: Prices = field(default_factory=Prices)

    def notes(self) -> list[str]:
        warm_up = f"Each system first had an untimed warm-up, of up to {self.warmup_tokens} tokens a request."
        return [CACHE_NOTES[self.prefix_cache], warm_up]

    def warm_up(self, cell: Cell, deployment: Deployment) -> None:
        learns_costs = cell.system.kind in ("auto", "lookup", "server")
        tokens = self.warmup_tokens if learns_costs else min(self.warmup_tokens, BRIEF_WARMUP_TOKENS)
        source = cell.workload.requests
        if self.prefix_cache == "prime":
            # All of them now, so that no long prefill comes between two trials that are compared.
            _succeeded(_send_briefly(deployment, source, cell.load, 1))
        else:
            source = list(itertools.islice(filler_requests(tokens), min(len(source), cell.load.concurrency)))
        if tokens:
            _succeeded(_send_briefly(deployment, source[: cell.load.concurrency], cell.load, tokens))

    def run_trial(
        self, cell: Cell, deployment: Deployment, requests: Sequence[Request], number: int, on_reply: OnReply
    ) -> Trial:
        target, drafter, qps = deployment.target, deployment.drafter, cell.system.local_qps
        # For every trial: a prompt may have been evicted, or cached by another system on the same server.
        if self.prefix_cache == "prime":
            _send_briefly(deployment, requests, cell.load, 1)
        elif self.prefix_cache == "flush" and deployment.can_flush:
            target.flush_cache()
        if self.prefix_cache != "keep" and drafter and deployment.is_launched:
            drafter.flush_cache()
        local = LocalTraffic(drafter, qps, number) if drafter and qps else None
        before = target.spectre_states()
        replies, local_replies = self.send(target, requests, cell.load, local, on_reply)
        return Trial(replies, local_replies, before, target.spectre_states(), deployment.devices)

    send = staticmethod(send_all)

    def record(self, cell: Cell, trials: Sequence[Trial]) -> dict[str, Any]:
        replies, local = _end_to_end(trials)
        prices = self.prices, self.draft_prices
        figures = metrics.client_metrics(_succeeded(replies), local, trials[0].devices, *prices)
        # Other systems move the counters between trials. The latest state comes first, for its gauges.
        counted = [trial for trial in reversed(trials) if trial.states_before and trial.states_after]
        before = [state for trial in counted for state in trial.states_before]
        figures |= metrics.speculation_metrics(before, [s for trial in counted for s in trial.states_after])
        return {
            **cell.identity,
            "prefix_cache": self.prefix_cache,
            "skipped_rows": dict(cell.workload.skipped),
            "shortened_rows": cell.workload.shortened,
            "metrics": figures,
            "requests": [metrics.request_record(reply) for reply in replies],
            "trials": [trial.rates() for trial in trials],
            "diagnoses": [s["diagnosis"] for s in trials[-1].states_after if "diagnosis" in s],
        }


def _send_briefly(deployment: Deployment, requests: Sequence[Request], load: Load, most: int) -> list[Reply]:
    # SGLang takes two tokens off the limit of a response.
    limits = ((request, most + 2 * (request.path == RESPONSES)) for request in requests)
    brief = [replace(request, max_tokens=min(n, request.max_tokens or n)) for request, n in limits]
    target = deployment.target
    if most == 1 and (target.cache_salt or target.spectre_states()):
        target = replace(target, opts_out=True)  # Or a target would count them as traffic too short to draft.
    return send_all(target, brief, replace(load, rate=None))[0]


def _succeeded(replies: list[Reply]) -> list[Reply]:
    if all(reply.error for reply in replies):
        raise BenchError(f"every request failed: {replies[0].error}")
    return replies


def _end_to_end(trials: Sequence[Trial]) -> tuple[list[Reply], list[Reply]]:
    """The replies and the local ones, on a clock that stops between trials."""
    replies, local, ended = [], [], 0.0
    for trial in trials:
        shift = ended - min(reply.sent for reply in trial.replies)
        replies += [reply.shifted(shift) for reply in trial.replies]
        local += [reply.shifted(shift) for reply in trial.local]
        ended = shift + max(time for reply in trial.replies for time in (reply.sent, *reply.chunk_times))
    return replies, local
