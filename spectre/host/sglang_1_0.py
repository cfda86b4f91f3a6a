"""How SGLang 1.0 differs from 0.5, whose module explains each table."""

from spectre.host import sglang_0_5 as old
from spectre.host.differences import entries, names
from spectre.host.sglang_0_5 import AFTER, AROUND, BEFORE, REPLACE

VERSION = "1.0.1"

IMPORTS = names(
    old.IMPORTS,
    gone={
        "srt.constrained.base_grammar_backend": "GrammarMask",
        "srt.layers.sampler": "apply_custom_logit_processor",
        "srt.managers.schedule_batch": "PROMPT_TAIL_LEN ReqKvInfo",
        "srt.managers.schedule_policy": "CLIP_MAX_NEW_TOKENS",
        "srt.speculative.spec_utils": "generate_token_bitmask",
        "srt.utils": "require_mlp_sync",
        "srt.utils.auth": "auth_level",
        "srt.utils.hf_transformers_utils": "get_tokenizer",
        "utils": "find_printable_text",
    },
    new={
        "srt.configs.model_config": "is_unlimited_ocr_v2",
        "srt.hf_transformers.tokenizer": "get_tokenizer",
        "srt.layers.dp_attention": "require_mlp_sync",
        "srt.managers.incremental_detokenize": "PROMPT_TAIL_LEN find_printable_text",
        "srt.managers.req": "ReqKvInfo",
        "srt.managers.scheduler_components.prefill_admission": "CLIP_MAX_NEW_TOKENS",
        "srt.managers.scheduler_components.state_check": "CheckPhase",
        "srt.runtime_context": "get_schedule",
        "srt.sampling.host_verify_tree": "HostVerifyTree",
        "srt.sampling.verify_rows": "VerifyRows",
        "srt.utils.auth": "AUTH_LEVELS",
    },
)
RENAMED = entries(
    old.RENAMED, gone=("PROMPT_TAIL_LEN",), new={"get_alloc_reserve_per_decode": "get_decode_ahead"}
)
OURS = {
    **old.OURS,
    "ChainSampler": "target.sampler_1_0:ChainSampler",
    "guard_as_admin": "control.guard_1_0:guard_as_admin",
}
SLOT_TRANSLATOR = "runner_ids"
OWN_CPU_BUILD = "sglang-cpu"
WORKERS_GUARD_ADMIN_KEY = True

CHECKS = ("limits_1_0:check",)

LAUNCH = old.LAUNCH
# It no longer asks for pinned memory.
CPU_HOOKS = entries(
    old.CPU_HOOKS,
    gone=("srt.disaggregation.prefill.SchedulerDisaggregationPrefillMixin._send_kv_chunk",),
    new={},
)
_RESULTS = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
_TARGET, _DRAFT = old.BY_ROLE["target"], old.BY_ROLE["draft"]
_BOTH_SCHEDULERS = {"managers.scheduler.Scheduler.init_overlap": (BEFORE, "supplied:say_if_it_overlaps")}
_HIDING_THE_KEY = ("utils.common.build_server_info",)  # It keeps the admin key out of /server_info itself.
BY_ROLE = {
    "draft": {
        **_DRAFT,
        "scheduler": entries(
            _DRAFT["scheduler"],
            gone=("managers.scheduler.Scheduler.flush_cache",),
            new={
                **_BOTH_SCHEDULERS,
                "managers.scheduler_components.invariant_checker.SchedulerInvariantChecker.run": (
                    BEFORE,
                    "supplied:forget_before_checks",
                ),
            },
        ),
        "tokenizer": entries(_DRAFT["tokenizer"], gone=_HIDING_THE_KEY, new={}),
    },
    "target": {
        **_TARGET,
        "tokenizer": entries(
            _TARGET["tokenizer"],
            # Its workers load plugins themselves.
            gone=(*_HIDING_THE_KEY, "managers.multi_tokenizer_mixin.write_data_for_multi_tokenizer"),
            new={},
        ),
        "scheduler": entries(
            _TARGET["scheduler"],
            gone=(
                # Its rows are wide enough now.
                "mem_cache.allocation_sizing.get_req_to_token_extra_context_len",
                f"{_RESULTS}._resolve_spec_v2_tokens",
            ),
            new={
                **_BOTH_SCHEDULERS,
                "sampling.sampling_params_pool._any_row_with_seed": (
                    REPLACE,
                    "target.plain_features:allow_seeds",
                ),
                f"{_RESULTS}._settle_spec_v2_verify": (AFTER, "target.finishing:cut_settled_runs"),
                # It goes on from a snapshot of a recurrent state by itself.
                "session.streaming_session.StreamingSession.try_cache_finished_req": (
                    AROUND,
                    "target.sessions:keep_written_kv",
                ),
                "model_executor.forward_batch_info.ForwardBatch.init_new": (
                    BEFORE,
                    "target.verify:pass_on_layout",
                ),
            },
        ),
        "detokenizer": entries(
            _TARGET["detokenizer"],
            gone=("managers.detokenizer_manager.find_printable_text",),
            new={
                "managers.incremental_detokenize.find_printable_text": (
                    AFTER,
                    "target.detokenizing:whole_characters",
                )
            },
        ),
    },
}
