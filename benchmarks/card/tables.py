"""A saved run on the emulated card, as Markdown."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.simulation.loads import Load
from spectre.bench.endpoint import BenchError
from spectre.bench.report import Grid, markdown

NAME = "card"
_Cell = dict[str, Any]


def _rate(cell: _Cell) -> float:
    return max(cell["tokens_per_second"])


def _speeds(cell: _Cell, plain: _Cell, rival: _Cell | None) -> list[str]:
    line = [
        str(cell["batch"]),
        f"{_rate(plain):,.0f}",
        f"{_rate(cell):,.0f}",
        f"{_rate(cell) / _rate(plain):.2f}×",
    ]
    if rival is None:
        return [*line, "does not fit", "", ""]
    setting = f"{rival['setting']}, {rival['batch']}"
    return [*line, f"{_rate(rival) / _rate(plain):.2f}×", setting, f"{_rate(cell) / _rate(rival):.2f}×"]


def _round(cell: _Cell) -> list[str]:
    simulated = cell.get("simulated_tokens_per_second")
    return [
        f"{cell['accepted_length']:.2f}",
        *(f"{cell[name]:.1f}" for name in ("round_ms", "idle_ms", "exposed_host_ms", "host_ms")),
        f"{cell['drafter_busy_ms'] / cell['round_ms']:.0%}",
        f"{round(100 * (simulated / _rate(cell) - 1)):+d}%" if simulated else "",
    ]


def _local_users(name: str, cell: _Cell) -> str:
    with_drafts, alone = (
        " / ".join(f"{figures[f'{prefix}token_ms_p{rank}']:.1f}" for rank in (50, 99))
        for figures, prefix in ((cell, "drafter_"), (cell["local_alone"], ""))
    )
    return f"- {name}: its own users wait {with_drafts} ms a token (p50 / p99), and {alone} with no target."


def tables(path: Path) -> str:
    document = json.loads(path.read_text())
    if "emulated" not in document:
        raise BenchError(f"{path} does not hold a run of benchmarks.card --emulate")
    by_load: dict[Load, dict[str, _Cell]] = defaultdict(dict)
    for cell in document["cells"]:
        by_load[Load(**cell["run"]["load"])][cell["system"]] = cell
    speeds, rounds, notes = [], [], []
    for load, cells in by_load.items():
        plain, rival = cells.pop("plain"), cells.pop("standalone", None)
        for system, cell in cells.items():
            name = str(load) if system == "auto" else f"{load}, `{system}`"
            speeds.append([name, *_speeds(cell, plain, rival)])
            rounds.append([name, *_round(cell)])
            if cell.get("local_alone") and "drafter_token_ms_p50" in cell:
                notes.append(_local_users(name, cell))
    speed_names = "Running", "Plain, tokens/s", "SPECTRE", "Against plain"
    rival_names = "STANDALONE against plain (simulated)", "Its setting, running", "SPECTRE against it"
    round_names = (
        "Accepted length",
        "Round, ms",
        "Device idle",
        "Idle for the host",
        "Host CPU",
        "Drafter busy",
    )
    grids = (
        Grid("", ["Emulated", *speed_names, *rival_names], speeds),
        Grid("", ["Emulated", *round_names, "Simulator's error"], rounds),
    )
    costs = (
        Path(document["costs"]).name if "costs" in document else f"the data sheet of `{document['emulated']}`"
    )
    source = f"Emulated from {costs} for `{document['pair']}`, on {document['hardware']['cpu']}."
    return "\n\n".join(filter(None, [*map(markdown, grids), source, "\n".join(notes)]))
