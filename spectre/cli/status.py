"""`spectre status`: what running servers' SPECTRE is doing, and why it is not helping if it is not."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from spectre.bench.endpoint import BenchError, Endpoint, HttpError, statuses_in
from spectre.cli import printable
from spectre.cli.status_table import Answer, tabulate
from spectre.cli.status_text import describe
from spectre.settings import RELEASE

_WATCH_SECONDS = 2.0
_ALONE_SECONDS, _FLEET_SECONDS = 120.0, 10.0  # One server that hangs must not hold up the view of the others.
_MOST_THREADS = 64
_UNREADABLE = f"cannot read that server's status with spectre {RELEASE}; use its own release, or --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Set OPENAI_API_KEY for servers that have --api-key."
    parser.add_argument(
        "urls",
        nargs="*",
        metavar="URL",
        default=["http://127.0.0.1:30000"],
        help="a target or a drafter, or several for a table (default: http://127.0.0.1:30000)",
    )
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="add the controller's figures; for several, in place of the table",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--watch", action="store_true", help="refresh until Ctrl-C")
    output.add_argument(
        "--json",
        action="store_true",
        help="print the server's own status, a list by rank; for several, a map from URL to that or an error",
    )


def _fetch(endpoint: Endpoint, timeout: float) -> Answer:
    try:
        info: Any = endpoint.call("/server_info", timeout=timeout)
    except BenchError as error:
        if not (isinstance(error, HttpError) and error.code == 404):
            return printable(error)
        info = None
    try:
        statuses = statuses_in(info)
    except (TypeError, AttributeError):
        statuses = []
    return statuses or printable(
        f"{endpoint.url} has no SPECTRE role; start it with --spectre-role target or draft, "
        "or if it is a router, give its workers' URLs"
    )


def _survey(endpoints: list[Endpoint]) -> dict[str, Answer]:
    if len(endpoints) == 1:
        return {endpoints[0].url: _fetch(endpoints[0], _ALONE_SECONDS)}
    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        answers = pool.map(lambda endpoint: _fetch(endpoint, _FLEET_SECONDS), endpoints)
        return {endpoint.url: answer for endpoint, answer in zip(endpoints, answers, strict=True)}


def _show(answers: dict[str, Answer], is_fleet: bool, args: argparse.Namespace) -> str:
    if is_fleet and args.json:
        return json.dumps(
            {u: {"error": a} if isinstance(a, str) else a for u, a in answers.items()}, indent=2
        )
    if is_fleet and args.verbose:
        return "\n\n".join(f"{printable(url)}\n{_describe(each, True)}" for url, each in answers.items())
    if is_fleet:
        return tabulate(answers)
    (answer,) = answers.values()
    if isinstance(answer, str):
        raise BenchError(answer)
    text = json.dumps(answer, indent=2) if args.json else _describe(answer, args.verbose)
    if text == _UNREADABLE:
        raise BenchError(text)
    return text


def _describe(answer: Answer, is_verbose: bool) -> str:
    try:
        return answer if isinstance(answer, str) else describe(answer, is_verbose)
    except (KeyError, TypeError, ValueError, AttributeError):
        return _UNREADABLE


def _watch(endpoints: list[Endpoint], args: argparse.Namespace) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                text = _show(_survey(endpoints), len(endpoints) > 1, args)
            except BenchError as error:
                text = str(error)
            if console.is_terminal:
                live.update(Text(text), refresh=True)
            else:
                console.print(f"{text}\n")
            time.sleep(_WATCH_SECONDS)


def run(args: argparse.Namespace) -> int:
    endpoints = [Endpoint.at(url) for url in args.urls]
    if not args.watch:
        answers = _survey(endpoints)
        print(_show(answers, len(endpoints) > 1, args))
        return int(any(isinstance(answer, str) for answer in answers.values()))
    try:
        _watch(endpoints, args)
    except KeyboardInterrupt:
        print()
    return 0
