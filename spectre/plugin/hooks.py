"""Where SPECTRE attaches to SGLang. A server without a role gets only the hooks that read the flags."""

from __future__ import annotations

import pkgutil
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from spectre.settings import SettingsError

SUPPORTED_SGLANG = "0.5.23"

BEFORE, AFTER, AROUND = HookType.BEFORE, HookType.AFTER, HookType.AROUND
_SCHEDULER = "managers.scheduler.Scheduler"
_TOKENIZER = "managers.tokenizer_manager"

# SGLang's name, below sglang.srt -> (kind, our name, below spectre.plugin)
Hooks = dict[str, tuple[HookType, str]]

LAUNCH: Hooks = {
    "server_args.ServerArgs.add_cli_args": (AFTER, "flags:add_flags"),
    "server_args.ServerArgs.from_cli_args": (AFTER, "flags:read_flags"),
    "utils.server_args_config_parser.ConfigArgumentMerger.merge_config_with_args": (
        AFTER,
        "flags:prefer_command_line",
    ),
    "runtime_context.publish": (BEFORE, "hooks:attach_role"),
}
_BOTH_SCHEDULERS: Hooks = {
    f"{_SCHEDULER}.__init__": (AFTER, "lifecycle:start"),
    f"{_SCHEDULER}.get_next_batch_to_run": (BEFORE, "lifecycle:take_turn"),
    f"{_SCHEDULER}._record_scheduler_state_for_paused_engine": (AFTER, "lifecycle:housekeep"),
    f"{_SCHEDULER}.get_internal_state": (AFTER, "lifecycle:add_status"),
    f"{_SCHEDULER}.set_internal_state": (AROUND, "lifecycle:retune"),
}
# By SPECTRE's role, then by SGLang's name for the process.
BY_ROLE: dict[str, dict[str, Hooks]] = {
    "target": {
        "launcher": {
            "arg_groups.model_override_base._forces_eagle_topk_one": (AFTER, "algorithm:drafts_chains"),
            "arg_groups.cuda_graph_hook.generate_decode_cuda_graph_batch_sizes": (
                AROUND,
                "graph_budget:list_plain_batch_sizes",
            ),
            "arg_groups.memory_hook.reserve_for_graph_mb": (AFTER, "graph_budget:reserve_for_widths"),
        },
        "scheduler": {
            **_BOTH_SCHEDULERS,
            "model_executor.runner.base_cuda_graph_runner.get_batch_sizes_to_capture": (
                AFTER,
                "graph_budget:limit_wide_graphs",
            ),
            "model_executor.model_runner.ModelRunner.init_decode_cuda_graph": (
                AROUND,
                "worker:recapture_every_width",
            ),
            "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner.get_spec_info": (
                AFTER,
                "verify:input_for_capture",
            ),
            "speculative.spec_info.create_dummy_verify_input": (AFTER, "verify:input_for_warm_up"),
            "mem_cache.allocation_sizing.get_req_to_token_extra_context_len": (AFTER, "verify:widen_rows"),
            "mem_cache.common.release_kv_cache": (BEFORE, "lifecycle:close_request"),
            "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
            "._resolve_spec_v2_tokens": (AFTER, "finishing:cut_runs"),
            "managers.scheduler_components.output_streamer._GenerationStreamAccumulator.accept": (
                AROUND,
                "detokenizing:hold_unsettled",
            ),
            "managers.schedule_batch.Req._check_str_based_finish": (
                BEFORE,
                "detokenizing:search_at_last_token",
            ),
            "speculative.spec_sampling_mask.validate_spec_sampling_mask_request": (
                AROUND,
                "plain_features:allow_sampling_masks",
            ),
            "managers.scheduler_components.metrics_reporter.SchedulerMetricsReporter.update_spec_metrics": (
                AFTER,
                "stock_metrics:correct_accept_rate",
            ),
        },
        "detokenizer": {
            "managers.detokenizer_manager.find_printable_text": (AFTER, "detokenizing:whole_characters"),
        },
        "tokenizer": {
            f"{_TOKENIZER}.TokenizerManager._calculate_spec_decoding_metrics": (
                AFTER,
                "stock_metrics:correct_proposed_drafts",
            ),
        },
    },
    "draft": {
        "scheduler": {
            **_BOTH_SCHEDULERS,
            f"{_SCHEDULER}.flush_cache": (AFTER, "lifecycle:forget_flushed"),
            f"{_SCHEDULER}.maybe_sleep_on_idle": (AROUND, "lifecycle:sleep_unless_busy"),
            "mem_cache.unified_radix_cache.UnifiedRadixCache.session_records": (
                AFTER,
                "lifecycle:add_records",
            ),
        },
        "tokenizer": {f"{_TOKENIZER}.SignalHandler.sigterm_handler": (AFTER, "lifecycle:announce_leaving")},
    },
}

_attached: set[str] = set()


def register_launch_hooks() -> None:
    for target, (kind, name) in LAUNCH.items():
        HookRegistry.register(f"sglang.srt.{target}", pkgutil.resolve_name(f"spectre.plugin.{name}"), kind)
    register_resolution_hook("handle_missing_default_values")(_prepare_to_resolve)
    register_resolution_hook("handle_other_validations")(_validate)


def require_launch_hooks() -> None:
    """SGLang logs a failed hook and carries on, which would give a server that starts and never drafts."""
    for target in LAUNCH:
        if f"sglang.srt.{target}" not in HookRegistry._patched:
            raise _unsupported(target)


def require_role_hooks(role: str) -> None:
    """Finds each target in the launcher, so that a missing one is reported before any weights load."""
    for hooks in BY_ROLE[role].values():
        for target in hooks:
            owner, _, attribute = f"sglang.srt.{target}".rpartition(".")
            try:
                getattr(pkgutil.resolve_name(owner), attribute)
            except (ImportError, AttributeError):
                raise _unsupported(target) from None


def attach_role(server_args: Any, *args: Any, role: str = "", **kwargs: Any) -> None:
    """Runs when a process learns its arguments, which is before it builds anything that we hook."""
    from spectre.plugin.flags import settings_of

    settings = settings_of(server_args)
    if settings is None:
        return
    for target, (kind, name) in BY_ROLE[settings.role].get(role, {}).items():
        if target not in _attached:
            hook = pkgutil.resolve_name(f"spectre.plugin.{name}")
            try:
                # Unlike apply_hooks, this reports failure, and works on a target that is already patched.
                HookRegistry._apply_target(f"sglang.srt.{target}", [(kind, hook, None)])
            except Exception as error:
                raise _unsupported(target) from error
            _attached.add(target)


def _prepare_to_resolve(server_args: Any, previous: Any) -> None:
    from spectre.plugin.flags import settings_of, stopping_on_error

    with stopping_on_error(getattr(server_args, "_spectre_from_cli", False)):
        attach_role(server_args, role="launcher")
    if settings_of(server_args) is not None and server_args.speculative_eagle_topk == 1:
        # It goes without saying, and said this early it would cost a paged server its best backend.
        declare_resolution(server_args, "spectre", speculative_eagle_topk=None)
    previous(server_args)


def _validate(server_args: Any, previous: Any) -> None:
    from spectre.plugin.flags import settings_of, stopping_on_error
    from spectre.plugin.validation import check_resolved

    previous(server_args)
    settings = settings_of(server_args)
    if settings is not None:
        with stopping_on_error(getattr(server_args, "_spectre_from_cli", False)):
            require_launch_hooks()
            check_resolved(server_args, settings)
            require_role_hooks(settings.role)


def _unsupported(target: str) -> SettingsError:
    return SettingsError(
        f"cannot hook sglang.srt.{target}; install the supported version, sglang=={SUPPORTED_SGLANG}"
    )
