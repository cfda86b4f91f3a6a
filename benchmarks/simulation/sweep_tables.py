"""The saved sweep over batches, and the replays of real runs that check the simulator."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from spectre.bench.report import Grid, markdown
from spectre.bench.results import Results

NAME = "simulation"
_BATCHES = (1, 16, 64, 128)
_REPLAYS = {
    "error_as_saved": "The fastest seen, from [`cpu_forward`](#forwards-cpu_forward)",
    "error_scaled": "The same, scaled to each run's own mean verify time",
}


def _gains(cells: list[dict[str, Any]]) -> str:
    lines: dict[str, list[str]] = defaultdict(list)
    for cell in cells:
        if cell["dataset"] == "gsm8k" and cell["batch"] in _BATCHES:
            auto, hybrid = (cell["over_plain"][system] for system in ("auto", "hybrid:4"))
            lines[f"{cell['machine']}, {cell['delay_ms']:g} ms link"].append(f"{auto:.2f} ({hybrid:.2f})")
    return markdown(Grid("", ["Batch", *map(str, _BATCHES)], [[name, *line] for name, line in lines.items()]))


def _floors(cells: list[dict[str, Any]]) -> str:
    gains = [cell["over_plain"] for cell in cells]
    over_fixed = min(g["auto"] / max(gain for system, gain in g.items() if system != "auto") for g in gains)
    fixed, plain = (math.floor(100 * least) / 100 for least in (over_fixed, min(g["auto"] for g in gains)))
    return (
        f"In all {len(cells)} cells, ShareGPT included, `auto` reaches at least {fixed:.2f}× "
        f"the best fixed mode and width, and {plain:.2f}× plain."
    )


def _replays(checks: list[dict[str, Any]]) -> str:
    lines = []
    for kind, name in _REPLAYS.items():
        errors = [check[kind] for check in checks]
        close, spread = (
            sum(abs(error) <= 0.1 for error in errors),
            f"{min(errors):+.0%} to {max(errors):+.0%}",
        )
        lines.append([name, str(close), f"{median(map(abs, errors)):.0%}", spread])
    table = markdown(Grid("", ["Forward times", "Runs within 10%", "Median error", "Range"], lines))
    runs = f"the {len(checks)} greedy GSM8K and ShareGPT runs of `headline` and `throughput`"
    return f"The simulator also replays {runs}:\n\n{table}"


def tables(path: Path) -> str:
    document = Results.load(path).document
    cells = document["simulated"]
    return "\n\n".join([_gains(cells), _floors(cells), _replays(document["validation"])])
