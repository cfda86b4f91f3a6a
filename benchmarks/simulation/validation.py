"""Checks the simulator by replaying the measured CPU runs that have traces.

The machine's speed drifts between runs, so each is replayed twice: on the forward times as saved, and with
those scaled by one factor until a verify takes as long as it did in that run.
"""

from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.runner import CPU_METHOD
from benchmarks.simulation.machines import RESULTS, measured_cpu
from benchmarks.simulation.replay import build_pair, decode_seconds
from benchmarks.simulation.traces import DATASETS, Trace
from spectre.bench.compare import DECODE_RATE, Record
from spectre.bench.results import Results
from spectre.bench.systems import System


def _replay(run: Record, trace: Trace, slowdown: float) -> tuple[float, float]:
    """The seconds of decoding, and those not spent waiting, per verified sequence."""
    system, batch = System.parse(run["system"]), run["load"]["concurrency"]
    machine = replace(measured_cpu(slowdown), is_ragged=False)  # as the release that made those runs was
    requests = list(zip(trace.starts, (request["tokens"] for request in run["requests"]), strict=False))
    prompt_tokens = run["metrics"]["prompt_tokens"] // len(requests)
    target = build_pair(system, machine, trace, 1e-4)
    warmup = [(start, min(count, CPU_METHOD.warmup_tokens_for(system))) for start, count in requests[:batch]]
    decode_seconds(target, trace, machine, warmup, batch, prompt_tokens)
    totals = target.coordinator.totals
    waited, verified = totals.draft_wait_seconds, totals.sequence_rounds
    seconds = decode_seconds(target, trace, machine, requests, batch, prompt_tokens)
    return seconds, (seconds - totals.draft_wait_seconds + waited) / (totals.sequence_rounds - verified)


def _check(run: Record, trace: Trace) -> Record:
    figures = run["metrics"]
    seconds = (figures["tokens"] - figures["requests"]) / figures[DECODE_RATE]
    verify = (seconds - figures["total_draft_wait_seconds"]) / figures["total_sequence_rounds"]
    as_saved, simulated_verify = _replay(run, trace, 1.0)
    scaled, _ = _replay(run, trace, verify / simulated_verify)
    return {
        **{key: run[key] for key in ("workload", "system", "repeat")},
        "concurrency": run["load"]["concurrency"],
        "error_as_saved": round(seconds / as_saved - 1, 3),
        "error_scaled": round(seconds / scaled - 1, 3),
    }


def validate() -> list[dict[str, Any]]:
    traces = {dataset: Trace.load(dataset) for dataset in DATASETS}
    checks = [
        _check(run, traces[run["workload"]])
        for name in ("headline", "throughput")
        for run in Results.load(RESULTS / f"{name}.json").cells
        if run["workload"] in traces and not run["load"]["temperature"]
        if System.parse(run["system"]).is_spectre
    ]
    for kind in ("error_as_saved", "error_scaled"):
        errors = [check[kind] for check in checks]
        print(
            f"{kind}: {sum(abs(error) <= 0.1 for error in errors)} of {len(errors)} runs within 10%; "
            f"median {median(map(abs, errors)):.0%}, from {min(errors):+.0%} to {max(errors):+.0%}"
        )
    return checks
