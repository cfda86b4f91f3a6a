"""Results as a picture: one panel of bars for each workload and load."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spectre.bench.compare import Row
from spectre.bench.metrics import DECODE_RATE
from spectre.settings import MODES

BLUE, ORANGE, GREY = "#2a6fb0", "#d9822b", "#8c8c8c"


def panels(count: int, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    columns = min(count, 2)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(5.8 * columns, height * rows), dpi=110, layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _colour(row: Row) -> str:
    kind = row["system"].partition(":")[0]
    return BLUE if kind in MODES else GREY if kind.startswith("plain") else ORANGE


def _draw_bars(panel: Axes, rows: list[Row]) -> None:
    reach = 0.0
    # One reply of a few tokens can have any ratio, and must not squeeze the bars.
    furthest = 1.5 * max(row.mean(DECODE_RATE) or 0.0 for row in rows)
    for position, row in enumerate(rows):
        rate = row.mean(DECODE_RATE) or 0.0
        ratio = row.ratio_to(row.baseline)
        low, high = (rate * ratio.low / ratio.mean, rate * ratio.high / ratio.mean) if ratio else (rate, rate)
        high = min(high, furthest)
        panel.barh(position, rate, color=_colour(row), height=0.7)
        panel.plot([low, high], [position, position], color="black", linewidth=1)
        label = f"  {rate:.1f}" + (f" ({ratio.mean:.2f}×)" if ratio else "")
        panel.text(high, position, label, va="center", fontsize=9)
        reach = max(reach, high)
    panel.set_yticks(range(len(rows)), [row.label for row in rows])
    panel.invert_yaxis()
    panel.set(title=rows[0].case, xlabel="decode tokens/s (line: spread of the ratio)")
    panel.set_xlim(0, 1.35 * reach or 1)


def plot_throughput(cases: list[list[Row]], path: Path) -> None:
    figure, axes = panels(len(cases), height=1.2 + 0.32 * max(map(len, cases)))
    for panel, rows in zip(axes, cases, strict=True):
        _draw_bars(panel, rows)
    figure.savefig(path)
