"""Warms a server up, times one trial on it, and joins a cell's trials into its record."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from spectre.bench import metrics
from spectre.bench.client import Load, NativeTraffic, Reply, filler_requests, send_all
from spectre.bench.data import Request
from spectre.bench.diagnoses import causes_in
from spectre.bench.endpoint import BenchError, Endpoint
from spectre.bench.fleet import Deployment
from spectre.bench.metrics import Metrics, Prices
from spectre.bench.paired_runs import Cell
from spectre.bench.systems import Conditions, System

BRIEF_WARMUP_TOKENS = 4
CAPACITY_REQUESTS = 6
CACHE_NOTES = {
    "flush": "Each SGLang server's prefix cache was flushed before every trial.",
    "prime": "Before every trial each prompt was put in the server's prefix cache, identically for every "
    "system, so first-token times leave out the target's prefill. A drafter that was launched for the run "
    "was flushed, so its prefill counts as decoding.",
    "keep": "Prefix caches were left alone, so later trials may have found their prompts cached.",
}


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
            f"Each system first had an untimed warm-up, of up to {self.warmup_tokens} tokens a request.",
        ]


@dataclass(frozen=True)
class Trial:
    replies: list[Reply]
    native: list[Reply]
    states_before: list[dict[str, Any]]
    states_after: list[dict[str, Any]]
    devices: int | None

    def rates(self) -> Metrics:
        """Empty if a request failed, since the others then had a lighter load."""
        if any(reply.error for reply in self.replies):
            return {}
        figures = metrics.client_metrics(self.replies, self.native, None, Prices(), Prices())
        names = ("decode_tokens_per_second", "tokens_per_second", "native_tpot_p99")
        return {name: figures[name] for name in names if name in figures}


def _end_to_end(trials: Sequence[Trial]) -> tuple[list[Reply], list[Reply]]:
    """The replies and the native ones, on a clock that stops between trials."""
    replies: list[Reply] = []
    native: list[Reply] = []
    ended = 0.0
    for trial in trials:
        shift = ended - min(reply.sent for reply in trial.replies)
        replies += [reply.shifted(shift) for reply in trial.replies]
        native += [reply.shifted(shift) for reply in trial.native]
        ended = shift + max(time for reply in trial.replies for time in (reply.sent, *reply.chunk_times))
    return replies, native


def _succeeded(replies: list[Reply]) -> list[Reply]:
    if all(reply.error for reply in replies):
        raise BenchError(f"every request failed: {replies[0].error}")
    return replies


def _prime(target: Endpoint, requests: Sequence[Request], load: Load) -> list[Reply]:
    return send_all(target, [replace(r, max_tokens=1) for r in requests], replace(load, rate=None))[0]


class Meter:
    def __init__(self, method: Method) -> None:
        self._method = method
        self._drafter_alone: Metrics = {}

    def warm_up(self, cell: Cell, deployment: Deployment) -> None:
        target, load = deployment.target, replace(cell.load, rate=None)
        tokens = self._method.warmup_tokens_for(cell.system)
        source: Sequence[Request] = cell.workload.requests
        if self._method.prefix_cache == "prime":
            # All of them now, so that no long prefill comes between two trials that are compared.
            _succeeded(_prime(target, source, load))
        else:
            source = list(itertools.islice(filler_requests(tokens), min(len(source), load.concurrency)))
        if tokens:
            warmup = [
                replace(r, max_tokens=min(tokens, r.max_tokens or tokens)) for r in source[: load.concurrency]
            ]
            _succeeded(send_all(target, warmup, load)[0])

    def run_trial(
        self,
        cell: Cell,
        deployment: Deployment,
        requests: Sequence[Request],
        number: int,
        on_reply: Callable[[], None],
    ) -> Trial:
        target = deployment.target
        native = self._native_traffic(cell.conditions, deployment.drafter, number)
        # For every trial: a prompt may have been evicted, or cached by another system on the same server.
        if self._method.prefix_cache == "prime":
            _prime(target, requests, cell.load)
            if deployment.drafter and deployment.is_launched:
                deployment.drafter.flush_cache()
        elif self._method.prefix_cache == "flush" and deployment.can_flush:
            target.flush_cache()
        before = target.spectre_states()
        replies, native_replies = send_all(target, requests, cell.load, native, on_reply)
        return Trial(replies, native_replies, before, target.spectre_states(), deployment.devices)

    def record(self, cell: Cell, trials: Sequence[Trial]) -> dict[str, Any]:
        replies, native = _end_to_end(trials)
        figures = metrics.client_metrics(
            _succeeded(replies), native, trials[0].devices, self._method.prices, self._method.draft_prices
        )
        # Other systems move the counters between trials. The latest state comes first, for its gauges.
        counted = [trial for trial in reversed(trials) if trial.states_before and trial.states_after]
        figures |= metrics.speculation_metrics(
            [state for trial in counted for state in trial.states_before],
            [state for trial in counted for state in trial.states_after],
        )
        if cell.conditions.native_share:
            figures |= self._drafter_alone
        return {
            **cell.identity,
            "skipped_rows": dict(cell.workload.skipped),
            "shortened_rows": cell.workload.shortened,
            "metrics": figures,
            "requests": metrics.request_records(replies),
            "trials": [trial.rates() for trial in trials],
            **({"diagnoses": causes_in(counted[0].states_after)} if counted else {}),
        }

    def _native_traffic(
        self, conditions: Conditions, drafter: Endpoint | None, trial: int
    ) -> NativeTraffic | None:
        if drafter is None or not (conditions.native_qps or conditions.native_share):
            return None
        qps = conditions.native_qps or conditions.native_share * self._capacity(drafter)
        return NativeTraffic(drafter, qps, self._method.native_tokens, trial)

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
