"""The target's live state as plain values, and why speculation is not helping when it is not."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from spectre.target.coordinator import Coordinator

_WORTHWHILE_GAIN = 1.05
_POOR_ACCEPTANCE = 0.3


def diagnose(coordinator: Coordinator) -> str:
    controller, fleet = coordinator.controller, coordinator.fleet
    if not fleet.usable:
        states = {drafter.state for drafter in fleet.drafters.values()}
        if "unresponsive" in states:
            return "drafter too slow"
        return min(states - {"down", "connecting", "leaving"}, default="no drafter")
    if not controller.has_planned:
        return "not measured"
    if controller.acceptance.first < _POOR_ACCEPTANCE:
        return "low acceptance"
    if controller.gain >= _WORTHWHILE_GAIN:
        return "helping"
    if controller.gain_with_free_drafts >= _WORTHWHILE_GAIN * max(controller.gain, 1.0):
        return "drafter too slow"
    return "batch too large"


def report(coordinator: Coordinator) -> dict[str, Any]:
    controller = coordinator.controller
    width = controller.plan.width
    return {
        "role": "target",
        "mode": controller.mode,
        "diagnosis": diagnose(coordinator),
        "gain_against": "plain decoding" if coordinator.plain_share else "one-token rounds",
        "rounds": dict(coordinator.rounds),
        "sequences": coordinator.fleet.placed,
        "drafters": [
            {
                "address": drafter.address,
                "state": drafter.state,
                "breaker_open": drafter.breaker.is_open,
                "sequences": len(drafter.sequences),
            }
            for drafter in coordinator.fleet.drafters.values()
        ],
        "totals": asdict(coordinator.totals),
        "live": {
            "r": controller.rollback_ratio,
            "r_star": controller.threshold,
            "acceptance": controller.acceptance.first,
            "accepted_length": controller.acceptance.length(width),
            "draft_step_seconds": controller.step_seconds,
            "verify_seconds": controller.verify.seconds(controller.batch, width),
            "batch": controller.batch,
            "width": width,
            "fanout": controller.plan.fanout,
            "context_keep": coordinator.compression.keep,
            "predicted_gain": controller.gain,
        },
    }
