"""Ends an accepted run at the token where plain decoding would have stopped.

SGLang searches a whole run for each kind of stop in turn. A later stop string then wins over an earlier
one or over EOS, and usage counts take in the tokens past the stop.
"""

from __future__ import annotations

from typing import Any


def cut_runs(runs: list[list[int]], _processor: Any, result: Any, batch: Any) -> None:
    """For a host that returns the runs."""
    cut_settled_runs(None, _processor, result, batch, [not req.is_retracted for req in batch.reqs], runs)


def cut_settled_runs(
    _result: None, _processor: Any, result: Any, batch: Any, is_running: list[bool], runs: list[list[int]]
) -> None:
    """SGLang has counted each run's KV as committed, and has yet to add its tokens to the reply."""
    for index, (req, run) in enumerate(zip(batch.reqs, runs, strict=True)):
        if len(run) > 1 and _may_stop(req, run) and is_running[index] and not req.finished():
            kept = _length_through_stop(req, run)
            if kept < len(run):
                req.kv.kv_committed_len -= len(run) - kept
                del run[kept:]
                if req.kv.mamba_pool_idx is not None:
                    _keep_later_states_out_of_the_cache(req, result, index, kept)


def _keep_later_states_out_of_the_cache(req: Any, result: Any, index: int, kept: int) -> None:
    """Recurrent layers have read the whole run. SGLang works out from these counts which snapshot holds."""
    result.num_correct_drafts_per_req_cpu[index] = kept - 1
    if req.kv.mamba_ping_pong_track_buffer is None:
        req.skip_radix_cache_insert = True


def _may_stop(req: Any, run: list[int]) -> bool:
    # Drafts are capped by the tokens that remain, so a run never passes `max_new_tokens`.
    params = req.sampling_params
    return bool(params.stop_strs or params.stop_regex_strs) or not stop_ids(req).isdisjoint(run)


def stop_ids(req: Any) -> set[int | None]:
    try:
        return req._spectre_stops
    except AttributeError:
        stops = req._spectre_stops = {*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ())}
        if req.tokenizer is not None:
            stops.update((req.tokenizer.eos_token_id, *(req.tokenizer.additional_stop_token_ids or ())))
        return stops


def _length_through_stop(req: Any, run: list[int]) -> int:
    """Plays the run through SGLang's own checks a token at a time, and leaves the request as it was."""
    before = len(req.output_ids)
    for token in run:
        req.output_ids.append(token)
        if req._check_str_based_finish(1) or req._check_token_based_finish([token]):
            break
    kept = len(req.output_ids) - before
    del req.output_ids[before:]
    req.finished_reason = req.finished_len = None
    return kept
