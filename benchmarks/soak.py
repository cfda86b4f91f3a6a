"""Mixed requests on real servers while the drafter and the link fail at random. Exits 1 on any harm."""

import argparse
import json
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from benchmarks.tiny_setup import tiny_setup
from rigs.link_proxy import LinkProxy
from rigs.servers import free_port
from rigs.traffic import prompt_of, stream
from spectre.settings import MODES

STREAMS = 8
POOL_TOKENS = 2048  # small enough for retraction on the target and eviction on the drafter
KINDS: list[dict[str, Any]] = [
    {},
    {},
    {"stop": ["e ", "ta"]},
    {"frequency_penalty": 1.0},
    {"logit_bias": {"2": 9.0}},
    {"regex": "[a-z ]{60}"},
    # With no top-k, SGLang's seeded draw depends on whether another request in the batch has one.
    {"temperature": 0.9, "top_k": 200, "sampling_seed": 7},
    {"temperature": 1.0, "top_k": 10, "top_p": 0.9, "sampling_seed": 8},
]
Job = tuple[list[int], int, dict[str, Any], list[int]]


def make_jobs(server: Any, count: int, draw: random.Random, kinds: list[dict[str, Any]]) -> list[Job]:
    shapes = [
        (prompt_of(n, draw.randint(1, 200)), draw.randint(8, 120), draw.choice(kinds)) for n in range(count)
    ]
    return [(prompt, tokens, kind, server.tokens(prompt, tokens, **kind)) for prompt, tokens, kind in shapes]


def send(server: Any, jobs: list[Job], seed: int, tally: Counter[str], stop: threading.Event) -> None:
    draw = random.Random(seed)
    while not stop.is_set():
        prompt, count, kind, expected = draw.choice(jobs)
        chunks = stream(server, prompt, count, {"return_logprob": draw.random() < 0.2}, **kind)
        try:
            if draw.random() < 0.05:
                next(chunks)
                chunks.close()
                tally["hung_up"] += 1
                continue
            got = list(chunks)[-1]["output_ids"]
            tally["requests"] += 1
            if "frequency_penalty" in kind:
                # Under overlap and retraction, plain SGLang's penalised replies vary from run to run.
                tally["uncompared"] += 1
                continue
            tally["wrong_tokens"] += sum(map(int.__ne__, got, expected)) + abs(len(got) - len(expected))
        except Exception:
            tally["failed_requests"] += 1
            stop.wait(1)


def make_faults(
    target: Any, drafter: Any, proxy: Any, draw: random.Random
) -> dict[str, Callable[[], object]]:
    own = make_jobs(drafter, 6, draw, [{}])

    def pause() -> None:
        with drafter.paused():
            time.sleep(draw.uniform(0.1, 5))

    def crowd() -> None:
        replies = drafter.generate([job[0] for job in own] * 3, 120)
        if any(reply["output_ids"][: job[1]] != job[3] for reply, job in zip(replies, own * 3, strict=True)):
            raise RuntimeError("the drafter's own replies changed")

    return {
        "cut": proxy.cut,
        "black hole": proxy.black_hole,
        "delay": lambda: proxy.delay(draw.uniform(0.005, 0.3)),
        "corrupt": lambda: proxy.corrupt(0.002, draw.randrange(100)),
        "pause": pause,
        "flush": drafter.flush,
        "local load": crowd,
        "new mode": lambda: target.retune(mode=draw.choice(MODES), width=draw.choice((2, 4, 8))),
    }


def leaked_slots(server: Any) -> int:
    """What SPECTRE still holds when idle. A slot that it lost track of would have stopped the server."""
    status = server.status()
    return status["sequences"] + status.get("kv_tokens", 0) + status.get("rows", 0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks.soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw, port = random.Random(args.seed), free_port()
    with tiny_setup() as setup, LinkProxy(port) as proxy:
        seeded, small = "--enable-deterministic-inference", f"--max-total-tokens={POOL_TOKENS}"
        role = "--speculative-algorithm=SPECTRE", "--spectre-mode=hybrid", "--speculative-num-draft-tokens=8"
        plain = setup.start("plain", "target", seeded)
        target = setup.start("target", "target", seeded, small, *role, f"--spectre-zmq-port={proxy.port}")
        drafter = setup.start("drafter", "draft", small, "--spectre-role=draft", f"--spectre-zmq-port={port}")
        jobs = make_jobs(plain.ready(), 80, draw, KINDS)
        plain.kill()
        faults = make_faults(target.ready(), drafter.ready(), proxy, draw)
        stop, injected = threading.Event(), Counter[str]()
        tallies = [Counter[str]() for _ in range(STREAMS)]
        senders = [
            threading.Thread(target=send, args=(target, jobs, n, t, stop)) for n, t in enumerate(tallies)
        ]
        for sender in senders:
            sender.start()
        memory: dict[Any, int] = {}
        try:
            while (rounds := sum(target.status()["rounds"].values())) < args.rounds:
                if rounds > args.rounds // 10 and not injected["kill"]:
                    injected["kill"] += 1
                    drafter.kill()
                    drafter.start().ready()
                    time.sleep(5)
                    memory = {server: server.memory() for server in (target, drafter)}
                name = draw.choice(sorted(faults))
                injected[name] += 1
                faults[name]()
                time.sleep(draw.uniform(0.2, 2))
                proxy.heal()
                time.sleep(draw.uniform(0.5, 3))
        finally:
            stop.set()
            for sender in senders:
                sender.join()
        time.sleep(3)
        tally, status = sum(tallies, Counter[str]()), target.status()
        harm = {
            "wrong_tokens": tally["wrong_tokens"],
            "failed_requests": tally["failed_requests"],
            "leaked_slots": leaked_slots(target) + leaked_slots(drafter),
            "internal_errors": target.total("internal_errors") + drafter.total("internal_errors"),
        }
        growth = {s.spec.name: round((s.memory() - before) / 1e6, 1) for s, before in memory.items()}
        counts = {"rounds": status["rounds"], **{n: tally[n] for n in ("requests", "uncompared", "hung_up")}}
        report = harm | {"memory_growth_mb": growth, "faults": injected, "totals": status["totals"]} | counts
    print(json.dumps(report, indent=1))
    return int(any(harm.values()))


if __name__ == "__main__":
    sys.exit(main())
