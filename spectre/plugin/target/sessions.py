"""What a streaming session may keep of a turn for its next one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def keep_written_kv(keep: Callable[..., bool], sessions: Any, req: Any) -> bool:
    """SGLang takes any token that has a slot to have its KV, but a target's slots are allocated ahead.

    No forward has fed the reply's last token, so its slot holds a rejected draft's KV, or anything at all.
    """
    kv, written = req.kv, req.kv.kv_committed_len
    if is_kept := keep(sessions, req):
        kv.kv_committed_len = min(kv.kv_committed_len, written)
    return is_kept


def keep_no_recurrent_state(keep: Callable[..., bool], sessions: Any, req: Any) -> bool:
    """For a host that would go on from the live state, which may have read drafts past the turn's end.

    The next turn then starts from the prefix cache, as a first turn does.
    """
    session, is_recurrent = req.session, req.kv.holds_mamba
    if (is_kept := keep_written_kv(keep, sessions, req)) and is_recurrent:
        sessions.release_session(session.session_id)
    return is_kept
