"""The target's live state as plain values, and why speculation is not helping when it is not."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from spectre.policy.paper import rollback_threshold
from spectre.policy.tuning import WORTHWHILE_GAIN
from spectre.target import causes, tuning
from spectre.target.coordinator import Coordinator
from spectre.target.stats import Tally


def diagnose(coordinator: Coordinator) -> str:
    recent, outage = coordinator.recent.total(), coordinator.outage
    # A resting drafter is to blame only while requests go without it.
    is_missed = outage is not None and outage != causes.UNMEASURED and recent.held_back[outage]
    if outage is not None and (is_missed or outage not in causes.WHILE_RESTING):
        return outage
    if _may_claim_gain(recent) and (_gain(recent) or 0.0) >= WORTHWHILE_GAIN:
        return causes.HELPING
    return next(iter(_held_back(recent, coordinator.is_lookup_only)), causes.UNMEASURED)


def _may_claim_gain(recent: Tally) -> bool:
    is_evidence = max(recent.guesses, recent.drafted) >= tuning.ENOUGH_GUESSES
    return is_evidence and recent.accepted > 0 and recent.is_priced


def _gain(recent: Tally, prefill_seconds: float = 0.0) -> float | None:
    if not (recent.is_priced and recent.seconds):
        return None
    prefill = prefill_seconds * recent.priced / (recent.priced + recent.unpriced)
    return (recent.plain_seconds + prefill) / (recent.seconds + prefill)


def _held_back(recent: Tally, is_lookup_only: bool) -> dict[str, float]:
    """The share of the traffic that each cause kept from gaining, the largest first."""
    counts = recent.held_back + _limits_of_served(recent, is_lookup_only)
    traffic = recent.held_back.total() + recent.served.total()
    return {cause: count / traffic for cause, count in counts.most_common()}


def _limits_of_served(recent: Tally, is_lookup_only: bool) -> Counter[str]:
    served = recent.served.total()
    is_gaining = recent.served_plain_seconds > WORTHWHILE_GAIN * recent.served_seconds
    if _may_claim_gain(recent) and is_gaining:
        return Counter()
    if is_lookup_only:
        return recent.served if served >= tuning.ENOUGH_LATE_ROUNDS else Counter({causes.UNMEASURED: served})
    if recent.guesses < tuning.ENOUGH_GUESSES:
        # A drafter that is late in every round never has a guess to show.
        late = recent.served[causes.TOO_SLOW]
        late = late if late >= tuning.ENOUGH_LATE_ROUNDS else 0
        return Counter({causes.TOO_SLOW: late, causes.UNMEASURED: served - late})
    if recent.right_guesses < tuning.POOR_ACCEPTANCE * recent.guesses:
        return Counter({causes.LOW_ACCEPTANCE: served})
    # A drafter that could be faster may be helping all the same.
    unknown = 0 if recent.is_priced else recent.served[causes.TOO_SLOW]
    return recent.served - Counter({causes.TOO_SLOW: unknown}) + Counter({causes.UNMEASURED: unknown})


def _last_minute(recent: Tally, is_lookup_only: bool) -> dict[str, Any]:
    """A token had drafts if its request had any in the round that committed it."""
    return {
        "gain": _gain(recent),
        "gain_with_prefill": _gain(recent, recent.prefill_seconds),
        "tokens": recent.tokens,
        "accepted_length": recent.tokens / recent.rounds if recent.rounds else None,
        "drafted_token_share": (recent.drafted + recent.accepted) / recent.tokens if recent.tokens else None,
        "drafted_share": recent.drafted / max(recent.rounds, 1),
        "held_back": _held_back(recent, is_lookup_only),
    }


def report(coordinator: Coordinator) -> dict[str, Any]:
    policy, forecast = coordinator.policy, coordinator.policy.forecast
    width = policy.current.width if coordinator.is_on else 1
    return {
        "role": "target",
        "mode": coordinator.mode,
        "speculation": "on" if coordinator.is_on else "off",
        "lookup_only": coordinator.is_lookup_only,
        "diagnosis": diagnose(coordinator),
        "last_minute": _last_minute(coordinator.recent.total(), coordinator.is_lookup_only),
        "rounds": dict(coordinator.rounds),
        "sequences": coordinator.fleet.placed,
        "drafters": [
            {
                "address": drafter.address,
                "state": drafter.state,
                "release": drafter.peer_release,
                "breaker_open": drafter.breaker.is_open,
                "sequences": len(drafter.sequences),
            }
            for drafter in coordinator.fleet.drafters.values()
        ],
        "totals": asdict(coordinator.totals),
        "live": {
            "r": coordinator.rollback_ratio,
            "r_star": rollback_threshold(*forecast.terms) if forecast.step else 0.0,
            "acceptance": policy.acceptance.rate,
            "accepted_length": 1 + policy.current.accepted,
            "draft_step_seconds": forecast.step,
            "verify_seconds": policy.planned_seconds,
            "batch": policy.state.batch,
            "width": width,
            "fanout": policy.current.fanout,
            **policy.context.status(policy.state),
            "predicted_gain": forecast.gain,
        },
    }
