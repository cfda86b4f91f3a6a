"""Checks the simulator by replaying the measured CPU runs that have traces."""

import itertools
from statistics import fmean, median
from typing import Any

from benchmarks.runner import CPU_METHOD
from benchmarks.simulation.machines import RESULTS, Machine, measured_cpu
from benchmarks.simulation.replay import build_pair, decode_rate
from benchmarks.simulation.traces import DATASETS, Trace
from spectre.bench.compare import DECODE_RATE, Row, group_by_case
from spectre.bench.results import Results
from spectre.bench.systems import System


def _replay(row: Row, machine: Machine) -> float:
    system, batch, trace = (
        System.parse(row["system"]),
        row["load"]["concurrency"],
        Trace.load(row["workload"]),
    )
    requests = list(zip(trace.starts, (request["tokens"] for request in row["requests"]), strict=False))
    prompt_tokens = row["metrics"]["prompt_tokens"] // len(requests)
    target = build_pair(system, machine, trace, 1e-4)
    warmup = [(start, min(count, CPU_METHOD.warmup_tokens_for(system))) for start, count in requests[:batch]]
    decode_rate(target, trace, machine, warmup, batch, prompt_tokens)
    return decode_rate(target, trace, machine, requests, batch, prompt_tokens)


def validate() -> dict[str, Any]:
    cells = [c for name in ("headline", "throughput") for c in Results.load(RESULTS / f"{name}.json").cells]
    rows = [
        (row, measured)
        for row in itertools.chain.from_iterable(group_by_case(cells))
        if row["workload"] in DATASETS and not row["load"]["temperature"]
        if (measured := row.mean(DECODE_RATE))
    ]
    # The curves are a forward's fastest times. One factor, from plain decoding alone, makes them typical.
    fastest = measured_cpu()
    slowdown = fmean(_replay(row, fastest) / rate for row, rate in rows if row["system"] == "plain")
    machine, checks = measured_cpu(slowdown), []
    for row, measured in rows:
        if System.parse(row["system"]).is_spectre:
            simulated = _replay(row, machine)
            checks.append(
                {"case": row.case, "system": row["system"], "simulated": simulated, "measured": measured}
            )
            print(f"{row.case}, {row.label}: simulated {simulated:.2f}, {simulated / measured - 1:+.0%} off")
    errors = [abs(check["simulated"] / check["measured"] - 1) for check in checks]
    within = sum(error <= 0.1 for error in errors)
    print(f"Slowdown {slowdown:.2f}; median error {median(errors):.0%}; {within} of {len(errors)} within 10%")
    return {"slowdown": slowdown, "checks": checks}
