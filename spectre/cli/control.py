"""`spectre control`: changes a running target or drafter, on every rank."""

import argparse
import contextlib
import json
from collections import Counter
from dataclasses import replace

import msgspec

from spectre.bench.endpoint import Endpoint, HttpError, NoAnswer
from spectre.cli import printable
from spectre.link.orders import PATH, Order, Refusal
from spectre.settings import MODES

_TIMEOUT_SECONDS = 60.0  # A scheduler reads commands between forwards, and a prefill may be long.
_NO_ROUTE = (
    "it takes no admin commands: it has no SPECTRE role, has several tokenizer workers, or is a router; "
    "give the URL of the target or drafter itself"
)
_BY_CODE = {
    401: "the key is missing or wrong; pass --admin-api-key with the server's own, or with its --api-key if "
    "it has no admin key",
    404: _NO_ROUTE,
    405: _NO_ROUTE,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A change lasts until the server restarts. `spectre status URL` shows it."
    parser.add_argument("url", metavar="URL", help="a target or a drafter")
    parser.add_argument(
        "--admin-api-key",
        metavar="KEY",
        help="the server's own, if it has one (default: $SGLANG_ADMIN_API_KEY, or else $OPENAI_API_KEY)",
    )
    target = parser.add_argument_group("for a target")
    target.add_argument("--speculation", choices=("on", "off"), help="off decodes plainly, with no drafts")
    target.add_argument("--mode", choices=MODES, help="as --spectre-mode")
    for flag, summary in (("--add-drafter", "a drafter's link"), ("--remove-drafter", "as it was added")):
        target.add_argument(
            flag, action="append", default=[], metavar="HOST:PORT", help=f"{summary}; may be repeated"
        )
    drafter = parser.add_argument_group("for a drafter").add_mutually_exclusive_group()
    drafter.add_argument("--drain", action="store_true", help="stop drafting, and serve only its own users")
    drafter.add_argument("--resume", action="store_true", help="draft again")


def _reason_for(error: HttpError) -> object:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return _BY_CODE.get(error.code) or json.loads(error.text)["error"]
    return f"HTTP {error.code}"


def run(args: argparse.Namespace) -> int:
    command = Order(
        speculation=None if args.speculation is None else args.speculation == "on",
        mode=args.mode,
        add_drafters=tuple(args.add_drafter),
        remove_drafters=tuple(args.remove_drafter),
        drain=args.drain if args.drain or args.resume else None,
    )
    command.check()
    endpoint = replace(Endpoint.at(args.url), admin_key=args.admin_api_key).as_admin()
    try:
        answer = endpoint.call(PATH, msgspec.to_builtins(command), _TIMEOUT_SECONDS)
    except HttpError as error:
        raise Refusal(f"{endpoint.url} refused: {printable(_reason_for(error))}") from None
    except NoAnswer as error:
        raise Refusal(f"{printable(error)}; spectre status shows whether the change was made") from None
    if not (isinstance(answer, dict) and isinstance(ranks := answer.get("ranks"), list)):
        raise Refusal(f"{endpoint.url} refused: {_NO_ROUTE}")
    for outcome, count in Counter(map(printable, ranks)).items():
        where = f" ({count} of {len(ranks)} ranks)" if len(ranks) > 1 else ""
        print(f"{endpoint.url}{where}: {outcome}")
    return 0
