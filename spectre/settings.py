"""SPECTRE's own settings, checked once at start-up."""

from __future__ import annotations

import difflib
import ipaddress
import re
from dataclasses import dataclass, fields

RELEASE = "0.2.0"

MODES = ("serial", "ordinary", "parallel", "hybrid", "auto")
ROLES = ("target", "draft")
NO_DRAFTERS = "none"

# SGLang's routers forward only the headers that begin like this one.
CONSENT_HEADER = "X-Request-Id-Spectre"

MAX_WIDTH = 16  # of a verify of chains
MAX_TREE_WIDTH = 64
MAX_BATCH_SIZE = 4096
DEFAULT_PRIORITY_STEPS = 10


class SettingsError(ValueError):
    """A setting that SPECTRE cannot run with. The message names the cause and the fix."""


def _is_host(text: str) -> bool:
    if ":" not in text:
        return re.fullmatch(r"[^\s/,;]+", text) is not None
    try:
        ipaddress.IPv6Address(text.strip("[]"))
    except ValueError:
        return False
    return True


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not _is_host(host) or not port.isdecimal() or not 0 < int(port) < 65536:
        raise SettingsError(
            f"--spectre-drafters takes HOST:PORT, such as 127.0.0.1:30009, or {NO_DRAFTERS}, not {text!r}"
        )
    return host.strip("[]"), int(port)


@dataclass(frozen=True)
class Settings:
    role: str
    zmq_addr: str = "127.0.0.1"
    zmq_port: int = 30009
    drafters: tuple[str, ...] = ()
    keys: str | None = None
    insecure: bool = False
    max_batch_size: int = 256
    mode: str = "auto"
    context_keep: float | None = None
    no_lookup: bool = False
    no_self_check: bool = False
    opt_in: bool = False
    draft_priority: bool = True
    max_draft_priority_steps: int = DEFAULT_PRIORITY_STEPS
    take_turns: bool = False
    kv_share: float = 0.5

    def __post_init__(self) -> None:
        keep = self.context_keep
        rules = (
            ("role", self.role in ROLES, "target or draft"),
            ("mode", self.mode in MODES, "one of " + ", ".join(MODES)),
            ("zmq_addr", _is_host(self.zmq_addr), "a host name or an IP address, with no scheme or port"),
            ("zmq_port", 0 < self.zmq_port < 65536, "from 1 to 65535"),
            ("max_batch_size", 0 < self.max_batch_size <= MAX_BATCH_SIZE, f"from 1 to {MAX_BATCH_SIZE}"),
            ("context_keep", keep is None or 0 < keep <= 1, "above 0 and at most 1"),
            ("max_draft_priority_steps", self.max_draft_priority_steps >= 0, "0 (the default) or more"),
            ("kv_share", 0 < self.kv_share < 1, "between 0 and 1"),
        )
        for name, holds, expected in rules:
            if not holds:
                raise SettingsError(f"{flag_of(name)} must be {expected}, not {getattr(self, name)!r}")
        if self.drafter_addresses and NO_DRAFTERS in self.drafters:
            raise SettingsError(f"--spectre-drafters takes {NO_DRAFTERS} or addresses, not both; drop one")
        if self.keys and self.insecure:
            raise SettingsError("--spectre-keys and --spectre-insecure contradict each other; drop one")

    @property
    def drafter_addresses(self) -> list[tuple[str, int]]:
        if not self.drafters:
            return [(self.zmq_addr, self.zmq_port)]
        return [parse_address(address) for address in self.drafters if address != NO_DRAFTERS]

    @property
    def has_lookup(self) -> bool:
        return self.mode == "auto" and not self.no_lookup

    @property
    def default_width(self) -> int:
        return 8 if self.mode == "auto" else 4


def flag_of(field: str) -> str:
    return "--spectre-" + field.replace("_", "-")


def check_spelling(word: str) -> None:
    """Refuses a word that was meant as one of our flags, and is none."""
    flags = [flag_of(name) for name in (*(field.name for field in fields(Settings)), "no_draft_priority")]
    typed = re.match(r"--spect[\w-]*", word, re.IGNORECASE | re.ASCII)
    if typed and typed[0] not in flags:
        (nearest,) = difflib.get_close_matches(typed[0].lower().replace("_", "-"), flags, n=1, cutoff=0)
        raise SettingsError(f"there is no flag {typed[0]}; did you mean {nearest}?")
