"""The figures of one run, from its replies and the server's counters before and after."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre.bench.client import Reply

Metrics = dict[str, float | None]
DECODE_RATE = "decode_tokens_per_second"
TOTAL_RATE = "tokens_per_second"
USER_RATE = "decode_tokens_per_second_per_user"
ROUND_KINDS = ("plain", "serial", "ordinary", "parallel")


@dataclass(frozen=True)
class Prices:
    """Per million tokens."""

    input: float = 0.0
    output: float = 0.0

    def of(self, replies: Sequence[Reply]) -> float:
        return sum(r.prompt_tokens * self.input + r.tokens * self.output for r in replies) / 1e6


def divide(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _percentiles(name: str, values: Sequence[float]) -> Metrics:
    return {f"{name}_p{p}": float(np.percentile(values, p)) if values else None for p in (50, 99)}


def _decoding_seconds(replies: Sequence[Reply]) -> float:
    """The time during which at least one request was past its first token."""
    total, covered_until = 0.0, float("-inf")
    for first, last in sorted((r.chunk_times[0], r.chunk_times[-1]) for r in replies):
        total += max(0.0, last - max(first, covered_until))
        covered_until = max(covered_until, last)
    return total


def latency_metrics(replies: Sequence[Reply], prefix: str = "") -> Metrics:
    done = [reply for reply in replies if not reply.error]
    per_token = [r.decode_seconds / (r.tokens - 1) for r in done if r.tokens > 1]
    pauses = [later - earlier for r in done for earlier, later in itertools.pairwise(r.chunk_times)]
    return {
        f"{prefix}requests": len(replies),
        f"{prefix}failed": len(replies) - len(done),
        **_percentiles(f"{prefix}ttft", [r.chunk_times[0] - r.sent for r in done]),
        **_percentiles(f"{prefix}tpot", per_token),
        **_percentiles(f"{prefix}chunk_gap", pauses),
    }


def client_metrics(
    replies: Sequence[Reply], local: Sequence[Reply], devices: int | None, price: Prices, draft_price: Prices
) -> Metrics:
    done = [reply for reply in replies if not reply.error]
    ended = max(reply.chunk_times[-1] for reply in done)
    seconds = ended - min(reply.sent for reply in replies)
    tokens = sum(reply.tokens for reply in done)
    decode_rate = divide(tokens - len(done), _decoding_seconds(done))
    metrics: Metrics = {
        "seconds": seconds,
        "tokens": tokens,
        "prompt_tokens": sum(reply.prompt_tokens for reply in done),
        "devices": devices,
        TOTAL_RATE: tokens / seconds,
        "tokens_per_second_per_device": divide(tokens / seconds, devices),
        DECODE_RATE: decode_rate,
        "decode_tokens_per_second_per_device": divide(decode_rate, devices),
        USER_RATE: divide(tokens - len(done), sum(reply.decode_seconds for reply in done)),
        **latency_metrics(replies),
    }
    if local:
        metrics |= {"native_qps": len(local) / seconds, **latency_metrics(local, "native_")}
    if Prices() != price or Prices() != draft_price:
        in_time = [reply for reply in local if not reply.error and reply.chunk_times[-1] <= ended]
        revenue = price.of(done) + draft_price.of(in_time)
        metrics["revenue_per_device_per_1000s"] = divide(revenue * 1000 / seconds, devices)
    return metrics


def speculation_metrics(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> Metrics:
    """The server's counters are cumulative, so a run is their difference, summed over the ranks."""
    if not after:
        return {}
    totals: Counter[str] = Counter()
    rounds: Counter[str] = Counter()
    for start, end in zip(before, after, strict=False):
        for name, grown in (("totals", totals), ("rounds", rounds)):
            grown.update(end.get(name, {}))
            grown.subtract(start.get(name, {}))
    accepted_drafts = divide(totals.get("accepted_tokens"), totals.get("drafted_rounds"))
    live = after[0].get("live") or {}
    return {
        "accepted_length": divide(totals.get("committed_tokens"), totals.get("sequence_rounds")),
        "valid_draft_length": None if accepted_drafts is None else 1 + accepted_drafts,
        "rollback_ratio": divide(totals.get("rollbacks"), totals.get("lookaheads")),
        **{f"{kind}_share": divide(rounds.get(kind, 0), sum(rounds.values())) for kind in ROUND_KINDS},
        **{f"total_{name}": value for name, value in totals.items()},
        **{f"live_{name}": value for name, value in live.items() if isinstance(value, int | float)},
    }


def request_record(reply: Reply) -> dict[str, Any]:
    """Enough to pair a prompt with the baseline's, without saving anyone's text."""
    if reply.error:
        return {"id": reply.id, "error": reply.error}
    record = {
        "id": reply.id,
        "tokens": reply.tokens,
        DECODE_RATE: divide(reply.tokens - 1, reply.decode_seconds),
    }
    return record | {"text_digest": digest(reply.text)} | ({"sampled": True} if reply.is_sampled else {})
