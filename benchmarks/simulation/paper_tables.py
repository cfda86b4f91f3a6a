"""The saved simulations of the paper's cells, beside what it published."""

import json
from pathlib import Path
from typing import Any

from spectre.bench.endpoint import BenchError
from spectre.bench.report import Grid, markdown

FORMAT_VERSION = 1
NAME = "paper_cells"
Cell = dict[str, Any]


def _against_published(cell: Cell, system: str) -> str:
    return f"{cell[system]:,.0f} ({round(100 * (cell[system] / cell['published'][system] - 1)):+d}%)"


def _as_assumed(cells: list[Cell]) -> Grid:
    header = ["Pair and users", "Prompt", "Running", "Plain", "`hybrid`", "Published", "`auto`", "Ceiling"]
    lines = [
        [
            "`{pair}`, {users}".format(**cell["published"]),
            f"{cell['prompt']:,} ({'known' if cell['published']['lengths'] else 'fitted'})",
            str(cell["batch"]),
            *(_against_published(cell, system) for system in ("plain", "hybrid")),
            *(f"{rate:,.0f}" for rate in (cell["published"]["hybrid"], cell["auto"], cell["ceiling"])),
        ]
        for cell in cells
        if cell["variant"] == cells[0]["variant"]
    ]
    return Grid("", header, lines)


def _by_variant(cells: list[Cell]) -> Grid:
    fitted = [cell for cell in cells if not cell["published"]["lengths"]]
    pairs = dict.fromkeys(cell["published"]["pair"] for cell in fitted)
    lines: dict[str, list[str]] = {}
    for cell in fitted:
        line = lines.setdefault(cell["variant"], [cell["variant"]])
        line += [f"{cell['prompt']:,}", _against_published(cell, "hybrid")]
    header = [name for pair in pairs for name in (f"`{pair}`: prompt", "`hybrid`")]
    return Grid("", ["One guess changed, and fitted again", *header], list(lines.values())[1:])


def tables(path: Path) -> str:
    document = json.loads(path.read_text())
    if document.get("format_version") != FORMAT_VERSION:
        raise BenchError(f"{path} does not hold simulations of format version {FORMAT_VERSION}")
    return "\n\n".join(markdown(grid(document["simulated"])) for grid in (_as_assumed, _by_variant))
