"""A run on two emulated cards, measured on the devices' own logs."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.card import log
from benchmarks.card.script import VOCAB_SIZE, Script
from benchmarks.card.stage import TARGET_FLAGS, Stage, give_way, since, status_of
from benchmarks.simulation import standalone
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.loads import Load, Run
from benchmarks.simulation.traces import Trace
from rigs.link_proxy import LinkProxy
from rigs.servers import free_port
from spectre.bench.endpoint import BenchError
from spectre.bench.systems import System

_PLAIN_WARM_UP, _PLAIN_TOKENS = 8, 24
_LEAST_CONTEXT = 40960  # Qwen3's
_LOCAL_TOKENS = 256  # in a prompt of the drafter's own users, and in its reply
_LOCAL_SECONDS = 4.0  # for which they are timed with no target
_POLL_SECONDS = 0.1
_AGREEMENT = 1.01  # of a cell's two fastest trials, at which it gets no more
_Figures = dict[str, Any]


class EmulatedRun:
    def __init__(
        self, options: argparse.Namespace, cards: Cards, loads: Sequence[Load], folder: Path
    ) -> None:
        self._options, self._cards = options, cards
        self._traces = {key: Trace.load(*key) for key in dict.fromkeys(load.trace for load in loads)}
        sizes = cards.target.kv_tokens, options.warm_up, options.tokens
        self._runs = [Run.of(load, len(self._traces[load.trace].ranks), *sizes) for load in loads]
        self._script = Script(list(self._traces.values()))
        for run in self._runs:
            if run.most_tokens + len(self._traces[run.load.trace].ranks) > self._script.stretch:
                raise BenchError("the script is too short for that; give fewer temperatures or tokens")
        self._stage = Stage(options, folder, self._script, VOCAB_SIZE)

    def run(self) -> None:
        cards, port, stage = self._cards, free_port(), self._stage
        context = max(_LEAST_CONTEXT, *(run.prompt + run.most_tokens + 64 for run in self._runs))
        link = f"--spectre-zmq-port={port}", "--spectre-role=draft"
        with (
            stage.start_emulated("drafter", "draft", cards.drafter, context, *link) as self._drafter,
            stage.start_emulated("plain", "target", cards.target, context) as self._plain,
        ):
            for delay in dict.fromkeys(run.load.delay_ms for run in self._runs):
                with (
                    _delayed(port, delay) as flag,
                    stage.start_emulated(
                        "target", "target", cards.target, context, flag, *TARGET_FLAGS
                    ) as target,
                ):
                    for server in (self._drafter, self._plain, target):
                        give_way(server)
                    target.await_drafters(1)
                    self._measure(target, [run for run in self._runs if run.load.delay_ms == delay])

    def _measure(self, target: Any, runs: list[Run]) -> None:
        """A slow spell only adds time. So a cell's trials are far apart, and the fastest counts."""
        trials: dict[tuple[Run, str], list[_Figures]] = {
            cell: [] for cell in itertools.product(runs, self._options.systems)
        }
        for _, ((run, name), done) in itertools.product(range(self._options.trials), trials.items()):
            rates = sorted(map(_rate, done))
            if len(rates) < 2 or rates[-1] > _AGREEMENT * rates[-2]:
                done.append(self._trial(target, System.parse(name), run))
                print(f"emulated {name}, {run.load}: {_rate(done[-1]):.1f} tokens/s", file=sys.stderr)
        for run in runs:
            self._report(run, {name: trials[run, name] for name in self._options.systems})
        paths = {name: str(path) for name in ("costs", "checkout") if (path := getattr(self._options, name))}
        self._stage.save(emulated=self._options.emulate, **paths)

    def _report(self, run: Run, trials: dict[str, list[_Figures]]) -> None:
        # A step's cost is linear in the context, so plain decoding runs only the stretch's middle.
        prompt = max(run.mean_context - _PLAIN_WARM_UP - _PLAIN_TOKENS // 2, run.prompt)
        middle = replace(run, prompt=prompt, warm_up=_PLAIN_WARM_UP, tokens=_PLAIN_TOKENS * run.batch)
        steps = log.figures(self._decode(self._plain, "plain", middle))
        plain, local = _rate(self._add(run, "plain", None, [steps])), {}
        if qps := run.load.draft_qps:
            with self._local_users(qps) as alone:
                time.sleep(_LOCAL_SECONDS)
            local = {"local_alone": _percentiles(alone)}
        for name, done in trials.items():
            best = self._add(run, name, "emulated", done, **local)
            print(
                f"emulated {self._cards.name}, {name}, {run.load}: {_rate(best):.1f} tokens/s, "
                f"{_rate(best) / plain:.2f}× plain; {best['accepted_length']:.2f} tokens a round of "
                f"{best['round_ms']:.1f} ms, idle for {best['idle_ms']:.2f} "
                f"({best['exposed_host_ms']:.2f} of it for the host)",
                flush=True,
            )
        if rival := standalone.best(self._cards, self._traces[run.load.trace], run):
            setting = {"simulated": True, "batch": rival.batch, "setting": str(rival.setting)}
            self._add(run, "standalone", "sharing the card", [{"tokens_per_second": rival.rate}], **setting)
            print(f"  simulated STANDALONE, {rival.setting}: {rival.rate / plain:.2f}× plain", flush=True)

    def _add(
        self, run: Run, system: str, drafter: str | None, trials: list[_Figures], **more: Any
    ) -> _Figures:
        """The cell has every trial's speed, and the other figures of the fastest, which is returned."""
        best = max(trials, key=_rate)
        cell: _Figures = {"system": system, "drafter": drafter, "batch": run.batch, "run": asdict(run)}
        cell |= {name: round(value, 3) if isinstance(value, float) else value for name, value in best.items()}
        self._stage.cells.append(cell | {"tokens_per_second": [round(_rate(t), 2) for t in trials]} | more)
        return best

    def _trial(self, target: Any, system: System, run: Run) -> _Figures:
        """The controller starts with nothing learned, so no trial depends on those before it."""
        target.retune(mode=system.kind, width=system.width)
        self._drafter.flush()
        before, earlier = target.status(), len(log.read(path := self._stage.log_of("drafter")))
        with self._local_users(run.load.draft_qps) as local:
            part = self._decode(target, "target", run)
        own = log.drafters_figures(log.read(path, earlier), part)
        during = [(at, pace) for at, pace in local if part["start"][0] <= at < part["end"][-1]]
        own |= _percentiles(during)
        status_of(self._drafter)
        figures = log.figures(part) | {f"drafter_{name}": figure for name, figure in own.items()}
        return figures | since(before, target)

    def _decode(self, server: Any, name: str, run: Run) -> np.ndarray:
        """Keeps the batch full until the stretch is over, and returns its forwards."""
        load, path = run.load, self._stage.log_of(name)
        index, steps = list(self._traces).index(load.trace), len(self._traces[load.trace].ranks)
        prompts = [self._script.prompt(index, at, run.prompt, at) for at in run.starts(steps)]
        server.flush()
        earlier, cached = len(log.read(path)), run.batch * (run.prompt + run.warm_up)
        sampling = {"ignore_eos": True, "temperature": load.temperature}
        with ThreadPoolExecutor(1) as pool:
            replies = pool.submit(server.generate, prompts, run.most_tokens, **sampling)
            try:
                while (
                    part := log.steady_part(log.read(path, earlier), run.batch, cached, run.tokens)
                ) is None:
                    if replies.done():
                        raise BenchError(
                            f"{load}: the batch ran short ({replies.exception() or 'some ended'}); "
                            f"see {server.server.log_path}"
                        )
                    time.sleep(_POLL_SECONDS)
            finally:
                if not replies.done():
                    server.post("/abort_request", {"abort_all": True})
        texts = [reply["output_ids"] for reply in replies.result()]
        if sum(map(len, texts)) < part["cached"][-1] - run.batch * run.prompt:
            raise BenchError(f"{load}: the replies lack tokens that the {name} server computed")
        for prompt, text in zip(prompts, texts, strict=True):
            self._stage.check("target", prompt, text)
        return part

    @contextlib.contextmanager
    def _local_users(self, qps: float) -> Iterator[list[tuple[float, float]]]:
        """Poisson arrivals at the drafter. In the end the list has each one's arrival and pace."""
        timings: list[tuple[float, float]] = []
        stop, draws = threading.Event(), random.Random(0)

        def ask(seed: int) -> tuple[float, float]:
            prompt, began = self._script.prompt(0, seed, _LOCAL_TOKENS, seed), time.monotonic()
            reply = self._drafter.tokens(prompt, _LOCAL_TOKENS, ignore_eos=True)
            seconds = time.monotonic() - began
            self._stage.check("draft", prompt, reply)
            return began, seconds / len(reply)

        def arrive() -> list[Any]:
            seeds = itertools.takewhile(lambda _: not stop.wait(draws.expovariate(qps)), itertools.count())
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


def _percentiles(timings: list[tuple[float, float]]) -> dict[str, float]:
    paces = [1e3 * pace for _, pace in timings]
    return {f"token_ms_p{rank}": round(float(np.percentile(paces, rank)), 3) for rank in (50, 99) if paces}


def _rate(trial: _Figures) -> float:
    return trial["tokens_per_second"]
