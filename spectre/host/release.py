"""Which SGLang is installed, and so which tables hold. SGLang itself is not imported to find out."""

from importlib import metadata
from typing import Any

from spectre.host import sglang_0_5, sglang_1_0

SUPPORTED: dict[str, Any] = {each.VERSION: each for each in (sglang_0_5, sglang_1_0)}
_DISTRIBUTIONS = ("sglang", "sglang-cpu")


def _installed() -> tuple[str, str]:
    for name in _DISTRIBUTIONS:
        for found in metadata.distributions(name=name):
            return name, found.version.partition("+")[0]
    return "sglang", "of an unknown version"


def refusal() -> str | None:
    if VERSION in SUPPORTED:
        return None
    choices = " or ".join(f"sglang=={each}" for each in SUPPORTED)
    return f"sglang {VERSION} is not supported; install {choices}"


DISTRIBUTION, VERSION = _installed()
# Another version gets the nearest tables, only so that our flags parse and a role can be refused in words.
tables = SUPPORTED.get(VERSION) or (sglang_0_5 if VERSION.startswith("0.") else sglang_1_0)
