"""Refuses an admin key that SGLang's HTTP workers would neither check nor hide."""

from __future__ import annotations

from typing import Any

from spectre.host.release import tables
from spectre.settings import SettingsError


def check_admin_key(args: Any) -> None:
    if args.admin_api_key and args.tokenizer_worker_num > 1 and not tables.WORKERS_GUARD_ADMIN_KEY:
        raise SettingsError(
            f"with several tokenizer workers, sglang {tables.VERSION} checks no --admin-api-key and shows it "
            "in /server_info; drop --tokenizer-worker-num, or install a later sglang"
        )
