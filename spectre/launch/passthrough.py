"""Reads SGLang flags that a user gave to one of our commands, and routes each to its server."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from spectre.settings import check_spelling

_DRAFTER_SETTINGS = (
    ("--spectre-draft-priority", "--spectre-no-draft-priority"),
    ("--spectre-max-draft-priority-steps",),
    ("--spectre-take-turns",),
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


class _Collect(argparse.Action):
    """Keeps a flag and its values as words, in the order given."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        getattr(namespace, self.dest).extend([option_string, *values])


def _parser() -> argparse.ArgumentParser:
    # SGLang's own parser would cost an import of torch, so each of ours knows only the flags it needs.
    return argparse.ArgumentParser(add_help=False, allow_abbrev=False)


def _take(words: Sequence[str], flags: set[str]) -> tuple[list[str], list[str]]:
    """The words that belong to `flags`, and the rest."""
    parser = _parser()
    parser.add_argument(*flags, dest="taken", nargs="*", action=_Collect, default=[])
    known, rest = parser.parse_known_args(words)
    return known.taken, rest


def normalize(words: Sequence[str]) -> list[str]:
    """Splits `--flag=value`, which rescues `--config=FILE`: SGLang silently ignores that."""
    if words and not words[0].startswith("--"):
        raise ValueError(f"{words[0]!r} follows no flag; name models with --target and --draft")
    splits = (word.split("=", 1) if word.startswith("--") and "=-" not in word else [word] for word in words)
    words = [part for parts in splits for part in parts]
    for word in (*words, *(f"--{key}" for key in _config_of(words))):
        check_spelling(word)
    return words


def route(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The target's flags and the drafter's."""
    words = normalize(words)
    _, target = _take(words, DRAFTER_FLAGS)
    drafter, _ = _take(words, DRAFTER_FLAGS | SHARED_FLAGS)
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
    parser = _parser()
    parser.add_argument(*names, dest="value", nargs="?")
    if (given := parser.parse_known_args(words)[0].value) is not None:
        return given
    config = _config_of(words)
    for value in (config[name[2:]] for name in names if name[2:] in config):
        return " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return None


def _config_of(words: Sequence[str]) -> dict[Any, Any]:
    parser = _parser()
    parser.add_argument("--config", nargs="?")
    path = parser.parse_known_args(words)[0].config
    config = {} if path is None else yaml.safe_load(Path(path).read_text()) or {}
    if not isinstance(config, dict):
        raise ValueError(f"{path} must map flag names to values")
    return config


def count_of(words: Sequence[str], *names: str, default: int) -> int:
    value = value_of(words, *names)
    if value is not None and not (value.isdigit() and int(value) > 0):
        raise ValueError(f"{names[0]} must be a positive whole number, not {value!r}")
    return default if value is None else int(value)


def rank_count(words: Sequence[str]) -> int:
    tensor = count_of(words, "--tp", "--tp-size", "--tensor-parallel-size", default=1)
    if "--enable-dp-attention" in words or value_of(words, "--enable-dp-attention") == "True":
        return tensor  # Its groups divide these ranks.
    return tensor * replica_count(words)


def replica_count(words: Sequence[str]) -> int:
    return count_of(words, "--dp", "--dp-size", "--data-parallel-size", default=1)
