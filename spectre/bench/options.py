"""The flags that say what to launch, shared by `spectre bench` and the experiments."""

import argparse
import contextlib
import functools
import math
import re
import shlex
import tempfile
from pathlib import Path
from typing import Any

from spectre.bench.fleet import LaunchedFleet
from spectre.bench.systems import Setup
from spectre.launch import DEFAULT_DRAFT, DEFAULT_TARGET, machine, passthrough
from spectre.repeated_flags import JoinWords

_SECRET_FLAGS = ("--api-key", "--admin-api-key")


def positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def non_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("launched systems").add_argument
    add_flags = functools.partial(add, action=JoinWords, default="", metavar='"FLAGS"')
    add("--target", metavar="MODEL", help="the large model")
    add("--draft", metavar="MODEL", help="the small model")
    add_flags("--target-args", help="SGLang flags for every large-model server")
    add_flags("--draft-args", help="SGLang flags for the drafter")
    add_flags("--spectre-args", help="flags for the SPECTRE target alone")
    add("--eagle3-model", metavar="MODEL", help="the EAGLE3 head for the target")
    add("--llama-server", metavar="PATH", help="llama.cpp's server, built for this machine")
    add("--llama-target", metavar="GGUF", help="the large model for llama.cpp")
    add("--llama-draft", metavar="GGUF", help="the small model for llama.cpp")
    add_flags("--llama-args", help="further flags for llama-server")
    add("--port", type=positive_int, default=Setup.port, help="the first of ten ports (default: %(default)s)")
    add("--one-at-a-time", action="store_true", help="on a CPU, save memory by measuring plain apart")
    add("--log-dir", type=Path, help="where server logs go (default: a temporary folder)")


def setup_from(args: argparse.Namespace, max_running_requests: int) -> Setup:
    def split(text: str) -> tuple[str, ...]:
        return tuple(passthrough.normalize(shlex.split(text)))

    target_flags = split(args.target_args)
    return Setup(
        target=args.target or DEFAULT_TARGET,
        draft=args.draft or DEFAULT_DRAFT,
        gpus=() if passthrough.value_of(target_flags, "--device") == "cpu" else machine.visible_gpus(),
        cores=machine.usable_cores(),
        max_running_requests=max_running_requests,
        target_flags=target_flags,
        draft_flags=split(args.draft_args),
        spectre_flags=split(args.spectre_args),
        llama_flags=tuple(shlex.split(args.llama_args)),
        **{
            n: getattr(args, n)
            for n in ("port", "eagle3_model", "llama_server", "llama_target", "llama_draft")
        },
    )


def fleet_from(args: argparse.Namespace, setup: Setup) -> LaunchedFleet:
    log_folder = args.log_dir or Path(tempfile.mkdtemp(prefix="spectre-bench-"))
    return LaunchedFleet(setup, log_folder, keep_plain_up=not args.one_at_a_time)


def _hide_secret(previous: str, word: str) -> str:
    word = re.sub(f"(?s)^({'|'.join(_SECRET_FLAGS)})=.*", r"\1=hidden", word)
    return "hidden" if previous in _SECRET_FLAGS else word


def describe(setup: Setup) -> dict[str, Any]:
    """What results record, and what a resumed sweep must share with the saved one."""

    def shown(flags: tuple[str, ...]) -> str:
        return shlex.join(map(_hide_secret, ("", *flags), flags))

    target_place, draft_place = setup.placements()
    return {
        "target": setup.target,
        "draft": setup.draft,
        "target_devices": str(target_place),
        "draft_devices": str(draft_place),
        "max_running_requests": setup.max_running_requests,
        "target_args": shown(setup.target_flags),
        "draft_args": shown(setup.draft_flags),
        "spectre_args": shown(setup.spectre_flags),
    }
