"""`spectre bench`: measure a running server, or launch systems and compare them."""

import argparse
import contextlib
import functools
import itertools
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from spectre.bench import data, options
from spectre.bench.client import Load
from spectre.bench.compare import Row, group_by_case
from spectre.bench.data.loading import REPLAYS
from spectre.bench.data.traces import MADE_UP, TRACE
from spectre.bench.data.workload import own_rate
from spectre.bench.endpoint import BenchError, Endpoint
from spectre.bench.fleet import Deployment, Fleet, RunningFleet
from spectre.bench.meter import Cell, Meter
from spectre.bench.metrics import Prices
from spectre.bench.options import non_negative, positive_int
from spectre.bench.prompt_limit import prompt_limit
from spectre.bench.report import print_report
from spectre.bench.results import Results
from spectre.bench.sweep import pair_cells, run_sweep
from spectre.bench.systems import KINDS, System
from spectre.bench.verdict import FASTER, judge, shortfalls, verdicts
from spectre.cli.status_text import explain
from spectre.launch import passthrough
from spectre.repeated_flags import Gather
from spectre.target import causes

DEFAULT_SYSTEMS = ["plain", "auto"]
OWN_BASELINE = (
    "Plain is a target with every request opted out of drafts. Unlike a plain server, it still has "
    "SPECTRE's host work and smaller KV pool, and shares its batches with any other traffic. Each side had "
    "its own cache_salt, so neither found the other's prompts cached, unless a router dropped it."
)
Plan = tuple[Fleet, list[System], data.PromptLimit | None, dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_arguments(parser)
    parser.add_argument("--print-requests", action="store_true", help="print them as JSON lines and stop")
    parser.add_argument("--seed", type=int, default=0, help="for the prompts and arrivals")
    parser.add_argument("--context-length", type=positive_int, help="fit prompts to this many tokens")
    parser.add_argument(
        "--systems",
        nargs="+",
        action=Gather,
        metavar="SYSTEM",
        help=f"what to launch, from {', '.join(KINDS)}. Add a width as in ordinary:6. "
        f"A lookup target has no drafter, an -all system also gets the drafter's devices, "
        "and plain-twin shows the noise "
        f"(default: {' '.join(DEFAULT_SYSTEMS)})",
    )
    options.add_launch_arguments(parser)

    add = parser.add_argument_group("a running server; its key is read from OPENAI_API_KEY").add_argument
    add("--base-url", metavar="URL", help="measure this OpenAI-compatible server and launch nothing")
    add(
        "--baseline-url",
        metavar="URL",
        help="a plain server to compare it with, or itself with drafts opted out",
    )
    add("--draft-url", metavar="URL", help="its drafter, for --draft-qps")
    add("--model", help="the model to ask for (default: the first that the server lists)")
    add("--devices", type=positive_int, help="how many it uses, drafters included (default: ask SGLang)")

    add = parser.add_argument_group("load").add_argument
    add_list = functools.partial(add, nargs="+", action=Gather)
    add_list("--concurrency", type=positive_int, help="requests in flight (default: 1; all with a rate)")
    add_list(
        "--request-rate", type=non_negative, default=[0], help="arrivals a second: Poisson, or a trace's"
    )
    add("--temperature", type=non_negative, help="(default: 0, or each replayed request's own)")
    add("--ignore-eos", action="store_true", help="always generate --max-tokens")
    add_list("--draft-qps", type=non_negative, default=[0], help="the drafter's own requests a second")
    add("--repeats", type=positive_int, default=1, help="passes over the prompts; each batch is one trial")
    add("--warmup-tokens", type=non_negative, default=Meter.warmup_tokens, help="(default: %(default)s)")
    add(
        "--prefix-cache",
        choices=("flush", "prime", "keep"),
        help="empty it before each trial, or fill it with the prompts "
        "(default: flush; keep with --base-url, and for a replay)",
    )

    add = parser.add_argument_group("report").add_argument
    for flag, whose in (("--price", "target's"), ("--draft-price", "drafter's")):
        help_text = f"the {whose} prices per million input and output tokens"
        add(flag, type=non_negative, nargs=2, default=(0, 0), metavar=("IN", "OUT"), help=help_text)
    add("--output", type=Path, metavar="FILE.json", help="the plot goes beside it (default: named by time)")
    add("--resume", action="store_true", help="skip the runs that --output already holds")


def _count_devices(endpoint: Endpoint) -> int | None:
    """GPUs, drafters included. SGLang does not report how many cores it has."""
    info = endpoint.server_info()
    if "tp_size" not in info or info.get("device") == "cpu":
        return None
    states = [] if endpoint.opts_out else endpoint.spectre_states()
    drafters = {d["address"] for state in states for d in state.get("drafters", [])}
    return info["tp_size"] * info.get("dp_size", 1) + len(drafters)


def _plan_running(args: argparse.Namespace) -> Plan:
    if args.systems:
        raise BenchError("--systems launches servers and --base-url measures a running one; give one of them")
    if any(args.draft_qps) and not args.draft_url:
        raise BenchError("--draft-qps needs --draft-url")
    target = Endpoint.discover(args.base_url, args.model)
    drafter = Endpoint.discover(args.draft_url) if args.draft_url else None
    baseline = Endpoint.discover(args.baseline_url, args.model) if args.baseline_url else None
    # A router shows no state, and one target may go by two names.
    states = baseline.spectre_states() if baseline else []
    is_own_baseline = baseline == target or any(state.get("role") == "target" for state in states)
    if baseline and is_own_baseline:
        salt = uuid.uuid4().hex
        baseline = replace(baseline, opts_out=True, cache_salt=f"{salt}-plain:")
        target = replace(target, cache_salt=f"{salt}-drafted:")
    deployments = {}
    if baseline:
        deployments["plain"] = Deployment(baseline, None, _count_devices(baseline))
    deployments["server"] = Deployment(target, drafter, args.devices or _count_devices(target))
    context = args.context_length or target.context_tokens
    limit = prompt_limit(args.target or target.model, context) if context else None
    setup = {"base_url": target.url, "target": target.model, "sglang": target.server_info().get("version")}
    setup["baseline"] = "opt-out" if is_own_baseline else None
    return RunningFleet(deployments), [System(kind) for kind in deployments], limit, setup


def _plan_launched(args: argparse.Namespace) -> Plan:
    if args.baseline_url or args.draft_url:
        raise BenchError("--baseline-url and --draft-url need --base-url")
    systems = list(dict.fromkeys(map(System.parse, args.systems or DEFAULT_SYSTEMS)))
    unlimited = args.num_prompts if any(args.request_rate) or args.dataset == TRACE else 1
    setup = options.setup_from(args, max(args.concurrency or [unlimited]))
    context = args.context_length or passthrough.count_of(setup.target_flags, "--context-length", default=0)
    limit = prompt_limit(setup.target, context or None)
    return options.fleet_from(args, setup), systems, limit, options.describe(setup)


def _cells(args: argparse.Namespace, systems: list[System], workload: data.Workload) -> list[Cell]:
    rates = args.request_rate
    if is_on_time := workload.requests[0].arrival is not None and not (args.concurrency or any(rates)):
        rates = [own_rate(workload.requests)]
    concurrencies = args.concurrency or [len(workload.requests) if any(rates) or is_on_time else 1]
    if max(concurrencies) > len(workload.requests):
        raise BenchError(
            f"concurrency {max(concurrencies)} needs at least as many prompts, and there are "
            f"{len(workload.requests)}; raise --num-prompts or choose a larger data set"
        )
    cells = []
    for repeat, concurrency, rate, system in itertools.product(
        range(args.repeats), dict.fromkeys(concurrencies), dict.fromkeys(rates), systems
    ):
        load = Load(concurrency, rate or None, args.temperature or 0.0, args.seed, args.ignore_eos)
        has_drafter = system.is_spectre or system.kind == "server"
        for qps in dict.fromkeys(args.draft_qps) if has_drafter else [0]:
            cells.append(Cell(replace(system, local_qps=qps), workload, load, repeat))
    return cells


def _workload(args: argparse.Namespace, limit: data.PromptLimit | None) -> data.Workload:
    return data.load_from_arguments(args, seed=args.seed, fit=limit, only_timed=True).sampled_at(
        args.temperature
    )


def _diagnoses(cases: list[list[Row]]) -> Iterator[str]:
    """Why a server says that it is not helping, unless it was found to be faster."""
    for row in (row for rows in cases for row in rows if row["system"] != "plain"):
        cause, judged = next(iter(row.runs[-1].get("diagnoses", ())), causes.HELPING), judge(row)
        if cause != causes.HELPING and not (judged and judged[0] == FASTER):
            yield f"{row.case}, {row.label}: The server's diagnosis: {cause} ({explain(cause)})."


def run(args: argparse.Namespace) -> int:
    if args.print_requests:
        limit = prompt_limit(args.target, args.context_length) if args.context_length else None
        for request in _workload(args, limit).requests:
            print(json.dumps({"id": request.id, **request.payload()}))
        return 0
    if args.resume and not args.output:
        raise BenchError("--resume needs --output")
    fleet, systems, limit, setup = (_plan_running if args.base_url else _plan_launched)(args)
    cells = _cells(args, systems, _workload(args, limit))
    meter = Meter(
        prefix_cache=args.prefix_cache or ("keep" if args.base_url or args.dataset in REPLAYS else "flush"),
        warmup_tokens=int(args.warmup_tokens),
        prices=Prices(*args.price),
        draft_prices=Prices(*args.draft_price),
    )
    path = args.output or Path(time.strftime("spectre-bench-%Y%m%d-%H%M%S.json"))
    notes = meter.notes() + [OWN_BASELINE] * bool(setup.get("baseline"))
    results = Results.open(path, "bench", setup | asdict(meter), notes, args.resume)
    progress = Console(stderr=True, highlight=False, soft_wrap=True)
    runs = pair_cells(cells, fleet)
    for warning in [MADE_UP] * (args.dataset == TRACE) + shortfalls(runs):
        progress.print(warning, markup=False)
    try:
        with contextlib.closing(fleet):
            failures = run_sweep(runs, fleet, meter, results, progress)
    finally:
        if results.cells:
            # Imported late: matplotlib is slow to load, and most early exits never need it.
            from spectre.bench.plots import plot_throughput

            console = Console()
            print_report(results, console if console.is_terminal else Console(width=160))
            plot_throughput(cases := group_by_case(results.cells), path.with_suffix(".png"))
            print(f"Saved {path} and {path.with_suffix('.png')}\n")
            print(*_diagnoses(cases), *verdicts(cases), sep="\n")
    return 1 if failures or any(cell["metrics"]["failed"] for cell in results.cells) else 0
