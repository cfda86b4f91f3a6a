"""The one door to SGLang. Another version of it is a second module here.

A name is imported when it is first asked for, since most processes need few and some take seconds.
"""

import pkgutil
from typing import Any

from spectre.host.sglang_0_5 import IMPORTS

_MODULES = {name: module for module, names in IMPORTS.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"sglang.{_MODULES[name]}.{name}")
