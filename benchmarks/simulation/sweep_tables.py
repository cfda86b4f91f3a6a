"""The saved sweep over batches."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from spectre.bench.report import Grid, markdown
from spectre.bench.results import Results

NAME = "simulation"
BATCHES = (1, 16, 64, 128)


def _gains(cells: list[dict[str, Any]]) -> str:
    lines: dict[str, list[str]] = defaultdict(list)
    for cell in cells:
        if cell["dataset"] == "gsm8k" and cell["batch"] in BATCHES:
            auto, hybrid = (cell["over_plain"][system] for system in ("auto", "hybrid:4"))
            lines[f"{cell['machine']}, {cell['delay_ms']:g} ms link"].append(f"{auto:.2f} ({hybrid:.2f})")
    return markdown(Grid("", ["Batch", *map(str, BATCHES)], [[name, *line] for name, line in lines.items()]))


def _floors(cells: list[dict[str, Any]]) -> str:
    gains = [cell["over_plain"] for cell in cells]
    over_fixed = min(g["auto"] / max(gain for system, gain in g.items() if system != "auto") for g in gains)
    fixed, plain = (math.floor(100 * least) / 100 for least in (over_fixed, min(g["auto"] for g in gains)))
    return (
        f"In all {len(cells)} cells, ShareGPT included, `auto` reaches at least {fixed:.2f}× "
        f"the best fixed mode and width, and {plain:.2f}× plain."
    )


def tables(path: Path) -> str:
    cells = Results.load(path).document["simulated"]
    return "\n\n".join([_gains(cells), _floors(cells)])
