"""Servers that are only described, and recordings and timings that are made up."""

import random

from spectre.bench.endpoint import Endpoint
from spectre.plan.prediction import Pair
from spectre.plan.recording import Recording
from spectre.plan.server import Server
from spectre.plan.timing import fit
from spectre.policy.cost import KNOTS, Shape
from spectre.sim.script import TOP


def described(name="model", context=4096, model=None, config=None, **info):
    info = {
        "device": "cpu",
        "max_total_num_tokens": 16384,
        "effective_max_running_requests_per_dp": 64,
        **info,
    }
    endpoint = Endpoint(f"mock:{name}", name, None, context)
    return Server("--url", endpoint, {"model_path": name, **(model or {})}, info, config or {})


def recordings(acceptance, copies=False, prompt_tokens=64, count=4, steps=59):
    """No token repeats, unless the reply `copies` the prompt."""
    draws, made = random.Random(0), []
    for _ in range(count):
        prompt = list(range(prompt_tokens))
        reply = prompt[:60] if copies else list(range(10_000, 10_060))
        hits = [draws.random() < acceptance for _ in reply]
        guesses = [
            [token if hit else 20_000, *range(20_001, 20_000 + TOP)]
            for token, hit in zip(reply, hits, strict=True)
        ]
        chances = [[0.9 if hit else 0.3, *[0.01] * (TOP - 1)] for hit in hits]
        made.append(Recording(prompt, reply, guesses, chances, steps, prompt + reply))
    return made


def costs(step, free_rows=8, slowdown=1, noise=0.0, width=1):
    """Of a device on which so many rows cost as much as one."""
    draws = random.Random(0)
    shapes = [Shape(rows, min(max(rows // width, 1), 16)) for rows in KNOTS if rows <= 128]
    shapes += [Shape(1, 1, 150), Shape(8, 8, 1200), Shape(8, 8), Shape(8, 8, busy=1.0)]
    seconds = [step * max(1, shape.tokens / free_rows) * slowdown**shape.busy for shape in shapes]
    pairs = list(zip(shapes, seconds, strict=True)) * 3
    return fit([(shape, time * draws.lognormvariate(0, noise)) for shape, time in pairs])


LARGE, SMALL = costs(0.2), costs(0.01)


def pair_of(acceptance=0.8, target=None, drafter=None, verifies=LARGE, drafts=SMALL, **text):
    servers = target or described("large"), drafter or described("small")
    return Pair(*servers, recordings(acceptance, **text), verifies, drafts)
