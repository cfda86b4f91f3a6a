"""SGLang logs a failed hook and carries on, which would give a server that starts and never drafts."""

import pkgutil

from spectre.host.release import refusal, tables
from spectre.settings import SettingsError


def require_supported_version() -> None:
    if reason := refusal():
        raise SettingsError(reason)


def require_launch_hooks() -> None:
    from spectre.host import HookRegistry

    require_supported_version()
    for target in tables.LAUNCH:
        if f"sglang.srt.{target}" not in HookRegistry._patched:
            raise cannot_hook(target)


def require_role_hooks(role: str) -> None:
    """Finds each target in the launcher, so that a missing one is reported before any weights load."""
    for hooks in tables.BY_ROLE[role].values():
        for target in hooks:
            owner, _, attribute = f"sglang.srt.{target}".rpartition(".")
            try:
                getattr(pkgutil.resolve_name(owner), attribute)
            except (ImportError, AttributeError):
                raise cannot_hook(target) from None


def cannot_hook(target: str) -> SettingsError:
    return SettingsError(f"cannot hook sglang.srt.{target}; install a stock sglang=={tables.VERSION}")
