"""A run on two emulated cards, measured on the devices' own logs."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.card import log
from benchmarks.card.script import VOCAB_SIZE, Script
from benchmarks.card.stage import TARGET_FLAGS, Stage, give_way, since, status_of
from benchmarks.simulation import standalone
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.loads import SECONDARY, Load, Run
from benchmarks.simulation.traces import Trace
from rigs.link_proxy import LinkProxy
from rigs.servers import free_port
from spectre.bench.endpoint import BenchError
from spectre.bench.systems import System

_PLAIN_WARM_UP, _PLAIN_TOKENS = 8, 24
_LEAST_CONTEXT = 40960  # Qwen3's
_LOCAL_TOKENS = 256  # in a prompt of the drafter's own users, and in its reply
_LOCAL_REQUESTS = 200  # at which their cell gets no more trials
_POLL_SECONDS = 0.1
_AGREEMENT = 1.01  # of a cell's two fastest trials, at which it gets no more
_Figures = dict[str, Any]


class EmulatedRun:
    def __init__(
        self, options: argparse.Namespace, cards: Cards, loads: Sequence[Load], folder: Path
    ) -> None:
        self._options = options
        self._cards = {load.card: cards.for_load(load) for load in (Load(1), *loads)}
        self._runs = [
            Run.of(load, self._cards[load.card].target.kv_tokens, options.warm_up, options.tokens)
            for load in loads
        ]
        self._traces = list(dict.fromkeys(run.trace for run in self._runs))
        self._script = Script(self._traces)
        if any(run.most_tokens + len(run.trace.ranks) > self._script.stretch for run in self._runs):
            raise BenchError("the script is too short for that; give fewer temperatures, contexts or tokens")
        self._stage, self._arrivals = Stage(options, folder, self._script, VOCAB_SIZE), random.Random(0)
        self._context = max(_LEAST_CONTEXT, *(run.prompt + run.most_tokens + 64 for run in self._runs))

    def run(self) -> None:
        start, port, setups = self._stage.start_emulated, free_port(), defaultdict(list)
        for run in self._runs:
            setups[run.load.card, run.load.delay_ms, run.load.targets].append(run)
        link = f"--spectre-zmq-port={port}", "--spectre-role=draft"
        with contextlib.ExitStack() as servers:
            hold = servers.enter_context
            self._drafter = hold(start("drafter", "draft", self._cards[""], self._context, *link))
            self._plain = {
                card: hold(start(f"plain{card}", "target", self._cards[card], self._context))
                for card in {run.load.card for run in self._runs}
            }
            for (card, delay, count), runs in setups.items():
                with contextlib.ExitStack() as own:
                    flag = own.enter_context(_delayed(port, delay))
                    flags = "target", self._cards[card], self._context, flag, *TARGET_FLAGS
                    starts = (start(f"target{n}", *flags, shares_core=count > 1) for n in range(count))
                    targets = list(map(own.enter_context, starts))
                    for server in (self._drafter, *self._plain.values(), *targets):
                        give_way(server)
                    for target in targets:
                        target.await_drafters(1)
                    self._measure(targets, runs)

    def _measure(self, targets: list[Any], runs: list[Run]) -> None:
        """A slow spell only adds time. So a cell's trials are far apart."""
        trials: dict[tuple[Run, str], list[_Figures]] = {
            cell: [] for cell in itertools.product(runs, self._options.systems)
        }
        while due := [cell for cell, done in trials.items() if self._needs_trial(cell[0].load, done)]:
            for run, name in due:
                trials[run, name].append(trial := self._trial(targets, System.parse(name), run))
                print(f"emulated {name}, {run.load}: {_rate(trial):.1f} tokens/s", file=sys.stderr)
        for run in runs:
            self._report(run, {name: trials[run, name] for name in self._options.systems})
        paths = {"costs": str(self._options.costs)} if self._options.costs else {}
        self._stage.save(emulated=self._options.emulate, **paths)

    def _needs_trial(self, load: Load, done: list[_Figures]) -> bool:
        most, rates = self._options.trials, sorted(map(_rate, done))
        if load.draft_qps:
            return len(done) < 2 * most and sum(len(trial["paces"]) for trial in done) < _LOCAL_REQUESTS
        is_agreed = len(done) > 1 and rates[-1] <= _AGREEMENT * rates[-2]
        return len(done) < most / (1 + (load in SECONDARY)) and not is_agreed

    def _report(self, run: Run, trials: dict[str, list[_Figures]]) -> None:
        # A step's cost is linear in the context, so plain decoding runs only the stretch's middle.
        prompt = max(run.mean_context - _PLAIN_WARM_UP - _PLAIN_TOKENS // 2, run.prompt)
        middle = replace(run, prompt=prompt, warm_up=_PLAIN_WARM_UP, tokens=_PLAIN_TOKENS * run.batch)
        (steps,) = self._decode([self._plain[run.load.card]], middle, run.trace)
        plain = _rate(self._add(run, "plain", None, [log.figures(steps)]))
        for name, done in trials.items():
            local = self._compare_local(run.load, [pace for trial in done for pace in trial.pop("paces")])
            best = self._add(run, name, "emulated", done, **local)
            print(
                f"emulated {name}, {run.load}: {_rate(best):.1f} tokens/s, "
                f"{_rate(best) / plain:.2f}× plain; {best['accepted_length']:.2f} tokens a round of "
                f"{best['round_ms']:.1f} ms, idle for {best['idle_ms']:.2f} "
                f"({best['exposed_host_ms']:.2f} of it for the host)",
                flush=True,
            )
        if rival := standalone.best(self._cards[run.load.card], run):
            setting = {"simulated": True, "batch": rival.batch, "setting": str(rival.setting)}
            self._add(run, "standalone", "sharing the card", [{"tokens_per_second": rival.rate}], **setting)
            print(f"  simulated STANDALONE, {rival.setting}: {rival.rate / plain:.2f}× plain", flush=True)

    def _compare_local(self, load: Load, paces: list[float]) -> _Figures:
        """The drafter's own users, beside as many with no target."""
        if not paces:
            return {}
        with self._local_users(load.draft_qps) as alone:
            time.sleep(len(paces) / load.draft_qps)
        return {"local": _percentiles(paces), "local_alone": _percentiles([pace for *_, pace in alone])}

    def _add(
        self, run: Run, system: str, drafter: str | None, trials: list[_Figures], **more: Any
    ) -> _Figures:
        """The cell has every trial's speed, and the other figures of the fastest, which is returned."""
        best = max(trials, key=_rate)
        cell: _Figures = {"system": system, "drafter": drafter, "batch": run.batch, "run": asdict(run)}
        cell |= {name: round(value, 3) if isinstance(value, float) else value for name, value in best.items()}
        self._stage.cells.append(cell | {"tokens_per_second": [round(_rate(t), 2) for t in trials]} | more)
        return best

    def _trial(self, targets: list[Any], system: System, run: Run) -> _Figures:
        """No trial depends on those before it."""
        for target in targets:
            self._stage.retune(target, system, run.trace)
        self._drafter.flush()
        before, earlier = targets[0].status(), len(log.read(path := self._stage.log_of("drafter")))
        with self._local_users(run.load.draft_qps) as local:
            parts = self._decode(targets, run, run.trace)
        for server in (self._drafter, *targets):
            status_of(server)
        forwards, each = log.read(path, earlier), list(map(log.figures, parts))
        figures: _Figures = {name: fmean(own[name] for own in each) for name in each[0]}
        figures |= log.drafters_figures(forwards, parts[0]) | since(before, targets[0])
        if len(targets) > 1:
            figures["each_target"] = [round(_rate(own), 2) for own in each]
        # Warm-up counts too, or a p99 would take minutes.
        paces = [pace for at, to, pace in local if self._began <= at and to <= parts[0]["end"][-1]]
        return figures | {"paces": paces}

    def _decode(self, servers: list[Any], run: Run, trace: Trace) -> list[np.ndarray]:
        """Keeps every server's batch full until all have run their stretch, and returns its forwards."""
        load, paths = run.load, [self._stage.log_of(server.spec.name) for server in servers]
        prompts = [
            [self._script.prompt(self._traces.index(trace), at, run.prompt, at) for at in run.starts(target)]
            for target in range(len(servers))
        ]
        for server in servers:
            server.flush()
        logs, cached = [(path, len(log.read(path))) for path in paths], run.batch * (run.prompt + run.warm_up)
        sampling = {"ignore_eos": True, "temperature": load.temperature}
        with ThreadPoolExecutor(len(servers)) as pool:
            pairs = zip(servers, prompts, strict=True)
            calls = [pool.submit(server.generate, own, run.most_tokens, **sampling) for server, own in pairs]
            try:
                while not all(map(len, parts := [
                    log.steady_part(log.read(*own), run.batch, cached, run.tokens) for own in logs
                ])):  # fmt: skip
                    for call in filter(Future.done, calls):
                        raise BenchError(
                            f"{load}: the batch ran short ({call.exception() or 'some ended'}); "
                            f"see {servers[calls.index(call)].server.log_path}"
                        )
                    time.sleep(_POLL_SECONDS)
            finally:
                for server, call in zip(servers, calls, strict=True):
                    if not call.done():
                        server.post("/abort_request", {"abort_all": True})
        for own, call, part in zip(prompts, calls, parts, strict=True):
            texts = [reply["output_ids"] for reply in call.result()]
            if sum(map(len, texts)) < part["cached"][-1] - run.batch * run.prompt:
                raise BenchError(f"{load}: the replies lack tokens that the server computed")
            for prompt, text in zip(own, texts, strict=True):
                self._stage.check("target", prompt, text)
        self._began = log.read(*logs[0])["start"][0]
        return parts

    @contextlib.contextmanager
    def _local_users(self, qps: float) -> Iterator[list[tuple[float, float, float]]]:
        """Poisson arrivals at the drafter. In the end the list has each one's arrival, end and pace."""
        timings: list[tuple[float, float, float]] = []
        stop, gap = threading.Event(), self._arrivals.expovariate

        def ask(seed: int) -> tuple[float, float, float]:
            prompt, began = self._script.prompt(0, seed, _LOCAL_TOKENS, seed), time.monotonic()
            reply = self._drafter.tokens(prompt, _LOCAL_TOKENS, ignore_eos=True)
            ended = time.monotonic()
            self._stage.check("draft", prompt, reply)
            return began, ended, (ended - began) / len(reply)

        def arrive() -> list[Any]:
            seeds = itertools.takewhile(lambda _: not stop.wait(gap(qps)), itertools.count())
            return [pool.submit(ask, seed) for seed in (seeds if qps else ())]

        with ThreadPoolExecutor(256) as pool:
            arrivals = pool.submit(arrive)
            try:
                yield timings
            finally:
                stop.set()
            timings += [request.result() for request in arrivals.result()]


@contextlib.contextmanager
def _delayed(port: int, milliseconds: float) -> Iterator[str]:
    """Yields the flag that leads a target to that port, so much later each way."""
    with LinkProxy(port) if milliseconds else contextlib.nullcontext() as proxy:
        if proxy:
            proxy.delay(milliseconds / 1e3)
        yield f"--spectre-zmq-port={proxy.port if proxy else port}"


def _percentiles(paces: list[float]) -> dict[str, float]:
    ranks = (50, 99) if paces else ()
    return {"requests": len(paces)} | {
        f"token_ms_p{r}": round(1e3 * np.percentile(paces, r), 3) for r in ranks
    }


def _rate(trial: _Figures) -> float:
    return trial["tokens_per_second"]
