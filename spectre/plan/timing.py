"""Infers what a server's forwards would cost under speculation, from requests that any server takes.

A verify computes several rows for each sequence and reads its context once. A plain server runs no such
forward, but shows both parts. Decoding from prompts of a few tokens shows the cost of rows, and decoding
from real contexts adds that of reading them. Short prefills show rows beyond the batches that we may send.
"""

from __future__ import annotations

import contextlib
import json
import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean, median
from time import perf_counter
from typing import Any

from spectre.bench.client import SILENCE_LIMIT_SECONDS
from spectre.bench.endpoint import BenchError
from spectre.plan.server import Server
from spectre.sim.machine import Curve, interpolated

PASSES = 3  # Each over every shape in one order, so that a shape's times are far apart.
FEWEST_STEPS, MOST_STEPS = 6, 32
_WINDOW_SECONDS = 0.25  # Steps are timed for about this long, so that the stream's jitter counts for little.
_SHORT_PROMPT = 2
_BUSY_ROWS = 8  # One user's verify, or a draft step with its branches
# Once rows cost this many times the fewest, arithmetic bounds them, and the rest is a line. A slow spell
# looks the same, so that is trusted only where going on would take long.
_LINEAR, _LONG_SECONDS = 2.5, 1.0
_LARGEST_PREFILL = 512  # Past any card's knee, and its logits still take little memory.
_POOL_SHARE = 0.5  # that a timed batch may hold, so that the server's own users keep room


@dataclass(frozen=True)
class Timings:
    """Seconds, by size."""

    rows: dict[int, float]  # a decode step from next to no context
    contexts: dict[int, float]  # a decode step from contexts of the workload's mean length
    prefills: dict[int, float]  # a whole request, by its prompt's tokens
    spread: float = 1.0  # a shape's slowest pass over its quickest, as a rule
    slowdown: float = 1.0  # of its steps while the other server works, as on a shared card or memory bus

    @property
    def prefill_seconds_a_token(self) -> float:
        (small, quick), (large, slow) = sorted(self.prefills.items())[-2:]
        return max(0.0, (slow - quick) / (large - small))

    def prefill(self, tokens: int) -> float:
        return max(self.rows[1], tokens * self.prefill_seconds_a_token)

    def row_curve(self) -> Curve:
        """A prefill's time has the request's own overhead in it, so only its growth is taken."""
        largest, prefill = max(self.rows), interpolated(self.prefills)
        beyond = {
            size: max(self.rows[largest] + seconds - prefill(largest), size * self.prefill_seconds_a_token)
            for size, seconds in self.prefills.items()
            if size > largest
        }
        return interpolated(_rising(self.rows | beyond))

    def context_curve(self) -> Curve:
        rows = self.row_curve()
        return interpolated({batch: max(0.0, time - rows(batch)) for batch, time in self.contexts.items()})


def _rising(seconds: dict[int, float]) -> dict[int, float]:
    """More rows never cost less, so neighbours that say otherwise are averaged."""
    groups: list[list[float]] = []
    for _, time in sorted(seconds.items()):
        groups.append([time])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    return dict(zip(sorted(seconds), [fmean(group) for group in groups for _ in group], strict=True))


def stream_times(server: Server, body: dict[str, Any]) -> list[dict[int, float]]:
    """For each request of a batch, the seconds from sending until it had so many tokens."""
    began = perf_counter()
    try:
        with server.endpoint.open("/generate", body | {"stream": True}, SILENCE_LIMIT_SECONDS) as response:
            lines = [(perf_counter() - began, line) for line in response if line.startswith(b"data: {")]
    except BenchError as error:
        raise server.error(error) from None
    times: list[dict[int, float]] = [{} for _ in body["input_ids"]]
    for seconds, line in lines:
        if "error" in (event := json.loads(line.removeprefix(b"data:"))):
            raise server.error(f"a timed request failed: {event['error']}")
        times[event.get("index", 0)].setdefault(event["meta_info"]["completion_tokens"], seconds)
    if not all(times):
        raise server.error("a timed request ended without tokens; see the server's log")
    return times


def step_seconds(times: list[dict[int, float]]) -> float | None:
    """Over the steps in which every request of the batch ran, or None if those were too few to show."""
    # Under overlap, the first and the last token do not come a step from their neighbours.
    began, ended = max(min(of.values()) for of in times), min(max(of.values()) for of in times)
    steps = []
    for of in times:
        inside = sorted((count, time) for count, time in of.items() if began < time < ended)
        inside = [point for point in inside if 1 < point[0] < max(of)]
        if len(inside) > 1:
            steps.append((inside[-1][1] - inside[0][1]) / (inside[-1][0] - inside[0][0]))
    return median(steps) if steps else None


class Timer:
    def __init__(self, server: Server, in_flight: int, show: Callable[[str], None]) -> None:
        self._server, self._show = server, show
        self._most = min(in_flight, server.most_running)
        self._steps, self._random = FEWEST_STEPS, random.Random()
        self._tokens: list[int] = []

    def lone_step(self) -> float:
        return self._decode([list(range(1, 1 + _SHORT_PROMPT))])

    def measure(self, contexts: Sequence[list[int]], batches: Sequence[int], most_rows: int) -> Timings:
        """`contexts` are texts that the server has seen. Other prompts are drawn from their tokens."""
        self._tokens = sorted({token for context in contexts for token in context})
        times: dict[tuple[str, int], list[float]] = defaultdict(list)
        mean = fmean(map(len, contexts))
        usual = sorted(contexts, key=lambda context: abs(len(context) - mean))
        kinds: dict[str, Callable[[int], float]] = {
            "rows": self._decode_rows,
            "contexts": lambda size: self._decode(usual[:size]),
            "prefill tokens": self._prefill,
        }

        def run(kind: str, size: int) -> float:
            self._show(f"timing {self._server.name}, {kind}: {size}")
            times[kind, size].append(kinds[kind](size))
            return times[kind, size][-1]

        self._steps = min(max(round(_WINDOW_SECONDS / self.lone_step()), FEWEST_STEPS), MOST_STEPS)
        self._climb(run, self._fitting(usual, batches), most_rows)
        for kind, size in list(times) * (PASSES - 1):
            run(kind, size)
        rows, decodes, prefills = (
            {n: _typical(of) for (k, n), of in times.items() if k == kind} for kind in kinds
        )
        curve = Timings(rows, {}, prefills).row_curve()
        for size, seconds in decodes.items():
            reading = max(0.0, seconds - curve(size)) * mean / fmean(map(len, usual[:size]))
            decodes[size] = curve(size) + reading
        return Timings(rows, decodes, prefills, median(max(of) / min(of) for of in times.values()))

    def slowdown_beside(self, other: Timer) -> float:
        """After both have measured. Each pair of times is close together, so that drift cancels."""
        self._show(f"timing {self._server.name}, while the other works")
        ratios = []
        for _ in range(PASSES):
            alone = self._decode_rows(_BUSY_ROWS)
            with other._working():
                ratios.append(self._decode_rows(_BUSY_ROWS) / alone)
        return max(1.0, median(ratios))

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        def work() -> None:
            while not done.is_set():
                self._decode_rows(_BUSY_ROWS)

        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            try:
                yield
            finally:
                done.set()
            working.result()

    def _decode_rows(self, count: int) -> float:
        return self._decode([self._prompt(_SHORT_PROMPT) for _ in range(min(count, self._most))])

    def _climb(self, run: Callable[[str, int], float], batches: list[int], most_rows: int) -> None:
        """The first pass, which finds how many rows are worth timing."""
        rows: dict[int, float] = {}
        for size in _ladder(self._most):
            rows[size] = run("rows", size)
            if _is_far_enough(list(rows.values())):
                break
        for size in batches:
            run("contexts", size)
        longest = min(_LARGEST_PREFILL, self._server.context_tokens // 2)
        size = min(max(rows), longest // 4)
        prefills = [run("prefill tokens", size)]
        while len(prefills) < 3 or (size < most_rows and not _is_far_enough(prefills)):
            if (size := 2 * size) > longest:
                break
            prefills.append(run("prefill tokens", size))

    def _fitting(self, contexts: list[list[int]], batches: Sequence[int]) -> list[int]:
        room, count = _POOL_SHARE * self._server.pool_tokens, 0
        for context in contexts[: self._most]:
            room -= len(context) + self._steps
            count += room >= 0
        return sorted({min(batch, max(count, 1)) for batch in (1, *batches)})

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(self._tokens, k=length)

    def _body(self, prompts: list[list[int]], tokens: int) -> dict[str, Any]:
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream_interval": 1}
        body = {"input_ids": prompts, "sampling_params": sampling | self._server.opt_out}
        return body | ({"routed_dp_rank": 0} if self._server.replicas > 1 else {})

    def _decode(self, prompts: list[list[int]]) -> float:
        # The first request may have run ahead while the others were prefilled.
        for steps in (self._steps, MOST_STEPS):
            cut = [prompt[: self._server.context_tokens - MOST_STEPS - 8] for prompt in prompts]
            times = stream_times(self._server, self._body(cut, steps))
            if seconds := step_seconds(times):
                return seconds
        # Its stream comes in lumps, so only the whole request can be timed.
        alone = stream_times(self._server, self._body(cut, 1))
        whole, first = (max(time for of in run for time in of.values()) for run in (times, alone))
        return (whole - first if whole > first else whole) / (MOST_STEPS - 1)

    def _prefill(self, tokens: int) -> float:
        """With logprobs, every row goes through the output layer, as in a verify."""
        body = self._body([self._prompt(tokens)], 1) | {"return_logprob": True, "logprob_start_len": 0}
        return min(stream_times(self._server, body)[0].values())


def _typical(seconds: list[float]) -> float:
    """Other work only adds time. But a stream that was held up and then came at once looks far too quick."""
    return min(time for time in seconds if time >= median(seconds) / 2)


def _is_far_enough(seconds: list[float]) -> bool:
    return seconds[-1] > max(_LINEAR * min(seconds), _LONG_SECONDS)


def _ladder(most: int) -> Iterator[int]:
    """Two sizes a doubling, as the policy learns costs."""
    yield from sorted(
        {min(size, most) for power in range(most.bit_length()) for size in (1 << power, 6 << power, most)}
    )
