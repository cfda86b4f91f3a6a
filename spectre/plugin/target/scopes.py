"""Which requests may share KV on a drafter: those that may share it in SGLang's own prefix cache."""

from __future__ import annotations

import hmac
import secrets
from typing import Any

from spectre.link.protocol import SCOPE_BYTES


class Scopes:
    """A scope is a digest under a key that stays in this process, so a drafter cannot guess a salt by it."""

    def __init__(self, shares: bool) -> None:
        self._shares = shares
        self.renew()

    def renew(self) -> None:
        """Later requests share nothing with earlier ones."""
        self._key = secrets.token_bytes(32)

    def of(self, req: Any) -> bytes | None:
        if not self._shares:
            return None
        # SGLang has folded a LoRA adapter's id into `extra_key`.
        namespace = ascii((req.extra_key, req.cache_salt)).encode()
        return hmac.digest(self._key, namespace, "sha256")[:SCOPE_BYTES]
