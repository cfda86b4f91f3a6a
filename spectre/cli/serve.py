"""`spectre serve`: a target and its drafter on this machine."""

import argparse
import json
import shlex
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from spectre.launch import DEFAULT_DRAFT, DEFAULT_TARGET, machine, passthrough
from spectre.launch.passthrough import count_of, value_of
from spectre.launch.servers import (
    POLL_SECONDS,
    LaunchError,
    Server,
    ServerSpec,
    check_ports,
    sglang_spec,
    start_servers,
    stop_servers,
)
from spectre.repeated_flags import JoinWords
from spectre.settings import NO_DRAFTERS

SMALLER_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_PORT = 30000
DEFAULT_LINK_PORT = 30009
PLAIN_PROGRESS_SECONDS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Any other flag, such as --port, --tp or --spectre-mode, goes to the target's SGLang server. "
        "The drafter's own --spectre-* flags go to the drafter, and the link's to both. "
        f"With --spectre-drafters {NO_DRAFTERS}, only the target starts."
    )
    parser.add_argument("--target", metavar="MODEL", help=f"the large model (default: {DEFAULT_TARGET})")
    parser.add_argument("--draft", metavar="MODEL", help=f"the small model (default: {DEFAULT_DRAFT})")
    parser.add_argument("--draft-port", type=int, help="the drafter's HTTP port (default: the target's + 1)")
    parser.add_argument(
        "--draft-args", action=JoinWords, default="", metavar='"FLAGS"', help="SGLang flags for the drafter"
    )
    parser.add_argument("--log-dir", type=Path, help="where server logs go (default: a temporary folder)")
    parser.add_argument("--skip-memory-check", action="store_true", help="start even if memory looks short")
    parser.set_defaults(passthrough=[])


def plan(args: argparse.Namespace) -> list[ServerSpec]:
    """The target, and then its drafter if it is to have one."""
    target_flags, draft_flags = passthrough.route(args.passthrough)
    draft_flags += passthrough.normalize(shlex.split(args.draft_args))
    draft_flags += passthrough.drafters_part_of_config(target_flags, draft_flags)
    target_model = args.target or value_of(target_flags, "--model-path", "--model") or DEFAULT_TARGET
    draft_model = args.draft or value_of(draft_flags, "--model-path", "--model") or DEFAULT_DRAFT
    port = count_of(target_flags, "--port", default=DEFAULT_PORT)
    draft_port = args.draft_port or count_of(draft_flags, "--port", default=port + 1)
    link_port = count_of(draft_flags, "--spectre-zmq-port", default=DEFAULT_LINK_PORT)
    link_port = count_of(target_flags, "--spectre-zmq-port", default=link_port)
    link = ["--spectre-zmq-port", str(link_port)]

    gpus = () if value_of(target_flags, "--device") == "cpu" else machine.visible_gpus()
    ranks = passthrough.rank_count(target_flags)
    draft_ranks = passthrough.rank_count(draft_flags)
    target_place, draft_place = machine.place_pair(gpus, machine.usable_cores(), ranks, draft_ranks)
    if is_alone := (value_of(target_flags, "--spectre-drafters") or "").strip(" ,").lower() == NO_DRAFTERS:
        if args.draft or args.draft_port or args.draft_args:
            raise LaunchError(
                f"--spectre-drafters {NO_DRAFTERS} starts no drafter; drop it, or the --draft flags"
            )
        target_place = machine.place_alone(gpus, machine.usable_cores(), ranks)
    if not gpus and not args.skip_memory_check:
        _check_memory([target_model] if is_alone else [target_model, draft_model])
    target = sglang_spec(
        "target",
        target_model,
        port,
        target_place,
        ["--speculative-algorithm", "SPECTRE", *link, *target_flags],
        host=value_of(target_flags, "--host") or "127.0.0.1",
    )
    drafter = sglang_spec(
        "drafter",
        draft_model,
        draft_port,
        draft_place,
        ["--spectre-role", "draft", *link, *draft_flags],
        host=value_of(draft_flags, "--host") or "127.0.0.1",
        other_ports=tuple(range(link_port, link_port + passthrough.replica_count(draft_flags))),
    )
    return [target] if is_alone else [target, drafter]


def _check_memory(models: list[str]) -> None:
    others = [("--target", SMALLER_TARGET), ("--draft", DEFAULT_DRAFT)][: len(models)]
    needed = sum(map(machine.cpu_server_bytes, models))
    smaller = sum(machine.cpu_server_bytes(model) for _, model in others)
    available = machine.available_memory_bytes()
    if needed <= available:
        return
    advice = "free some"
    if smaller < needed:
        advice = f"try {' '.join(map(' '.join, others))} ({smaller / machine.GB:.0f} GB)"
    raise LaunchError(
        f"this {'pair' if models[1:] else 'target'} needs about {needed / machine.GB:.0f} GB of memory and "
        f"{available / machine.GB:.0f} GB is available; {advice}, or pass --skip-memory-check"
    )


def _model_of(spec: ServerSpec) -> str:
    return value_of(spec.command[3:], "--model-path", "--model") or ""


def _start(specs: Sequence[ServerSpec], log_folder: Path, console: Console) -> list[Server]:
    began = last_printed = time.monotonic()
    with console.status("Starting") as status:

        def show(waiting: Sequence[Server]) -> None:
            nonlocal last_printed
            now = time.monotonic()
            lines = [f"Starting, {now - began:.0f} s so far"]
            for server in waiting:
                latest = (server.log_tail(2048) or ["importing SGLang"])[-1]
                lines.append(f"  {server.spec.name}: {latest}"[: console.width - 1])
            status.update(Text("\n".join(lines)))
            if not console.is_terminal and now - last_printed > PLAIN_PROGRESS_SECONDS:
                last_printed = now
                console.print("\n".join(lines))

        return start_servers(specs, log_folder, show)


def _example_request(target: ServerSpec) -> str:
    flags = target.command[3:]
    body = {
        "model": value_of(flags, "--served-model-name") or _model_of(target),
        "messages": [{"role": "user", "content": "Why is the sky blue?"}],
        "max_tokens": 64,
    }
    key = ' -H "Authorization: Bearer $OPENAI_API_KEY"' if value_of(flags, "--api-key") else ""
    return (
        f"  curl {target.url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}"
    )


def _supervise(target: Server, drafters: list[Server], console: Console) -> None:
    while target.is_running():
        if drafters and not drafters[0].is_running():
            stop_servers([drafter := drafters.pop()])
            console.print(f"The drafter stopped: {drafter.cause_of_exit()}")
            console.print("The target keeps serving, without drafts.")
        time.sleep(POLL_SECONDS)
    raise LaunchError(f"the target stopped: {target.cause_of_exit()}")


def run(args: argparse.Namespace) -> int:
    specs = plan(args)
    check_ports(specs)
    console = Console(markup=False, highlight=False, soft_wrap=True)
    log_folder = args.log_dir or Path(tempfile.mkdtemp(prefix="spectre-serve-"))
    for spec in specs:
        console.print(f"{spec.name:<8}{_model_of(spec)} on {spec.placement}, at {spec.url}")
    if specs[1:] and specs[0].placement.devices & specs[1].placement.devices:
        console.print(f"No device is free for the drafter, so the two share {specs[1].placement}.")
        if specs[1].placement.gpus:
            console.print("They divide its memory; set --mem-fraction-static to move the line.")
    console.print(f"Logs are in {log_folder}. A start takes a few minutes, plus any download.")
    target, *drafters = servers = _start(specs, log_folder, console)
    try:
        which = "both servers" if drafters else "the server"
        console.print(f"Ready. Ctrl-C stops {which}. Try:\n\n{_example_request(target.spec)}\n")
        _supervise(target, drafters, console)
    except KeyboardInterrupt:
        console.print("Stopping.")
    finally:
        stop_servers(servers)
    return 0
