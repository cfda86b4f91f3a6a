"""A fleet at a glance: a row for each rank of each target, then one for each drafter."""

from typing import Any

from spectre.cli import printable

Answer = list[dict[str, Any]] | str  # each rank's status, or why there is none

_HEADS = {
    "target": ("TARGET", "MODE", "GAIN", "LENGTH", "DRAFTED", "DRAFTERS", "DIAGNOSIS"),
    "draft": ("DRAFTER", "TARGETS", "SEQUENCES", "KV TOKENS", "OWN LOAD", "STATE"),
}


def tabulate(answers: dict[str, Answer]) -> str:
    rows: dict[str, list[tuple[str, ...]]] = {role: [] for role in _HEADS}
    failures = []
    for url, answer in answers.items():
        if isinstance(answer, str):
            failures.append(answer)
            continue
        for rank, status in enumerate(answer):
            name = url.removeprefix("http://") + (f" rank {rank}" if len(answer) > 1 else "")
            try:
                cells = _target(status) if status["role"] == "target" else _drafter(status)
                rows[status["role"]].append((name, *cells))
            except (KeyError, TypeError, ValueError, AttributeError):
                failures.append(
                    printable(f"cannot read the status of {name}; use its own release of spectre")
                )
    blocks = [_align([_HEADS[role], *rows[role]]) for role in _HEADS if rows[role]]
    return "\n\n".join([*blocks, "\n".join(failures)] if failures else blocks)


def _target(status: dict[str, Any]) -> tuple[str, ...]:
    recent, states = status["last_minute"], [drafter["state"] for drafter in status["drafters"]]
    figures = {"gain": "{:.2f}×", "accepted_length": "{:.2f}", "drafted_token_share": "{:.0%}"}
    shown = ("-" if recent[key] is None else form.format(recent[key]) for key, form in figures.items())
    return status["mode"], *shown, f"{states.count('up')} of {len(states)} up", status["diagnosis"]


def _drafter(status: dict[str, Any]) -> tuple[str, ...]:
    limits = status["limits"]
    return (
        str(sum(target["state"] == "up" for target in status["targets"])),
        f"{status['sequences']} of {limits['sequences']}",
        f"{status['kv_tokens']} of {limits['kv_tokens']}",
        f"{status['native_load']:.0%}",
        "leaving" if status["leaving"] else "drained" if status["drained"] else "up",
    )


def _align(rows: list[tuple[str, ...]]) -> str:
    """Never wrapped or cut, so that a row can be searched for."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
