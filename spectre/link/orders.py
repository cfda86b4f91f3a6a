"""What an operator may tell a running server. `spectre control` sends an order, and every rank obeys it."""

from __future__ import annotations

import msgspec

from spectre.settings import MODES, SettingsError, parse_address

PATH = "/spectre/control"
MAX_ORDER_BYTES = 2**16
_LONGEST_ADDRESS = 260  # A host name's 253 characters, and a port.


class Refusal(Exception):
    """Nothing was changed. The message is one line, with cause and fix."""


class Order(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    speculation: bool | None = None
    mode: str | None = None
    add_drafters: tuple[str, ...] = ()
    remove_drafters: tuple[str, ...] = ()
    drain: bool | None = None  # False resumes.

    @property
    def role(self) -> str:
        return "target" if self.drain is None else "draft"

    def check(self) -> None:
        """All that can be told without a server."""
        is_for_target = msgspec.structs.replace(self, drain=None) != Order()
        if not is_for_target and self.drain is None:
            raise Refusal(
                "nothing to change; give --speculation, --mode, --add-drafter, --remove-drafter, "
                "--drain or --resume"
            )
        if is_for_target and self.drain is not None:
            raise Refusal(
                "--drain and --resume are for a drafter, and the other flags for a target; drop one"
            )
        if self.mode is not None and self.mode not in MODES:
            raise Refusal(f"--mode must be one of {', '.join(MODES)}, not {self.mode[:40]!r}")
        for address in (*self.add_drafters, *self.remove_drafters):
            if not _is_address(address):
                raise Refusal(
                    f"a drafter's address is HOST:PORT, such as 127.0.0.1:30009, not {address[:80]!r}"
                )


def read_order(text: bytes | str) -> Order:
    try:
        order = msgspec.json.decode(text, type=Order)
    except (msgspec.MsgspecError, ValueError) as error:
        raise Refusal(
            f"cannot read the order ({str(error)[:120]!r}); use the server's own release of spectre control"
        ) from None
    order.check()
    return order


def _is_address(text: str) -> bool:
    """It will be written to logs and metrics, so it may hold nothing that a terminal acts on."""
    if not (text.isascii() and text.isprintable() and len(text) <= _LONGEST_ADDRESS):
        return False
    try:
        parse_address(text)
    except SettingsError:
        return False
    return True
