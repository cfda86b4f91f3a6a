"""Publishes a role's status as `sglang:spectre_*` Prometheus metrics."""

from __future__ import annotations

import math
from typing import Any

from spectre.target import causes

# Keys of the status's `totals` and `link`. Each becomes sglang:spectre_<key>_total.
COUNTERS = {
    "target": {
        "sequence_rounds": "Verifies, counted once for each request in the batch.",
        "committed_tokens": "Tokens committed by verifies.",
        "drafted_tokens": "Drafts verified. Padding is not counted.",
        "accepted_tokens": "Drafts accepted.",
        "lookup_drafted_tokens": "Drafts verified that came from the request's own text.",
        "lookup_accepted_tokens": "Drafts accepted that came from the request's own text.",
        "lookaheads": "Look-aheads that arrived in time.",
        "rollbacks": "Look-aheads that arrived in time and guessed wrong.",
        "late_lookaheads": "Look-aheads that had not arrived when they were needed.",
        "timeouts": "Replies that missed their deadline.",
        "stale_replies": "Replies to a round that was already over.",
        "breaker_trips": "Times that a drafter's circuit breaker opened.",
        "draft_wait_seconds": "Time spent waiting for drafts.",
        "verify_seconds": "Time spent in verify rounds, less the waiting.",
    },
    "draft": {
        "steps": "Forwards run for targets.",
        "merged_steps": "Forwards for targets that also ran the server's own requests.",
        "prefilled_tokens": "Prompt tokens prefilled for targets.",
        "reused_tokens": "Prompt tokens whose KV was there already.",
        "busy_seconds": "Time spent in forwards for targets.",
        "valve_openings": "Times that draft work was paused for a local batch.",
        "evicted_sequences": "Sequences dropped for local requests or for another target's share.",
        "evicted_cache_tokens": "Tokens of the server's own prefix cache evicted to make room for drafts.",
        "expired_sequences": "Sequences dropped because their target fell silent.",
        "dropped_messages": "Messages dropped unread, because a target sent them faster than they were read.",
        "superseded_asks": "Asks dropped for a newer one.",
    },
    "both": {
        "refused_sequences": "Sequences that a drafter had no room for.",
        "bad_messages": "Messages that broke the protocol.",
        "internal_errors": "Errors that SPECTRE contained. Any is a bug.",
        "auth_failures": "Connections with no key or a wrong one.",
        "dropped_inbound": "Frames dropped on arrival: oversized, malformed or in a flood.",
        "dropped_outbound": "Messages dropped because the peer was down or its queue was full.",
    },
}
# Keys of the status's `live` -> (name, help)
_LIVE_GAUGES = {
    "r": ("rollback_ratio", "r: the share of the last batch that rolled back."),
    "r_star": ("rollback_threshold", "r*: the rollback ratio up to which not waiting is faster."),
    "width": ("width", "The planned verify width. 1 is plain decoding."),
    "fanout": ("fanout", "Outcomes prepared per sequence."),
    "draft_step_seconds": ("draft_step_seconds", "T_D: one draft step."),
    "verify_seconds": ("verify_step_seconds", "T_T: one verify."),
    "context_keep": ("context_keep", "The share of the running texts that drafters see."),
}
# Keys of the status's `last_minute`, which are also their names. Each is NaN while it is not measured.
_RECENT_GAUGES = {
    "gain": "Speed-up over plain decoding in the last minute, from the rounds that ran.",
    "gain_with_prefill": "The same, with the time that requests spent in or behind prefills.",
    "accepted_length": "Tokens for each request in a round, in the last minute.",
    "drafted_token_share": "The share of the last minute's tokens whose request had drafts in that round.",
}


class Metrics:
    def __init__(self, labels: dict[str, Any]) -> None:
        self._labels = labels
        self._families: dict[str, Any] = {}
        self._counted: dict[tuple[str, ...], float] = {}
        self._drafters: set[str] = set()
        # These start at 0, so that an alert's average over time does not start at 1.
        self._reasons = set(causes.COMMON)

    def export(self, status: dict[str, Any]) -> None:
        role, values = status["role"], status["totals"] | status["link"]
        for name, text in (COUNTERS[role] | COUNTERS["both"]).items():
            self._count(name, text, values[name], role=role)
        self._set("sequences", "Sequences being drafted.", status["sequences"], role=role)
        if role == "target":
            self._export_target(status)
            self._export_verdict(status["diagnosis"], status["last_minute"])
            return
        self._count("draft_rows", "Rows of draft steps.", values["drafted_tokens"], role=role)
        self._set("drained", "Whether an operator has drained it.", status["drained"], role=role)
        self._set("kv_tokens", "KV slots held for targets.", status["kv_tokens"], role=role)
        self._set("idle_kv_tokens", "KV slots kept for reuse.", status["idle_kv_tokens"], role=role)
        self._set(
            "kv_tokens_limit", "KV slots that targets may hold.", status["limits"]["kv_tokens"], role=role
        )
        self._set(
            "targets", "Targets connected.", sum(t["state"] == "up" for t in status["targets"]), role=role
        )

    def _export_target(self, status: dict[str, Any]) -> None:
        for mode, count in status["rounds"].items():
            self._count("rounds", "Rounds, by how they ran.", count, role="target", mode=mode)
        for reason, count in status["without_drafts"].items():
            self._count(
                "undrafted_requests", "Requests that got no drafts.", count, role="target", reason=reason
            )
        for key, (name, text) in _LIVE_GAUGES.items():
            self._set(name, text, status["live"][key], role="target")
        for outcome in ("passed", "skipped", "failed"):
            holds, labels = status["self_check"].startswith(outcome), {"role": "target", "outcome": outcome}
            self._set("self_check", "1 for the outcome of the check at start-up, else 0.", holds, **labels)
        drafters = {drafter["address"]: drafter for drafter in status["drafters"]}
        usable = sum(drafter["state"] == "up" for drafter in drafters.values())
        self._set("usable_drafters", "Drafters that can be asked now.", usable, role="target")
        text = "Whether it has no drafters by choice, and drafts from each request's own text."
        self._set("lookup_only", text, status["lookup_only"], role="target")
        # A series cannot be removed in multi-process mode, so a drafter that has gone is zeroed.
        for address in self._drafters | drafters.keys():
            drafter, labels = drafters.get(address, {}), {"role": "target", "drafter": address}
            self._set("drafter_up", "Whether the drafter is usable.", drafter.get("state") == "up", **labels)
            self._set(
                "breaker_open", "Whether its breaker is open.", drafter.get("breaker_open", 0), **labels
            )
        self._drafters = set(drafters)

    def _export_verdict(self, diagnosis: str, recent: dict[str, Any]) -> None:
        for name, text in _RECENT_GAUGES.items():
            self._set(name, text, math.nan if recent[name] is None else recent[name], role="target")
        self._reasons |= {diagnosis, *recent["held_back"]}
        for reason in self._reasons:
            share, labels = recent["held_back"].get(reason, 0.0), {"role": "target", "reason": reason}
            self._set("diagnosis", "1 for the present diagnosis, else 0.", reason == diagnosis, **labels)
            if reason != causes.HELPING:
                self._set(
                    "held_back_share", "The last minute's traffic that this held back.", share, **labels
                )

    def _count(self, name: str, text: str, total: float, **labels: str) -> None:
        key = (name, *labels.values())
        if total != self._counted.get(key):
            self._series("Counter", f"{name}_total", text, labels).inc(total - self._counted.get(key, 0))
            self._counted[key] = total

    def _set(self, name: str, text: str, value: float, **labels: str) -> None:
        self._series("Gauge", name, text, labels, multiprocess_mode="mostrecent").set(value)

    def _series(self, kind: str, name: str, text: str, labels: dict[str, str], **options: str) -> Any:
        labels = self._labels | labels
        if name not in self._families:
            # The client picks its mode on import, and SGLang chooses multi-process after plugins load.
            import prometheus_client

            family = getattr(prometheus_client, kind)
            self._families[name] = family(f"sglang:spectre_{name}", text, list(labels), **options)
        return self._families[name].labels(**labels)
