"""`spectre control`: changes a running target or drafter, on every rank."""

import argparse
import http.client
import json
import urllib.error
import urllib.request
from dataclasses import replace
from typing import Any

import msgspec

from spectre.bench.endpoint import Endpoint
from spectre.cli.terminal import printable
from spectre.link.orders import PATH, Order, Refusal
from spectre.settings import MODES

_TIMEOUT_SECONDS = 60.0  # A scheduler reads orders between forwards, and a prefill may be long.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_NO_ROUTE = (
    "it takes no orders: it has no SPECTRE role, has several tokenizer workers, or is a router; "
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


def _order_of(args: argparse.Namespace) -> Order:
    return Order(
        speculation=None if args.speculation is None else args.speculation == "on",
        mode=args.mode,
        add_drafters=tuple(args.add_drafter),
        remove_drafters=tuple(args.remove_drafter),
        drain=args.drain if args.drain or args.resume else None,
    )


def _post(url: str, key: str | None, order: Order) -> tuple[int, bytes]:
    request = urllib.request.Request(
        url + PATH, msgspec.json.encode(order), {"Content-Type": "application/json"}
    )
    if key:
        if not (key.isascii() and key.isprintable()):
            raise Refusal("the key holds a line break or another character that HTTP cannot carry")
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with _DIRECT.open(request, timeout=_TIMEOUT_SECONDS) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()
    except urllib.error.URLError as error:
        raise Refusal(f"cannot reach {url}: {error.reason}") from None
    except (OSError, http.client.HTTPException) as error:
        raise Refusal(
            f"{url} gave no answer ({printable(error)}); spectre status shows whether the change was made"
        ) from None


def _field(body: bytes, name: str) -> Any:
    try:
        return json.loads(body)[name]
    except (ValueError, KeyError, TypeError):
        return None


def run(args: argparse.Namespace) -> int:
    order, endpoint = _order_of(args), Endpoint.at(args.url)
    order.check()
    key = replace(endpoint, admin_key=args.admin_api_key).as_admin().api_key
    code, body = _post(endpoint.url, key, order)
    if code != 200:
        reason = _BY_CODE.get(code) or _field(body, "error") or f"HTTP {code}"
        raise Refusal(f"{endpoint.url} refused: {printable(reason)}")
    if not isinstance(ranks := _field(body, "ranks"), list):
        raise Refusal(f"{endpoint.url} refused: {_NO_ROUTE}")
    for outcome in dict.fromkeys(map(printable, ranks)):
        count = sum(printable(other) == outcome for other in ranks)
        where = f" ({count} of {len(ranks)} ranks)" if len(ranks) > 1 else ""
        print(f"{endpoint.url}{where}: {outcome}")
    return 0
