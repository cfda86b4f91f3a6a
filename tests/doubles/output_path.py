"""SGLang's own path from a request's tokens to its text, with a script in the place of the model."""

import pkgutil

from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.managers import detokenizer_manager
from sglang.srt.managers.scheduler_components.output_streamer import _GenerationStreamAccumulator
from sglang.srt.plugins.hook_registry import HookType, _wrap_fn
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from spectre.host.release import VERSION, tables
from spectre.plugin.target import finishing

if VERSION == "0.5.23":
    OUTPUT_OPTIONS = {"get_cached_tokens_details": lambda req: None}
else:
    from sglang.srt.managers.incremental_detokenize import DetokenizeStateTable
    from sglang.srt.managers.scheduler_components.output_streamer import OutputSink, RequestOutputStats

    def stats_of(req):
        counts = ("cached_tokens", "retraction_count", "image_tokens", "audio_tokens", "video_tokens")
        nothing = {**dict.fromkeys(counts, 0), "cached_tokens_details": None, "time_stats": None}
        return RequestOutputStats(prompt_tokens=len(req.origin_input_ids), **nothing)

    OUTPUT_OPTIONS = {"build_request_stats": stats_of, "output_sink": OutputSink.DETOKENIZER}
    # A debugging aid, which reads a running server's arguments
    detokenizer_manager.maybe_perturb_batch_token_id_out = id


def attach(monkeypatch, *modules):
    """Puts in the target's hooks from these modules of ours, as the tables give them."""
    hooks = [
        (target, kind, pkgutil.resolve_name(f"spectre.plugin.{ours}"))
        for process in tables.BY_ROLE["target"].values()
        for target, (kind, ours) in process.items()
        if ours.partition(":")[0].removeprefix("target.") in modules
    ]
    for target, kind, hook in hooks:
        owner, name = f"sglang.srt.{target}".rsplit(".", 1)
        owner = pkgutil.resolve_name(owner)
        monkeypatch.setattr(owner, name, _wrap_fn(getattr(owner, name), hook, HookType[kind]))


def play_round(req, script, width):
    run = script[len(req.output_ids) :][:width]
    finishing.cut_run(req, run)
    req.output_ids.extend(run)
    req.update_finish_state(len(run))


def scheduler_output(return_logprob=False):
    extras = ("hidden_states", "routed_experts", "indexer_topk", "sampling_mask")
    return _GenerationStreamAccumulator(
        **{f"return_{extra}": False for extra in extras},
        return_logprob=return_logprob,
        spec_algorithm=SpeculativeAlgorithm.NONE,
        disaggregation_mode=DisaggregationMode.NULL,
        default_stream_interval=1,
        default_force_stream_interval=5,  # SGLang passes a whole reply on in parts too, at every 50 tokens.
        **OUTPUT_OPTIONS,
        is_request_level_customized_info_key=lambda key: False,
        current_weight_version="0",
    )


def new_detokenizer(tokenizer):
    detokenizer = object.__new__(detokenizer_manager.DetokenizerManager)
    detokenizer.tokenizer, detokenizer.vocab_size = tokenizer, len(tokenizer)
    detokenizer.decode_status, detokenizer.tool_close_token_ids = {}, ()
    if VERSION != "0.5.23":
        detokenizer.detokenize_state_table = DetokenizeStateTable(capacity=1000)
        detokenizer.decode_status = detokenizer.detokenize_state_table._states
    detokenizer.disable_tokenizer_batch_decode = detokenizer.is_tool_call_parser_gpt_oss = False
    return detokenizer
