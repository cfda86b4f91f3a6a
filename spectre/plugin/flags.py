"""The `--spectre-*` flags, and how they travel with SGLang's arguments to every process."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import yaml

from spectre.plugin.other_vendor import keep_plugin
from spectre.plugin.required_hooks import require_launch_hooks, require_supported_version
from spectre.repeated_flags import Gather
from spectre.settings import (
    DEFAULT_PRIORITY_STEPS,
    MODES,
    NO_DRAFTERS,
    Settings,
    SettingsError,
    check_spelling,
    flag_of,
)

logger = logging.getLogger(__name__)

ALGORITHM = "SPECTRE"

# For "store_true", SGLang would drop a file's `false`.
_SWITCH = {"nargs": "?", "const": True, "metavar": "BOOL"}
_FLAGS: dict[str, dict[str, Any]] = {
    "role": {"metavar": "{target,draft}", "help": "This server's part in SPECTRE."},
    "zmq_addr": {"metavar": "HOST", "help": f"The drafter's address (default {Settings.zmq_addr})."},
    "zmq_port": {"metavar": "PORT", "help": f"The drafter's port (default {Settings.zmq_port})."},
    "drafters": {
        "metavar": "HOST:PORT",
        "nargs": "+",
        "action": Gather,
        "help": f"Target: several drafters, or {NO_DRAFTERS} to draft only from each request's own text.",
    },
    "keys": {"metavar": "DIR", "help": "This role's folder from `spectre keygen`. Encrypts the link."},
    "insecure": {**_SWITCH, "help": "Link without keys to other users and hosts. Give it to both."},
    "max_batch_size": {
        "metavar": "N",
        "help": f"Most sequences drafted (default {Settings.max_batch_size}).",
    },
    "mode": {"metavar": "{" + ",".join(MODES) + "}", "help": f"Target: default {Settings.mode}."},
    "context_keep": {"metavar": "P", "help": "Target: the share of a long prompt that drafters see."},
    "no_lookup": {**_SWITCH, "help": "Target: no drafts from a request's own text."},
    "no_self_check": {**_SWITCH, "help": "Target: do not check the verify at start-up."},
    "opt_in": {**_SWITCH, "help": "Target: only requests that opt in reach a drafter."},
    "draft_priority": {**_SWITCH, "help": "Drafter: draft work goes first (the default)."},
    "no_draft_priority": {**_SWITCH, "help": "Drafter: alternate with the server's own batches."},
    "max_draft_priority_steps": {
        "metavar": "K",
        "help": f"Drafter: most draft steps in a row (0 means the default, {DEFAULT_PRIORITY_STEPS}).",
    },
    "take_turns": {**_SWITCH, "help": "Drafter: never run draft rows in the server's own batches."},
    "kv_share": {"metavar": "SHARE", "help": f"Drafter: most of its KV lent (default {Settings.kv_share})."},
}
# Converted here because argparse would bury its one line under SGLang's whole usage text.
_NUMBERS = {
    "zmq_port": int,
    "max_batch_size": int,
    "max_draft_priority_steps": int,
    "context_keep": float,
    "kv_share": float,
}
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
# An earlier use of these is not simply replaced by a later one.
_COMBINING = ({flag_of("drafters")}, {flag_of("draft_priority"), flag_of("no_draft_priority")})
_ONE_SIDED = {
    "target": ("drafters", "mode", "context_keep", "no_lookup", "no_self_check", "opt_in"),
    "draft": ("draft_priority", "max_draft_priority_steps", "take_turns", "kv_share"),
}


def add_flags(_result: None, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> None:
    group = parser.add_argument_group("SPECTRE")
    for name, options in _FLAGS.items():
        checked = {"type": _checked_role} if name == "role" else {}
        group.add_argument(flag_of(name), default=None, **options, **checked)  # type: ignore[arg-type]
    usual = parser.error

    def error(message: str) -> NoReturn:
        """argparse would bury a mistake in one of our flags under SGLang's whole usage text."""
        with stopping_on_error(True):
            if message.startswith(("unrecognized arguments", "ambiguous option")):
                for word in message.split():
                    check_spelling(word)
            elif message.startswith(f"argument {flag_of('')}"):
                raise SettingsError(message)
        usual(message)

    parser.error = error  # type: ignore[method-assign]


def prefer_command_line(merged: list[str], _merger: Any, cli_args: list[str]) -> list[str]:
    """SGLang overrides a --config file by putting its words first, which would add to its drafters."""
    typed = {word.partition("=")[0] for word in cli_args}
    replaced = {flag for flags in _COMBINING if flags & typed for flag in flags}
    from_file = len(merged) - len(cli_args) + 2  # "--config FILE" is gone.
    if "--config" in cli_args:
        _check_filled(Path(cli_args[cli_args.index("--config") + 1]), typed)
    kept, flag = [], ""
    for word in merged[:from_file]:
        flag = word if word.startswith("--") else flag
        if flag not in replaced:
            kept.append(word)
    return kept + merged[from_file:]


def _check_filled(config: Path, typed: set[str]) -> None:
    """SGLang passes a key with no value on as "None", which would mean no drafters."""
    with stopping_on_error(True):
        for key, value in (yaml.safe_load(config.read_text()) or {}).items():
            for name in _FLAGS if value is None and f"--{key}" not in typed else ():
                if flag_of(name) == f"--{key}":
                    _filled(name, "")


def read_flags(server_args: Any, _cls: type, args: argparse.Namespace, *rest: Any, **kwargs: Any) -> None:
    from spectre.plugin.validation import check_http_port

    with stopping_on_error(True):
        given = _converted({name: getattr(args, f"spectre_{name}", None) for name in _FLAGS})
        if given.pop("no_draft_priority", False):
            if given.get("draft_priority"):
                raise SettingsError(
                    "--spectre-draft-priority contradicts --spectre-no-draft-priority; drop one"
                )
            given["draft_priority"] = False
        if _attach(server_args, given):
            server_args._spectre_from_cli = True
            check_http_port(server_args)


def build_server_args(given: Mapping[str, Any], sglang_args: Mapping[str, Any]) -> Any:
    from spectre.host import ServerArgs, load_plugins

    keep_plugin()  # The program may have set SGLANG_PLATFORM after Python started.
    load_plugins()
    server_args = ServerArgs(**sglang_args)
    _attach(
        server_args, _converted({field.name: given[field.name] for field in dataclasses.fields(Settings)})
    )
    return server_args


def settings_of(server_args: Any) -> Settings | None:
    settings = getattr(server_args, "_spectre", None)
    if settings is None and _names_our_algorithm(server_args):
        return Settings("target")
    return settings


@contextlib.contextmanager
def stopping_on_error(from_cli: bool) -> Iterator[None]:
    """On the command line a wrong setting ends the process with one line. In Python it stays an exception."""
    try:
        yield
    except SettingsError as error:
        if from_cli:
            raise SystemExit(f"SPECTRE: {error}") from None
        raise


def _checked_role(role: str) -> str:
    """Checks the hooks while parsing, since without `read_flags` the role would be dropped in silence."""
    with stopping_on_error(True):
        require_launch_hooks()
    return role


def _names_our_algorithm(server_args: Any) -> bool:
    return (getattr(server_args, "speculative_algorithm", None) or "").upper() == ALGORITHM


def _attach(server_args: Any, given: dict[str, Any]) -> bool:
    """Returns whether the server has a role."""
    from spectre.plugin.validation import check_given

    if "role" not in given and _names_our_algorithm(server_args):
        given["role"] = "target"
    if "role" not in given:
        if used := [name for name, value in given.items() if value is not False]:
            raise SettingsError(
                f"{flag_of(used[0])} needs --speculative-algorithm SPECTRE or --spectre-role draft"
            )
        return False
    require_supported_version()
    settings = Settings(**given)
    for role, names in _ONE_SIDED.items():
        for name in given.keys() & names if role != settings.role else ():
            logger.warning("SPECTRE ignores %s: it is for the %s role", flag_of(name), role)
    if settings.role == "target" and not (settings.drafter_addresses or settings.has_lookup):
        logger.warning(
            "SPECTRE will draft nothing until `spectre control --add-drafter`: --spectre-drafters none "
            "leaves only lookup, which %s switches off",
            flag_of("no_lookup") if settings.no_lookup else f"--spectre-mode {settings.mode}",
        )
    check_given(server_args, settings)
    server_args.speculative_algorithm = ALGORITHM if settings.role == "target" else None
    if settings.role == "draft":
        server_args.speculative_num_draft_tokens = server_args.speculative_num_steps = None
        # A rollback may reach KV that has left a sliding window, so every layer keeps it all.
        server_args.disable_hybrid_swa_memory = True
        # SGLang would choose the same, but fails to for the pools of draft/window_pool.py.
        server_args.disaggregation_decode_retraction_backup = "cpu_tensor"
    server_args._spectre = settings
    return True


def _converted(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _convert(name, value) for name, value in flags.items() if value is not None}


def _convert(name: str, value: Any) -> Any:
    if name == "drafters":
        return _addresses([value] if isinstance(value, str) else list(value))
    text = _filled(name, str(value))
    if name in _NUMBERS:
        return _number(name, value)
    if _SWITCH.items() <= _FLAGS[name].items():
        if text.lower() not in _TRUTHS:
            raise SettingsError(f"{flag_of(name)} must be true or false, not {value!r}")
        return _TRUTHS[text.lower()]
    if name == "keys":
        return os.path.expanduser(text)
    return text.lower() if name in ("role", "mode") else text


def _filled(name: str, text: str) -> str:
    """Catches an unset shell variable."""
    if not text.strip():
        raise SettingsError(f"{flag_of(name)} is empty; give it a value, or leave it out")
    return text.strip()


def _addresses(lists: list[Any]) -> tuple[str, ...]:
    if not lists:
        return ()
    text = " ".join(map(str, lists)).replace(",", " ")
    words = _filled("drafters", text).split()
    return tuple(dict.fromkeys(NO_DRAFTERS if word.lower() == NO_DRAFTERS else word for word in words))


def _number(name: str, value: Any) -> Any:
    try:
        return _NUMBERS[name](value)
    except ValueError:
        kind = "a whole number" if _NUMBERS[name] is int else "a number"
        raise SettingsError(f"{flag_of(name)} must be {kind}, not {value!r}") from None
