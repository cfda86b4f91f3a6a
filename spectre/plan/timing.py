"""Fits the controller's cost model to requests that any server takes.

A verify computes several tokens for each request and reads its context once. A plain server runs no such
forward, but shows both parts. Decoding from prompts of two tokens shows the cost of tokens, and decoding from
real contexts adds that of reading them. Prefills show the sizes that no batch of ours reaches.
"""

import json
import math
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

from spectre.bench.client import SILENCE_LIMIT_SECONDS
from spectre.bench.endpoint import BenchError
from spectre.plan.server import Server
from spectre.policy.cost import KNOTS, CostModel, Shape

PASSES = 3  # Each over every shape on both servers, so that a slow spell falls on all alike.
FEWEST_STEPS, MOST_STEPS = 3, 48
_WINDOW_SECONDS = 0.3  # Steps are timed for about this long, so that the stream's jitter counts for little.
# Once a forward takes so long, and so many times the smallest, arithmetic bounds it and the rest is a line.
_LONG_SECONDS, _LINEAR = 0.3, 3
_SHORT_PROMPT = 2
_BUSY_BATCH = 8  # as many tokens as one user's verify, or a draft step with its branches
_LARGEST_PREFILL = 512  # Past any card's knee, and its logits still take little memory.
_POOL_SHARE = 0.5  # that a timed batch may hold, so that the server's own users keep room
_REFITS = 3
Timing = tuple[Shape, float]


def fit(timings: Sequence[Timing]) -> CostModel:
    """A filter linearises about its first guess, so it starts over from its result, with all its doubt."""
    model = CostModel.prior(10**5).after(*timings[0])
    for _ in range(_REFITS):
        # Every size counts as seen, since a server that is in use has warmed up.
        model = CostModel(model.mean, noise=model.noise, most_tokens=model.most_tokens, sizes=-1)
        for timing in timings:
            model = model.after(*timing)
    return model


def seconds_of(model: CostModel, shape: Shape) -> float:
    """Past the most tokens that were timed, the time grows in proportion."""
    excess = max(1.0, shape.tokens / model.most_tokens)
    tokens, requests, kv_tokens = (round(size / excess) for size in shape[:3])
    return excess * model.seconds(Shape(tokens, requests, kv_tokens, busy=shape.busy))


class Stream(NamedTuple):
    """One request of a batch."""

    first: float  # the seconds until its first token
    last: float
    steps: int  # between the two


def stream(server: Server, body: dict[str, Any]) -> list[Stream]:
    began = perf_counter()
    try:
        with server.endpoint.open("/generate", body | {"stream": True}, SILENCE_LIMIT_SECONDS) as response:
            lines = [(perf_counter() - began, line) for line in response if line.startswith(b"data: {")]
    except BenchError as error:
        raise server.error(error) from None
    found: dict[int, Stream] = {}
    for seconds, line in lines:
        if "error" in (event := json.loads(line.removeprefix(b"data:"))):
            raise server.error(f"a timed request failed: {event['error']}")
        index, counts = event.get("index", 0), event["meta_info"]
        steps = server.steps_of(counts, counts["completion_tokens"])
        found[index] = Stream(found[index].first if index in found else seconds, seconds, steps)
    if len(found) < len(body["input_ids"]):
        raise server.error("a timed request ended without tokens; see the server's log")
    return list(found.values())


class Timer:
    """`contexts` are texts that the server has seen. Other prompts are drawn from their tokens."""

    def __init__(self, server: Server, in_flight: int, contexts: Sequence[list[int]]) -> None:
        self.server, self._most = server, min(in_flight, server.most_running)
        self.timings: list[Timing] = []
        self._enough = _LONG_SECONDS
        mean, longest = fmean(map(len, contexts)), server.context_tokens - MOST_STEPS - server.width - 8
        usual = [each[:longest] for each in sorted(contexts, key=lambda each: abs(len(each) - mean))]
        held = accumulate(len(each) + MOST_STEPS for each in usual[: self._most])
        self._contexts = usual[: max(1, sum(tokens <= _POOL_SHARE * server.pool_tokens for tokens in held))]
        self._tokens, self._steps = [token for each in usual for token in each], FEWEST_STEPS

    def lone_step(self) -> float:
        return self._decode(self._prompts(1))[1]

    def run_pass(self, other: "Timer", show: Callable[[str], None]) -> None:
        def decode(prompts: list[list[int]]) -> Timing:
            show(f"timing {self.server.name}, batches of {len(prompts)}")
            self.timings.append(self._decode(prompts))
            return self.timings[-1]

        step, decodes = self.lone_step(), []
        self._steps = min(max(math.ceil(_WINDOW_SECONDS / step), FEWEST_STEPS), MOST_STEPS)
        self._enough = max(_LONG_SECONDS, _LINEAR * step)
        for batch in [*(size for size in KNOTS if size < self._most), self._most]:
            decodes.append(decode(self._prompts(batch)))
            if decodes[-1][1] > self._enough:
                break
        for batch in {1, min(len(self._contexts), decodes[-1][0].requests)}:
            decode(self._contexts[:batch])
        show(f"timing {self.server.name}, prefills")
        self._prefill_from(decodes[0], [size for size in KNOTS if size < self.server.width])
        timed, longest = decodes[-1][0].tokens, min(_LARGEST_PREFILL, self.server.context_tokens // 2)
        self._prefill_from(decodes[-1], [size for size in KNOTS if timed < size <= longest])
        busy = min(max(1, _BUSY_BATCH // self.server.width), self._most)
        decode(self._prompts(busy))
        shape, seconds = other._while_working(lambda: self._decode(self._prompts(busy)))
        self.timings.append((shape._replace(busy=1.0), seconds))

    def _prefill_from(self, known: Timing, sizes: list[int]) -> None:
        """A prefill's time has the request's own overhead in it, so only its change from `known` is taken."""
        shape, seconds = known
        overhead = self._prefill(shape.tokens) - seconds if sizes else 0.0
        for size in sizes:
            if seconds > self._enough and size > shape.tokens:
                break
            # A forward costs at least as much as one with fewer tokens, and at most in proportion.
            least, most = sorted((known[1], known[1] * size / shape.tokens))
            seconds = min(max(self._prefill(size) - overhead, least), most)
            self.timings.append((Shape(size, min(size, shape.requests), shape.kv_tokens), seconds))

    def _while_working(self, measure: Callable[[], Timing]) -> Timing:
        def work() -> None:
            while not done.is_set():
                self._decode(self._prompts(min(_BUSY_BATCH, self._most)))

        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            try:
                return measure()
            finally:
                done.set()
                working.result()

    def _prompts(self, count: int, length: int = _SHORT_PROMPT) -> list[list[int]]:
        return [random.choices(self._tokens, k=length) for _ in range(count)]

    def _send(self, prompts: list[list[int]], tokens: int, **more: Any) -> list[Stream]:
        """Only the first and the last token are streamed, since a small model outruns its HTTP server."""
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream_interval": tokens}
        more |= {"routed_dp_rank": 0} if self.server.replicas > 1 else {}
        body = {"input_ids": prompts, "sampling_params": sampling | self.server.opt_out}
        return stream(self.server, body | more)

    def _decode(self, prompts: list[list[int]]) -> Timing:
        streams = self._send(prompts, 1 + self._steps)
        began = max(each.first for each in streams)
        if all(each.last - each.first < 1e-4 * each.steps for each in streams):
            # No step is that quick, so a proxy held the stream back.
            began = min(max(each.last for each in self._send(prompts, 1)), began * 0.9)
        # The others ran ahead while the last was prefilled, or ran on in a smaller batch.
        seconds = max((each.last - began) / max(each.steps, 1) for each in streams)
        kv_tokens = sum(len(prompt) + self._steps // 2 for prompt in prompts)
        return Shape(len(prompts) * self.server.width, len(prompts), kv_tokens), seconds

    def _prefill(self, tokens: int) -> float:
        """With logprobs, every token goes through the output layer, as in a verify."""
        return self._send(self._prompts(1, tokens), 1, return_logprob=True, logprob_start_len=0)[0].last
