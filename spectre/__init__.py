"""SPECTRE: speculative decoding for SGLang with a drafter borrowed from another server.

`server_args` and `SettingsError` are the whole Python API. Every submodule is private.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from spectre.settings import SettingsError

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

__all__ = ["SettingsError", "server_args"]


def server_args(
    role: Literal["target", "draft"],
    *,
    zmq_addr: str | None = None,
    zmq_port: int | None = None,
    drafters: str | Sequence[str] | None = None,
    keys: str | None = None,
    insecure: bool | None = None,
    max_batch_size: int | None = None,
    mode: Literal["serial", "ordinary", "parallel", "hybrid", "auto"] | None = None,
    context_keep: float | None = None,
    no_lookup: bool | None = None,
    no_self_check: bool | None = None,
    opt_in: bool | None = None,
    draft_priority: bool | None = None,
    max_draft_priority_steps: int | None = None,
    take_turns: bool | None = None,
    kv_share: float | None = None,
    **sglang_args: Any,
) -> ServerArgs:
    """Arguments that give `sglang.Engine(server_args=...)` a SPECTRE role.

    Each named argument is the `--spectre-` flag of that name. The rest go to SGLang, as `Engine` would take
    them. Raises `SettingsError` for a value or a combination that cannot run.
    """
    given = dict(locals())
    from spectre.plugin.flags import build_server_args

    return build_server_args(given, {"log_level": "error", **sglang_args})
