"""Ends an accepted run at the token where plain decoding would have stopped.

SGLang searches a whole run for each kind of stop in turn. A later stop string then wins over an earlier
one or over EOS, and usage counts take in the tokens past the stop.
"""

from __future__ import annotations

from typing import Any

from spectre.plugin.target.stock_metrics import count_only_delivered


def cut_runs(runs: list[list[int]], processor: Any, result: Any, batch: Any) -> None:
    """For a host that returns the runs."""
    is_running = [not (req.is_retracted or req.finished()) for req in batch.reqs]
    cut_settled_runs(None, processor, result, batch, is_running, runs)


def cut_settled_runs(
    _result: None, processor: Any, result: Any, batch: Any, is_running: list[bool], runs: list[list[int]]
) -> None:
    """SGLang has counted each run as committed, and has yet to add its tokens to the reply.

    Under overlap a request that has ended, or was retracted, is in one more round and gets nothing from it.
    """
    delivered = [
        cut_run(req, run) if runs_on else 0
        for req, run, runs_on in zip(batch.reqs, runs, is_running, strict=True)
    ]
    if sum(delivered) < result.get_num_generated_tokens(len(delivered)):
        _keep_later_states_out_of_the_cache(result, batch.reqs, delivered)
        count_only_delivered(processor.metrics_reporter, result, batch.reqs, delivered)
    if (role := processor.draft_worker.role) is not None:
        role.after_delivery(result, delivered)


def cut_run(req: Any, run: list[int]) -> int:
    """Returns the length that is left."""
    if len(run) > 1 and _may_stop(req, run):
        kept = _length_through_stop(req, run)
        req.kv.kv_committed_len -= len(run) - kept
        del run[kept:]
    return len(run)


def _keep_later_states_out_of_the_cache(result: Any, reqs: list[Any], delivered: list[int]) -> None:
    """Recurrent layers have read the whole run, and with no snapshots the cache would get that state."""
    for req, count, accepted in zip(reqs, delivered, result.num_correct_drafts_per_req_cpu, strict=True):
        if 0 < count <= accepted and req.kv.holds_mamba and req.kv.mamba_ping_pong_track_buffer is None:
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
