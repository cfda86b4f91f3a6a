"""A scheduler's side of an order: it changes everything or nothing, says which, and never raises."""

from __future__ import annotations

import logging
from typing import Any

from spectre.link.orders import Refusal
from spectre.plugin.control import envelope
from spectre.plugin.draft.role import DraftRole
from spectre.plugin.target.role import TargetRole

logger = logging.getLogger(__name__)

_WRONG_ROLE = {
    "target": "this server is a drafter, which takes only --drain and --resume; give a target's URL",
    "draft": "this server is a target; give the drafter's own URL, or use --remove-drafter here",
}


def apply(role: TargetRole | DraftRole, fields: dict[str, Any], server_args: Any) -> tuple[bool, str]:
    """Returns whether it was carried out, and what now holds or why not."""
    with role.contained:
        try:
            order = envelope.unwrap(fields, server_args)
            if (order.role == "target") != isinstance(role, TargetRole):
                raise Refusal(_WRONG_ROLE[order.role])
            outcome = "; ".join(role.apply(order))
        except Refusal as refusal:
            logger.warning("SPECTRE control refused: %s", refusal)
            return False, str(refusal)
        logger.info("SPECTRE control: %s", outcome)
        return True, outcome
    return False, "SPECTRE hit an internal error; the server's log has the trace"
