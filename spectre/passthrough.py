"""Reads SGLang flags that a user gave to one of our commands, and routes each to its server."""

from collections.abc import Sequence
from pathlib import Path

import yaml

_DRAFTER_SETTINGS = (
    ("--spectre-draft-priority", "--spectre-no-draft-priority"),
    ("--spectre-max-draft-priority-steps",),
    ("--spectre-kv-share",),
)
DRAFTER_FLAGS = {flag for flags in _DRAFTER_SETTINGS for flag in flags}
SHARED_FLAGS = {
    "--spectre-zmq-addr",
    "--spectre-zmq-port",
    "--spectre-keys",
    "--spectre-insecure",
    "--spectre-max-batch-size",
    "--device",
}


def _group(words: Sequence[str]) -> list[list[str]]:
    """One list per flag: its name, then its values."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            # Splitting also rescues `--config=FILE`, which SGLang silently ignores.
            groups.append(word.split("=", 1) if "=-" not in word else [word])
        elif groups:
            groups[-1].append(word)
        else:
            raise ValueError(f"{word!r} follows no flag; name models with --target and --draft")
    return groups


def normalize(words: Sequence[str]) -> list[str]:
    return [word for group in _group(words) for word in group]


def route(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The target's flags and the drafter's."""
    target: list[str] = []
    drafter: list[str] = []
    for group in _group(words):
        if group[0] not in DRAFTER_FLAGS:
            target += group
        if group[0] in DRAFTER_FLAGS | SHARED_FLAGS:
            drafter += group
    return target, drafter


def drafters_part_of_config(target: Sequence[str], drafter: Sequence[str]) -> list[str]:
    """The settings in the target's `--config` that only a drafter uses, and that it was not given."""
    words = []
    for flags in _DRAFTER_SETTINGS:
        if not set(flags) & set(drafter) and value_of(drafter, *flags) is None:
            for flag in flags:
                words += [] if (value := value_of(target, flag)) is None else [flag, value]
    return words


def value_of(words: Sequence[str], *names: str) -> str | None:
    """What SGLang will take for a flag: the last use of any of its names, else its `--config` entry."""
    groups = [group for group in _group(words) if len(group) > 1]
    for name, value, *_ in reversed(groups):
        if name in names:
            return value
    for name, path, *_ in groups:
        if name == "--config":
            config = yaml.safe_load(Path(path).read_text()) or {}
            if not isinstance(config, dict):
                raise ValueError(f"{path} must map flag names to values")
            return next((str(config[name[2:]]) for name in names if name[2:] in config), None)
    return None


def count_of(words: Sequence[str], *names: str, default: int) -> int:
    value = value_of(words, *names)
    if value is not None and not (value.isdigit() and int(value) > 0):
        raise ValueError(f"{names[0]} must be a positive whole number, not {value!r}")
    return default if value is None else int(value)


def rank_count(words: Sequence[str]) -> int:
    tensor = count_of(words, "--tp", "--tp-size", "--tensor-parallel-size", default=1)
    return tensor * count_of(words, "--dp", "--dp-size", "--data-parallel-size", default=1)
