"""Corrects SGLang's own `spec_*` figures, which take every verify position for a proposed draft.

The worker reports each request's real chain length as its cap length, and both corrections start from that.
"""

from __future__ import annotations

from typing import Any

from spectre.host import get_spec


def correct_accept_rate(_result: None, reporter: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang divides by a full width per round, so scale what it divides to give accepted over proposed."""
    rounds = reporter.spec_num_forward_ct
    proposed = reporter.spec_num_cap_tokens - rounds
    rate = (reporter.spec_num_accept_tokens - rounds) / proposed if proposed > 0 else 0.0
    reporter.spec_num_correct_drafts = rate * rounds * (get_spec().speculative_num_draft_tokens - 1)


def correct_proposed_drafts(
    _result: None, _manager: Any, meta_info: dict[str, Any], output: Any, i: int
) -> None:
    if get_spec().speculative_algorithm == "SPECTRE" and "spec_num_proposed_drafts" in meta_info:
        proposed = output.spec_num_cap_tokens[i] - output.spec_verify_ct[i]
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = meta_info["spec_num_correct_drafts"] / proposed if proposed else 0.0
