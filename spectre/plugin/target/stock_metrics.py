"""Corrects SGLang's own `spec_*` figures, which count padding as drafts and tokens past a stop as accepted.

The worker reports each request's real chain length as its cap length, and the corrections start from that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spectre.host import get_spec


def count_only_delivered(reporter: Any, result: Any, reqs: list[Any], delivered: list[int]) -> None:
    """Each request has counted this round, and the reporter is about to."""
    # SGLang also works out from this list which snapshot of a recurrent state holds.
    accepted = result.num_correct_drafts_per_req_cpu
    for index, (req, count) in enumerate(zip(reqs, delivered, strict=True)):
        if not count:
            reporter.spec_num_forward_ct -= 1
            result.num_cap_tokens -= int(result.cap_lens[index])
        elif count <= accepted[index]:
            req.spec_num_correct_drafts -= accepted[index] - (count - 1)
            req.spec_correct_drafts_histogram[accepted[index]] -= 1
            req.spec_correct_drafts_histogram[count - 1] += 1
            accepted[index] = count - 1
    # SGLang adds a token for each request to get the round's total.
    result.num_correct_drafts = sum(delivered) - len(delivered)


def correct_accept_rate(report: Callable[..., None], reporter: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang divides by a full width per round, so scale what it divides to give accepted over proposed."""
    rounds = reporter.spec_num_forward_ct
    if not rounds:  # Nothing was delivered since the last report, and SGLang would divide by zero.
        return
    proposed = reporter.spec_num_cap_tokens - rounds
    rate = (reporter.spec_num_accept_tokens - rounds) / proposed if proposed > 0 else 0.0
    reporter.spec_num_correct_drafts = rate * rounds * (get_spec().speculative_num_draft_tokens - 1)
    report(reporter, *args, **kwargs)


def correct_proposed_drafts(
    _result: None, _manager: Any, meta_info: dict[str, Any], output: Any, i: int
) -> None:
    if get_spec().speculative_algorithm == "SPECTRE" and "spec_num_proposed_drafts" in meta_info:
        proposed = output.spec_num_cap_tokens[i] - output.spec_verify_ct[i]
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = meta_info["spec_num_correct_drafts"] / proposed if proposed else 0.0
