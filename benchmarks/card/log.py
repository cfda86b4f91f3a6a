"""An emulated device's record of its forwards, and what a stretch of it says."""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np

# Times are in seconds. The last three count from the start of the server.
_FIELDS = (
    "start",
    "end",
    "requests",  # none in a prefill
    "cached",  # tokens that the requests had before this forward
    "rows",  # padding included
    "exposed",  # the scheduler's CPU time while the device stood idle before it
    "host",  # the scheduler's CPU time
    "blocking_reads",  # of the device's memory, that had to wait
    "queued",  # the time for which the scheduler waited for a core
)
ENTRY = struct.Struct(f"{len(_FIELDS)}d")


def read(path: Path, skipped: int = 0) -> np.ndarray:
    count = path.stat().st_size // ENTRY.size - skipped
    return np.fromfile(path, [(name, float) for name in _FIELDS], count, offset=skipped * ENTRY.size)


def steady_part(forwards: np.ndarray, batch: int, cached: int, tokens: int) -> np.ndarray:
    """From the first full batch that has `cached` tokens, through the first with `tokens` more, if any."""
    is_full = forwards["requests"] == batch
    for first in np.flatnonzero(is_full & (forwards["cached"] >= cached))[:1]:
        for last in np.flatnonzero(is_full & (forwards["cached"] >= forwards["cached"][first] + tokens))[:1]:
            if is_full[first:last].all():
                return forwards[first : last + 1]
    return forwards[:0]


def figures(part: np.ndarray) -> dict[str, float]:
    """A forward's tokens show in the next one's lengths, so the last forward only ends the stretch."""
    rounds, first, last = len(part) - 1, part[0], part[-1]
    tokens, seconds = last["cached"] - first["cached"], last["start"] - first["start"]
    return {
        "tokens_per_second": tokens / seconds,
        "accepted_length": tokens / rounds / first["requests"],
        "mean_context": part["cached"][:-1].mean() / first["requests"],
        "rows": part["rows"][:-1].mean(),
        "round_ms": 1e3 * seconds / rounds,
        "idle_ms": 1e3 * (part["start"][1:] - part["end"][:-1]).mean(),
        "exposed_host_ms": 1e3 * part["exposed"][1:].mean(),
        "host_ms": 1e3 * (last["host"] - first["host"]) / rounds,
        "queued_ms": 1e3 * (last["queued"] - first["queued"]) / rounds,
        "blocking_reads": (last["blocking_reads"] - first["blocking_reads"]) / rounds,
    }


def drafters_figures(forwards: np.ndarray, part: np.ndarray) -> dict[str, float]:
    """For each round of the target's `part`."""
    rounds, (began, ended) = len(part) - 1, part["start"][[0, -1]]
    own = forwards[(began <= forwards["start"]) & (forwards["start"] < ended)]
    return {
        "drafter_steps": len(own) / rounds,
        "drafter_rows": own["rows"].sum() / max(len(own), 1),
        "drafter_busy_ms": 1e3 * (own["end"] - own["start"]).sum() / rounds,
        "drafter_exposed_host_ms": 1e3 * own["exposed"].sum() / rounds,
        "drafter_host_ms": 1e3 * np.diff(own["host"]).sum() / rounds,
        "drafter_queued_ms": 1e3 * np.diff(own["queued"]).sum() / rounds,
    }
