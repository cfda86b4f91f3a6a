"""Results as a picture: one panel of bars for each workload and load."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from spectre.bench.compare import Row
from spectre.settings import MODES

_COLOURS = dict.fromkeys((*MODES, "lookup"), "#2a6fb0") | {"plain": "#8c8c8c"}
_OTHERS = "#d9822b"


def plot_throughput(cases: list[list[Row]], path: Path) -> None:
    across, down, height = min(len(cases), 2), math.ceil(len(cases) / 2), 1.2 + 0.32 * max(map(len, cases))
    figure = Figure(figsize=(5.8 * across, height * down), dpi=110, layout="constrained")
    for number, rows in enumerate(cases, 1):
        panel, rates = figure.add_subplot(down, across, number), [row.speed() or 0.0 for row in rows]
        for position, (row, rate) in enumerate(zip(rows, rates, strict=True)):
            gain = row.gain_over(row.baseline)
            low, high = (gain.speeds[1] * gain.low, gain.speeds[1] * gain.high) if gain else (rate, rate)
            high = min(high, 1.3 * max(rates))  # One reply of a few tokens can have any ratio.
            colour = _COLOURS.get(row["system"].partition(":")[0].partition("-")[0], _OTHERS)
            panel.barh(position, rate, color=colour, height=0.7)
            panel.plot([low, high], [position, position], color="black", linewidth=1)
            label = f"  {rate:.1f}" + (f" ({gain.mean:.2f}×)" if gain else "")
            panel.text(high, position, label, va="center", fontsize=9)
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_yticks(range(len(rows)), [row.label for row in rows])
        panel.set(title=rows[0].case, xlabel="decode tokens/s (line: spread of the ratio)")
        panel.set(xlim=(0, 1.75 * max(rates) or 1), ylim=(len(rows) - 0.5, -0.5))
    figure.savefig(path)
