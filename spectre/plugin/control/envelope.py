"""How an order reaches every scheduler: as the one key of SGLang's request to set internal state.

Callers of /set_internal_state can write such a key too, so ours holds a seal that they cannot know.
"""

from __future__ import annotations

import secrets
from typing import Any

import msgspec

from spectre.link.orders import Order, Refusal, read_order

_MARK = "spectre_order "


def make_seal(server_args: Any) -> None:
    """Each process that starts later gets the arguments, and /server_info shows only their fields."""
    # Under DP attention a second process comes by here, and must keep it.
    server_args._spectre_seal = getattr(server_args, "_spectre_seal", None) or secrets.token_hex(16)


def wrap(order: Order, server_args: Any) -> dict[str, int]:
    return {f"{_MARK}{server_args._spectre_seal} {msgspec.json.encode(order).decode()}": 1}


def holds_order(fields: dict[str, Any]) -> bool:
    return any(key.startswith(_MARK) for key in fields)


def unwrap(fields: dict[str, Any], server_args: Any) -> Order:
    given, _, text = next(iter(fields)).removeprefix(_MARK).partition(" ")
    seal = getattr(server_args, "_spectre_seal", None)
    if not (seal and given.isascii() and secrets.compare_digest(given, seal)):
        raise Refusal("an order came through /set_internal_state; use spectre control")
    return read_order(text)
