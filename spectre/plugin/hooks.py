"""Where SPECTRE attaches to SGLang. A server without a role gets only the hooks that read the flags."""

from __future__ import annotations

import pkgutil
from typing import Any

from spectre.host import HookRegistry, HookType, declare_resolution, register_resolution_hook
from spectre.host.release import tables
from spectre.plugin.flags import settings_of, stopping_on_error
from spectre.plugin.required_hooks import (
    cannot_hook,
    require_launch_hooks,
    require_role_hooks,
    require_supported_version,
)

_attached: set[str] = set()


def register_launch_hooks() -> None:
    for target, (kind, name) in tables.LAUNCH.items():
        HookRegistry.register(
            f"sglang.srt.{target}", pkgutil.resolve_name(f"spectre.plugin.{name}"), HookType[kind]
        )
    register_resolution_hook("handle_missing_default_values")(_prepare_to_resolve)
    register_resolution_hook("handle_other_validations")(_validate)


def attach_role(server_args: Any, *args: Any, role: str = "", **kwargs: Any) -> None:
    """Runs when a process learns its arguments, which is before it builds anything that we hook."""
    settings = settings_of(server_args)
    if settings is None:
        return
    require_supported_version()
    for target, (kind, name) in tables.BY_ROLE[settings.role].get(role, {}).items():
        if target not in _attached:
            hook = pkgutil.resolve_name(f"spectre.plugin.{name}")
            try:
                # Unlike apply_hooks, this reports failure, and works on a target that is already patched.
                HookRegistry._apply_target(f"sglang.srt.{target}", [(HookType[kind], hook, None)])
            except Exception as error:
                raise cannot_hook(target) from error
            _attached.add(target)


def _prepare_to_resolve(server_args: Any, previous: Any) -> None:
    with stopping_on_error(getattr(server_args, "_spectre_from_cli", False)):
        attach_role(server_args, role="launcher")
    if settings_of(server_args) is not None and server_args.speculative_eagle_topk == 1:
        # It goes without saying, and said this early it would cost a paged server its best backend.
        declare_resolution(server_args, "spectre", speculative_eagle_topk=None)
    previous(server_args)


def _validate(server_args: Any, previous: Any) -> None:
    from spectre.plugin.validation import check_resolved

    previous(server_args)
    settings = settings_of(server_args)
    if settings is not None:
        with stopping_on_error(getattr(server_args, "_spectre_from_cli", False)):
            require_launch_hooks()
            check_resolved(server_args, settings)
            for name in tables.CHECKS:
                pkgutil.resolve_name(f"spectre.plugin.{name}")(server_args, settings)
            require_role_hooks(settings.role)
