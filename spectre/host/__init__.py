"""The one door to SGLang. Each version has a module of tables here, and `release` picks the installed one.

A name is imported when it is first asked for, since most processes need few and some take seconds.
"""

import pkgutil
from typing import Any

from spectre.host.release import tables

PATHS = {
    name: f"{module}.{tables.RENAMED.get(name, name)}"
    for module, names in tables.IMPORTS.items()
    for name in names.split()
}


def __getattr__(name: str) -> Any:
    if name in tables.OURS:
        return pkgutil.resolve_name(f"spectre.plugin.{tables.OURS[name]}")
    if name not in PATHS:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"sglang.{PATHS[name]}")
