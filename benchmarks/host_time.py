"""SPECTRE's own CPU time per round: on real servers at batch 128, and in memory as the context grows."""

import argparse
import statistics
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.simulation.machines import GPUS
from benchmarks.simulation.replay import build_pair
from benchmarks.simulation.traces import Trace
from benchmarks.tiny_setup import NO_CHECKS, RESULTS, save, tiny_setup
from rigs.servers import eventually, free_port
from rigs.traffic import prompt_of
from spectre.bench.systems import System

BATCH = 128
REPEATS = 3
CONTEXTS = (2_000, 20_000, 200_000)


def _state(server: Any) -> dict[str, Any]:
    return server.get("/server_info").json()["internal_states"][0]


def _one_window(target: Any, drafter: Any) -> dict[str, float]:
    """Milliseconds per round, over a stretch in which the batch is full and every sequence is drafted."""
    prompts = [prompt_of(seed) for seed in range(BATCH)]
    sender = threading.Thread(target=target.generate, args=(prompts, 400), kwargs={"ignore_eos": True})
    start = target.total("committed_tokens")
    sender.start()
    snapshots = []
    for tokens in (40, 260):
        while target.total("committed_tokens") < start + tokens * BATCH:
            time.sleep(0.5)
        snapshots.append({"target": _state(target), "drafter": _state(drafter)})
    sender.join()
    before, after = snapshots
    first, last = (snapshot["target"]["spectre"] for snapshot in snapshots)
    rounds = sum(last["rounds"].values()) - sum(first["rounds"].values())
    figures = {
        f"{side}_{owner}_ms": 1e3 * (seconds - before[side]["host_seconds"].get(owner, 0.0)) / rounds
        for side in after
        for owner, seconds in after[side]["host_seconds"].items()
    }
    return figures | {
        "batch": (last["totals"]["sequence_rounds"] - first["totals"]["sequence_rounds"]) / rounds
    }


def on_servers() -> dict[str, Any]:
    flags = f"--spectre-zmq-port={free_port()}", "--max-total-tokens=131072"
    with tiny_setup() as setup:
        target, drafter = (
            setup.start(
                *(name, name, *flags, *role),
                module="benchmarks.timed_server",
                prefix=("taskset", "-c", str(core)),
                env=NO_CHECKS,
            )
            for core, (name, role) in enumerate(
                {
                    "target": ("--speculative-algorithm=SPECTRE", f"--max-running-requests={BATCH}"),
                    "draft": ("--spectre-role=draft", f"--max-running-requests={2 * BATCH}"),
                }.items()
            )
        )
        drafter.ready()
        eventually(target.ready().usable_drafters)
        results = {}
        for mode in ("parallel", "ordinary"):
            target.retune(mode=mode, width=4)
            windows = [_one_window(target, drafter) for _ in range(REPEATS)]
            results[mode] = {name: sorted(round(w[name], 3) for w in windows) for name in sorted(windows[0])}
    return results


def by_context() -> dict[int, dict[str, float]]:
    """Both policy cores together, at batch 8, without SGLang."""
    trace, results = Trace.load("gsm8k"), {}
    for context in CONTEXTS:
        target = build_pair(System("hybrid"), GPUS["TP1"], trace, 5e-5)
        requests = target.submit([trace.prompt(start, context) for start in trace.starts[:8]], 10**4, 0.0)
        placements = [target.coordinator.fleet.placements.of[request] for request in requests]
        while not all(placement.ready and placement.sent >= context for placement in placements):
            target.run_round()
        seconds, sizes = [], []
        for _ in range(500):
            for node in target.network.nodes:
                node.sent.clear()
            started = time.thread_time()
            target.run_round()
            seconds.append(time.thread_time() - started)
            sizes.append(sum(len(frame) for node in target.network.nodes for frame in node.sent))
        results[context] = {
            "median_ms": round(1e3 * statistics.median(seconds), 3),
            "median_bytes": statistics.median(sizes),
        }
    return results


def measure(folder: Path = RESULTS) -> None:
    save("host_time", {"by_context": by_context(), "batch_128": on_servers()}, folder)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="benchmarks.host_time", description=__doc__).parse_args()
    measure()
