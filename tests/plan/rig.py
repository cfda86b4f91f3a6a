"""Servers that are only described, and transcripts that are made up."""

import random

from spectre.bench.endpoint import Endpoint
from spectre.plan.prediction import Pair
from spectre.plan.server import Server
from spectre.plan.timing import Timings
from spectre.sim.script import TOP
from spectre.sim.transcripts import Transcript


def described(name="model", context=4096, model=None, config=None, **info):
    info = {
        "device": "cpu",
        "max_total_num_tokens": 16384,
        "effective_max_running_requests_per_dp": 64,
        **info,
    }
    endpoint = Endpoint(f"mock:{name}", name, None, context)
    return Server("--url", endpoint, {"model_path": name, **(model or {})}, info, config or {})


def transcripts(acceptance, copies=False, prompt_tokens=64):
    """No token repeats, unless the reply `copies` the prompt."""
    draws, made = random.Random(0), []
    for _ in range(4):
        prompt = list(range(prompt_tokens))
        reply = prompt[:60] if copies else list(range(10_000, 10_060))
        hits = [draws.random() < acceptance for _ in reply]
        guesses = [
            [token if hit else 20_000, *range(20_001, 20_000 + TOP)]
            for token, hit in zip(reply, hits, strict=True)
        ]
        made.append(
            Transcript(prompt, reply, guesses, [[0.9 if hit else 0.3, *[0.01] * (TOP - 1)] for hit in hits])
        )
    return made


def pair_of(acceptance=0.8, target=None, drafter=None, **text):
    return Pair(target or described("large"), drafter or described("small"), transcripts(acceptance, **text))


def timings(step, free_rows=8):
    """Of a device on which so many rows cost as much as one."""
    seconds = {rows: step * max(1, rows / free_rows) for rows in (1, 2, 4, 8, 16, 32, 64)}
    return Timings(
        {n: seconds[n] for n in (1, 2, 4, 8, 16)}, {1: step}, {n: seconds[n] for n in (16, 32, 64)}
    )
