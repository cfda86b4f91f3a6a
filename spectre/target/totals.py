"""What a target counts. Status and metrics both read these names."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Totals:
    sequence_rounds: int = 0
    committed_tokens: int = 0
    drafted_rounds: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    lookaheads: int = 0
    rollbacks: int = 0
    late_lookaheads: int = 0
    timeouts: int = 0
    stale_replies: int = 0
    bad_messages: int = 0
    breaker_trips: int = 0
    refused_sequences: int = 0
    draft_wait_seconds: float = 0.0
    verify_seconds: float = 0.0
    longest_wait_seconds: float = 0.0
