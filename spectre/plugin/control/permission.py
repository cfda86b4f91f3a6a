"""Who may add a drafter, which sends prompts somewhere new."""

from __future__ import annotations

from collections.abc import Collection

from spectre.link.endpoints import is_loopback
from spectre.link.orders import Order, Refusal
from spectre.settings import Settings, parse_address

# A proxy or a browser on this machine connects from loopback on behalf of someone who may be anywhere.
_RELAYED = {"forwarded", "x-forwarded-for", "x-real-ip", "via", "origin"}
_FIX = "start the target with --admin-api-key or --spectre-keys"


def is_local(peer: str, header_names: Collection[str]) -> bool:
    return is_loopback(peer) and _RELAYED.isdisjoint(name.lower() for name in header_names)


def check_additions(order: Order, settings: Settings, *, is_admin: bool, is_local: bool) -> None:
    """With link keys, only a holder of the drafters' secret can read what is sent, wherever it is."""
    if not order.add_drafters or is_admin or settings.keys:
        return
    if not is_local:
        raise Refusal(
            f"a drafter sees every prompt, so adding one from beyond loopback needs a key: {_FIX}, "
            "or run this on the target's machine"
        )
    # Some proxies leave no trace, so a caller on loopback alone cannot send prompts off the machine.
    for address in order.add_drafters:
        if not (settings.insecure or is_loopback(parse_address(address)[0])):
            raise Refusal(
                f"a drafter sees every prompt, and {address} is beyond loopback: {_FIX}, "
                "or waive them with --spectre-insecure"
            )
