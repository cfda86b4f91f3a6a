"""The target's live state as plain values, and why speculation is not helping when it is not."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

from spectre.target import causes
from spectre.target.coordinator import Coordinator
from spectre.target.recent import Tally

_ENOUGH_GUESSES = 8


def diagnose(coordinator: Coordinator) -> str:
    return _diagnose(coordinator, coordinator.recent.total())


def _diagnose(coordinator: Coordinator, recent: Tally) -> str:
    outage = coordinator.fleet.outage()
    if outage is not None and outage not in causes.WHILE_RESTING:
        return outage
    # A resting drafter is to blame only while requests go without it.
    if outage is not None and outage != causes.UNMEASURED and recent.held_back[outage]:
        return outage
    if recent.accepted and _is_evidence(recent) and _gain(recent) >= causes.WORTHWHILE_GAIN:
        return causes.HELPING
    return next(iter(_held_back(recent)), causes.UNMEASURED)


def _is_evidence(recent: Tally) -> bool:
    return recent.guesses >= _ENOUGH_GUESSES


def _gain(recent: Tally) -> float:
    return recent.plain_seconds / recent.seconds if recent.seconds else 1.0


def _held_back(recent: Tally) -> dict[str, float]:
    """The share of the traffic that each cause kept from gaining, the largest first."""
    counts = recent.held_back + _limits_of_served(recent)
    traffic = recent.held_back.total() + recent.served.total()
    return {cause: count / traffic for cause, count in counts.most_common()}


def _limits_of_served(recent: Tally) -> Counter[str]:
    served = recent.served.total()
    if not _is_evidence(recent):
        # A drafter that is late in every round never has a guess to show.
        late = recent.served[causes.TOO_SLOW]
        late = late if late >= 4 * _ENOUGH_GUESSES else 0
        return Counter({causes.TOO_SLOW: late, causes.UNMEASURED: served - late})
    if recent.accepted and recent.served_plain_seconds >= causes.WORTHWHILE_GAIN * recent.served_seconds:
        return Counter()
    if recent.right_guesses < causes.POOR_ACCEPTANCE * recent.guesses:
        return Counter({causes.LOW_ACCEPTANCE: served})
    return recent.served


def _summarise(recent: Tally) -> dict[str, Any]:
    traffic = recent.held_back.total() + recent.served.total()
    return {
        "gain": _gain(recent),
        "drafted_share": recent.drafted / max(traffic, 1),
        "held_back": _held_back(recent),
    }


def report(coordinator: Coordinator) -> dict[str, Any]:
    controller = coordinator.controller
    width, recent = controller.plan.width, coordinator.recent.total()
    return {
        "role": "target",
        "mode": controller.mode,
        "diagnosis": _diagnose(coordinator, recent),
        "last_minute": _summarise(recent),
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
