"""Who may add a drafter, which sends prompts somewhere new."""

from __future__ import annotations

from collections.abc import Collection

from spectre.link.endpoints import is_loopback, is_same_user_only
from spectre.link.orders import Order, Refusal
from spectre.settings import Settings, parse_address

# A proxy or a browser on this machine connects from loopback on behalf of someone who may be anywhere.
_RELAYED = {"forwarded", "x-forwarded-for", "x-real-ip", "via", "origin"}


def is_local(peer: str, header_names: Collection[str]) -> bool:
    return is_loopback(peer) and _RELAYED.isdisjoint(name.lower() for name in header_names)


def check_additions(order: Order, settings: Settings, *, is_admin: bool, is_local: bool) -> None:
    """Unless that is waived, the link itself admits only this user's drafter or one with the key."""
    for address in order.add_drafters if is_same_user_only(settings) else ():
        if not is_loopback(parse_address(address)[0]):
            raise Refusal(
                f"a drafter sees every prompt, and {address} is beyond loopback: start both sides with "
                "--spectre-keys, or waive them with --spectre-insecure"
            )
    if order.add_drafters and not (is_admin or is_local or settings.keys):
        raise Refusal(
            "a drafter sees every prompt, so adding one from beyond loopback needs a key: start the target "
            "with --admin-api-key or --spectre-keys, or run this on the target's machine"
        )
