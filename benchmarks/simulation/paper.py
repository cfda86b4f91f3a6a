"""The paper's two LongBench cells. Only a prompt's length is fitted, and only to plain decoding.

We know neither the paper's lengths nor how it counts, so each guess is also varied, and fitted again.
"""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.costs import PAIRS
from benchmarks.simulation.data_sheet import H200, Model
from benchmarks.simulation.machines import measured_host_time
from benchmarks.simulation.paper_tables import FORMAT_VERSION
from benchmarks.simulation.serving import Serving
from benchmarks.simulation.traces import Trace
from spectre.bench.systems import DEFAULT_WIDTH, System
from spectre.sim.machine import HostTime

ROUNDS = 400


@dataclass(frozen=True)
class Published:
    """Output tokens a second. Only `plain` may reach the simulator."""

    pair: str
    users: int
    plain: float
    hybrid: float
    lengths: tuple[int, int] | None = None  # of prompt and reply, where they are known


LONGBENCH = (Published("qwen3-32b", 64, 310.59, 706.81), Published("r1-distill-32b", 128, 480.42, 998.38))
# From a third party's unchecked summary of the authors' RFC to SGLang, which names no card.
KNOWN_LENGTHS = Published("qwen3-32b", 32, 715.97, 1258.82, (4000, 1000))


@dataclass(frozen=True)
class Guesses:
    reply: int = 1000  # as in the one run whose lengths are known
    counts_prefill: bool = True  # as SGLang's own benchmark does
    serial_length: float = 3.45  # the middle of the paper's range
    context_keep: float = 1.0  # as in this pair's benchmark profile
    has_host_time: bool = True


VARIANTS = {
    "As assumed": Guesses(),
    "Replies of 512 tokens": Guesses(reply=512),
    "Replies of 4,000 tokens": Guesses(reply=4000),
    "Prefill not counted": Guesses(counts_prefill=False),
    "`serial` accepts 3.13": Guesses(serial_length=3.13),
    "`serial` accepts 3.77": Guesses(serial_length=3.77),
    "p = 0.1, and as many drafts pass": Guesses(context_keep=0.1),
    "No host time": Guesses(has_host_time=False),
}


@cache
def _trace(serial_length: float) -> Trace:
    return Trace.load("gsm8k").improved_to(serial_length, DEFAULT_WIDTH)


def serving_of(published: Published, guesses: Guesses) -> Serving:
    target, drafter = (Model.of(config, H200) for config in PAIRS[published.pair])
    host = measured_host_time() if guesses.has_host_time else HostTime()
    prompt, reply = published.lengths or (1, guesses.reply)
    serving = Serving(target, drafter, host, published.users, prompt, reply)
    serving = replace(serving, counts_prefill=guesses.counts_prefill, context_keep=guesses.context_keep)
    return serving if published.lengths else serving.fitted_to(published.plain)


def simulate(published: Published, guesses: Guesses, rounds: int = ROUNDS) -> dict[str, Any]:
    serving = serving_of(published, guesses)
    cell: dict[str, Any] = {"published": asdict(published), "guesses": asdict(guesses)}
    cell |= {"prompt": serving.prompt, "batch": serving.batch, "plain": round(serving.plain_throughput(), 1)}
    for system in ("hybrid", "auto"):
        throughput, length = serving.simulate(System(system), _trace(guesses.serial_length), rounds)
        cell |= {system: round(throughput, 1), f"{system}_accepted_length": round(length, 2)}
    if serving.counts_prefill:  # Then that alone bounds every system.
        cell["ceiling"] = round(serving.throughput(math.inf), 1)
    return cell


def save(path: Path) -> None:
    cells = [
        {"variant": name, **simulate(published, VARIANTS[name])}
        for published in (*LONGBENCH, KNOWN_LENGTHS)
        for name in list(VARIANTS)[: 1 if published.lengths else None]
    ]
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, "simulated": cells}, indent=1) + "\n")
