"""A saved run on the emulated card, as Markdown."""

import argparse
import json
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.simulation.loads import Load
from spectre.bench.endpoint import BenchError
from spectre.bench.report import Grid, markdown
from spectre.cli import run_guarded

NAME = "card"
_Cell = dict[str, Any]


def rate_of(cell: _Cell) -> float:
    """The fastest trial's. But the drafter's own users differ between trials, so then all count."""
    return (fmean if cell["run"]["load"]["draft_qps"] else max)(cell["tokens_per_second"])


def _speeds(cell: _Cell, plain: _Cell, rival: _Cell | None) -> list[str]:
    line = [
        str(cell["batch"]),
        f"{rate_of(plain):,.0f}",
        f"{rate_of(cell):,.0f}",
        f"{rate_of(cell) / rate_of(plain):.2f}×",
    ]
    if rival is None:
        return [*line, "does not fit", "", ""]
    setting = f"{rival['setting']}, {rival['batch']}"
    return [
        *line,
        f"{rate_of(rival) / rate_of(plain):.2f}×",
        setting,
        f"{rate_of(cell) / rate_of(rival):.2f}×",
    ]


def _round(cell: _Cell) -> list[str]:
    simulated = cell.get("simulated_tokens_per_second")
    return [
        f"{cell['accepted_length']:.2f}",
        *(f"{cell[name]:.1f}" for name in ("round_ms", "idle_ms", "exposed_host_ms", "host_ms")),
        f"{cell['drafter_busy_ms'] / cell['round_ms']:.0%}",
        f"{cell['live']['context_keep']:.0%}",
        f"{round(100 * (simulated / rate_of(cell) - 1)):+d}%" if simulated else "",
    ]


def reported(cell: _Cell, plain: _Cell) -> list[str]:
    """The gain in the first target's status after the fastest trial, and its error against that trial."""
    if (gain := cell.get("last_minute", {}).get("gain")) is None:
        return ["", ""]
    measured = cell.get("each_target", [max(cell["tokens_per_second"])])[0] / rate_of(plain)
    return [f"{gain:.2f}×", f"{round(100 * (gain / measured - 1)):+d}%"]


def _local_users(name: str, cell: _Cell, idle: _Cell | None) -> str:
    (p50, p99), (alone_p50, alone_p99) = (
        [cell[part][f"token_ms_p{rank}"] for rank in (50, 99)] for part in ("local", "local_alone")
    )
    speed = idle and rate_of(cell) / fmean(idle["tokens_per_second"])
    return (
        f"- {name}: {cell['local']['requests']} requests of its own users took {p50:.2f} / {p99:.2f} ms a "
        f"token (p50 / p99), and {alone_p50:.2f} / {alone_p99:.2f} with no target. "
        f"So p99 is {p99 / alone_p99:.2f}×."
    ) + (f" Over all trials, the target has {speed:.2f}× its speed with an idle drafter." if speed else "")


def _several_targets(name: str, cell: _Cell, plain: _Cell) -> str:
    gains = ", ".join(f"{rate / rate_of(plain):.2f}×" for rate in cell["each_target"])
    simulated = cell.get("simulated_tokens_per_second")
    return (
        f"- {name}: {gains} plain. Their hosts share one core, for which each waited "
        f"{cell['queued_ms']:.1f} ms a round."
    ) + (f" With a host each, they are simulated at {simulated / rate_of(plain):.2f}×." if simulated else "")


def read_cells(path: Path) -> tuple[dict[str, Any], dict[Load, dict[str, _Cell]]]:
    document = json.loads(path.read_text())
    if "emulated" not in document:
        raise BenchError(f"{path} does not hold a run of benchmarks.card --emulate")
    by_load: dict[Load, dict[str, _Cell]] = defaultdict(dict)
    for cell in document["cells"]:
        by_load[Load(**cell["run"]["load"])][cell["system"]] = cell
    return document, by_load


def tables(path: Path, against: Path | None = None) -> str:
    (document, by_load), others = read_cells(path), read_cells(against)[1] if against else {}
    speeds, rounds, notes = [], [], []
    for load, cells in by_load.items():
        plain, rival = cells.pop("plain"), cells.pop("standalone", None)
        for system, cell in cells.items():
            name = str(load) if system == "auto" else f"{load}, `{system}`"
            speeds.append([name, *_speeds(cell, plain, rival)])
            rounds.append([name, *_round(cell), *reported(cell, plain)])
            if against:
                other = others.get(load, {}).get(system)
                speeds[-1].append(f"{rate_of(cell) / rate_of(other):.2f}×" if other else "")
            if cell.get("local_alone", {}).get("requests"):
                notes.append(
                    _local_users(name, cell, by_load.get(replace(load, draft_qps=0), {}).get(system))
                )
            if "each_target" in cell:
                notes.append(_several_targets(name, cell, plain))
    speed_names = "Running", "Plain, tokens/s", "SPECTRE", "Against plain"
    rival_names = ["STANDALONE against plain (simulated)", "Its setting, running", "SPECTRE against it"]
    rival_names += [f"Against {against.name}"] if against else []
    round_names = (
        "Accepted length",
        "Round, ms",
        "Device idle",
        "Idle for the host",
        "Host CPU",
        "Drafter busy",
        "Text that it sees",
    )
    grids = (
        Grid("", ["Emulated", *speed_names, *rival_names], speeds),
        Grid("", ["Emulated", *round_names, "Simulator's error", "Gain in status", "Its error"], rounds),
    )
    costs = (
        Path(document["costs"]).name if "costs" in document else f"the data sheet of `{document['emulated']}`"
    )
    source = f"Emulated from {costs} for `{document['pair']}`, on {document['hardware']['cpu']}."
    return "\n\n".join(filter(None, [*map(markdown, grids), source, "\n".join(notes)]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks.card.tables", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--against", type=Path, help="another run, to divide each speed by")
    options = parser.parse_args()
    print(tables(options.run, options.against))
    return 0


if __name__ == "__main__":
    sys.exit(run_guarded("benchmarks.card.tables", main))
