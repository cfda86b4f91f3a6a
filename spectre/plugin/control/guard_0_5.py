"""Makes a route one of SGLang 0.5's admin routes, whose level is a mark on the handler."""

from typing import Any

from spectre.host import AuthLevel, auth_level


def guard_as_admin(path: str, handler: Any) -> None:
    auth_level(AuthLevel.ADMIN_OPTIONAL)(handler)
