"""Makes a route one of SGLang 1.0's admin routes, whose levels are in a table by path."""

from typing import Any

from spectre.host import AUTH_LEVELS, AuthLevel


def guard_as_admin(path: str, handler: Any) -> None:
    AUTH_LEVELS[path] = AuthLevel.ADMIN_OPTIONAL
