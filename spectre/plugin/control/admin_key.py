"""Keeps the admin key out of /server_info, where any user could read it and then add a drafter."""

from __future__ import annotations

from typing import Any

_HIDDEN = "<hidden>"


def hide(info: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    if key := info.get("admin_api_key"):
        info["admin_api_key"] = _HIDDEN
        if command := info.get("launch_command"):
            info["launch_command"] = command.replace(key, _HIDDEN)
