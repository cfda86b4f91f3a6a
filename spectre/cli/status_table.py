"""A fleet at a glance: a row for each rank of each target, then one for each drafter, then the faults."""

from collections import Counter
from typing import Any

from spectre.cli import printable
from spectre.cli.status_text import describe_unusable, plural

Answer = list[dict[str, Any]] | str  # each rank's status, or why there is none

_HEADS = {
    "target": ("TARGET", "MODE", "GAIN", "LENGTH", "DRAFTED", "DRAFTERS", "DIAGNOSIS"),
    "draft": ("DRAFTER", "TARGETS", "SEQUENCES", "KV TOKENS", "OWN LOAD", "STATE"),
}


def tabulate(answers: dict[str, Answer]) -> str:
    rows: dict[str, list[tuple[str, ...]]] = {role: [] for role in _HEADS}
    failures: list[str] = []
    faults: list[str] = []
    for url, answer in answers.items():
        if isinstance(answer, str):
            failures.append(answer)
            continue
        for rank, status in enumerate(answer):
            name = url.removeprefix("http://") + (f" rank {rank}" if len(answer) > 1 else "")
            try:
                cells = _target(status) if status["role"] == "target" else _drafter(status)
                faults += map(printable, _faults(name, status))
                rows[status["role"]].append((name, *cells))
            except (KeyError, TypeError, ValueError, AttributeError):
                failures.append(
                    printable(f"cannot read the status of {name}; use its own release of spectre")
                )
    blocks = [_align([_HEADS[role], *rows[role]]) for role in _HEADS if rows[role]]
    return "\n\n".join(filter(None, [*blocks, "\n".join(dict.fromkeys(faults)), "\n".join(failures)]))


def _faults(name: str, status: dict[str, Any]) -> list[str]:
    if status["role"] == "target":
        return [describe_unusable(drafter) for drafter in status["drafters"] if drafter["state"] != "up"]
    return [f"{name} refuses a target: {each['reason']}" for each in status["targets"] if each["reason"]]


def _target(status: dict[str, Any]) -> tuple[str, ...]:
    recent, states = status["last_minute"], [drafter["state"] for drafter in status["drafters"]]
    figures = {"gain": "{:.2f}×", "accepted_length": "{:.2f}", "drafted_token_share": "{:.0%}"}
    shown = ("-" if recent[key] is None else form.format(recent[key]) for key, form in figures.items())
    others = [f"{count} {state}" for state, count in Counter(states).items() if state != "up"]
    drafters = ", ".join([f"{states.count('up')} of {len(states)} up", *others]) if states else "none"
    return status["mode"], *shown, drafters, status["diagnosis"]


def _drafter(status: dict[str, Any]) -> tuple[str, ...]:
    limits = status["limits"]
    return (
        str(sum(target["state"] == "up" for target in status["targets"])),
        f"{status['sequences']} of {limits['sequences']}",
        f"{status['kv_tokens']} of {limits['kv_tokens']}",
        f"{status['native_load']:.0%}",
        _state_of(status),
    )


def _state_of(drafter: dict[str, Any]) -> str:
    if drafter["leaving"] or drafter["drained"]:
        return "leaving" if drafter["leaving"] else "drained"
    if reasons := [target["reason"].partition(";")[0] for target in drafter["targets"] if target["reason"]]:
        return f"refuses {plural(len(reasons), 'target')}: {reasons[0]}"
    if not drafter["targets"] and (failures := drafter["link"]["auth_failures"]):
        return f"no target: {plural(failures, 'connection')} had no key or a wrong one"
    return "up"


def _align(rows: list[tuple[str, ...]]) -> str:
    """Never wrapped or cut, so that a row can be searched for."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
