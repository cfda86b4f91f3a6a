"""Every name of SGLang 0.5 that SPECTRE imports, hooks or reaches into.

tests/host holds these tables against the installed SGLang and against our own source.
"""

VERSION = "0.5.23"

# A module, below sglang -> what `spectre.host` hands out from it
IMPORTS = {
    "srt.arg_groups": "choices",
    "srt.arg_groups.model_override_base": "get_default_attn_backend use_mla_backend",
    "srt.arg_groups.overrides": "declare_resolution model_config_of resolving_view",
    "srt.arg_groups.resolution_hooks": "register_resolution_hook",
    "srt.configs.hybrid_arch": "hybrid_gdn_config",
    "srt.configs.model_config": "get_hybrid_layer_ids",
    "srt.constants": "HEALTH_CHECK_RID_PREFIX",
    "srt.constrained.base_grammar_backend": "BaseGrammarObject GrammarMask",
    "srt.entrypoints.http_server": "app get_global_state",
    "srt.environ": "envs",
    "srt.layers.attention.attention_registry": "register_attention_backend",
    "srt.layers.attention.base_attn_backend": "AttentionBackend",
    "srt.layers.linear": "LinearBase",
    "srt.layers.quantization.unquant": "UnquantizedLinearMethod",
    "srt.layers.radix_attention": "AttentionType",
    "srt.layers.rotary_embedding.base": "RotaryEmbedding",
    "srt.layers.sampler": "apply_custom_logit_processor",
    "srt.layers.vocab_parallel_embedding": "VocabParallelEmbedding",
    "srt.managers.io_struct": "SetInternalStateReq SetInternalStateReqOutput",
    "srt.managers.overlap_utils": "FutureMap RelayPayload",
    "srt.managers.schedule_batch": "Req ReqKvInfo ScheduleBatch",
    "srt.managers.schedule_policy": "CLIP_MAX_NEW_TOKENS",
    "srt.managers.utils": "GenerationBatchResult",
    "srt.mem_cache.allocation": "get_last_loc_torch",
    "srt.mem_cache.allocation_sizing": "get_alloc_page_size get_alloc_reserve_per_decode",
    "srt.mem_cache.base_prefix_cache": "EvictParams",
    "srt.mem_cache.kv_cache_builder": "uses_ssm_state",
    "srt.mem_cache.swa_memory_pool": "SWAKVPool",
    "srt.model_executor.forward_batch_info": "CaptureHiddenMode ForwardBatch ForwardMode",
    "srt.model_executor.forward_context": "get_attn_backend",
    "srt.model_executor.model_runner_components.attention_backend_setup": "build_attention_backends",
    "srt.model_executor.runner.eager_runner": "EagerRunner",
    "srt.models.llama": "LlamaForCausalLM",
    "srt.models.qwen2": "Qwen2ForCausalLM",
    "srt.models.qwen3": "Qwen3ForCausalLM",
    "srt.platforms": "current_platform",
    "srt.platforms.cpu": "CpuDeviceMixin",
    "srt.platforms.device_mixin": "PlatformEnum",
    "srt.platforms.interface": "PlatformCapabilities SRTPlatform",
    "srt.plugins": "load_plugins",
    "srt.plugins.hook_registry": "HookRegistry HookType",
    "srt.runtime_context": "get_exec get_lora get_model get_parallel get_serving get_spec mamba_track_grid",
    "srt.server_args": "ServerArgs",
    "srt.speculative.base_spec_worker": "BaseSpecWorker",
    "srt.speculative.dflash_info": "DFlashVerifyInput",
    "srt.speculative.ragged_verify": "RaggedVerifyLayout ragged_verify_compact_enabled",
    "srt.speculative.spec_info": "SpeculativeAlgorithm",
    "srt.speculative.spec_registry": "CustomSpecAlgo",
    "srt.speculative.spec_utils": """
        commit_mamba_states_after_verify generate_token_bitmask prepare_mamba_track_for_verify
    """,
    "srt.utils": "is_pin_memory_available",
    "srt.utils.auth": "AuthLevel auth_level decide_request_auth",
    "srt.utils.hf_transformers_utils": "get_tokenizer",
}

# Our name in IMPORTS -> SGLang's, where the two differ
RENAMED: dict[str, str] = {}
# What we write anew for each version, and `spectre.host` hands out too -> its place below spectre.plugin
OURS = {
    "guard_as_admin": "control.guard_0_5:guard_as_admin",
    "ChainSampler": "target.sampler_0_5:ChainSampler",
}
# Our files that run only on this version
OWN_FILES: tuple[str, ...] = (
    "plugin/control/guard_0_5.py",
    "plugin/target/sampler_0_5.py",
    "plugin/target/penalties.py",
)
# Those of MEMBERS that this version lacks, and that a hook of ours sets
SUPPLIED: dict[str, str] = {}
# The model runner's member that every attention backend is bound to
SLOT_TRANSLATOR = "kv_index_translator"
# The distribution whose presence makes SGLang choose a CPU platform of its own
OWN_CPU_BUILD: str | None = None

# Arguments that not every version has, and that no role supports -> their name in the refusal
REFUSED = {
    "enable_dp_attention": "DP attention (--enable-dp-attention)",
    "enable_pdmux": "PD multiplexing (--enable-pdmux)",
}
# Our functions, below spectre.plugin, that refuse more on this version once the arguments are resolved
CHECKS: tuple[str, ...] = ()

BEFORE, AFTER, AROUND, REPLACE = "BEFORE", "AFTER", "AROUND", "REPLACE"
_SCHEDULER = "managers.scheduler.Scheduler"
_TOKENIZER = "managers.tokenizer_manager"

# SGLang's function, below sglang.srt -> (kind, our function, below spectre.plugin)
Hooks = dict[str, tuple[str, str]]

# In every process, with or without a role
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
_BOTH_TOKENIZERS: Hooks = {
    "server_args.PortArgs.init_new": (BEFORE, "control.route:install"),
    "utils.common.build_server_info": (AFTER, "control.admin_key:hide"),
}
# By SPECTRE's role, then by SGLang's name for the process.
BY_ROLE: dict[str, dict[str, Hooks]] = {
    "target": {
        "launcher": {
            "arg_groups.model_override_base._forces_eagle_topk_one": (
                AFTER,
                "target.algorithm:drafts_chains",
            ),
            "arg_groups.cuda_graph_hook.generate_decode_cuda_graph_batch_sizes": (
                AROUND,
                "target.graph_budget:list_plain_batch_sizes",
            ),
            "arg_groups.lora_hook.check_lora_speculative_compatibility": (
                REPLACE,
                "target.adapters:allow_adapters",
            ),
            "arg_groups.memory_hook.reserve_for_graph_mb": (AFTER, "target.graph_budget:reserve_for_widths"),
        },
        "scheduler": {
            **_BOTH_SCHEDULERS,
            "model_executor.runner.base_cuda_graph_runner.get_batch_sizes_to_capture": (
                AFTER,
                "target.graph_budget:limit_wide_graphs",
            ),
            "model_executor.model_runner.ModelRunner.init_decode_cuda_graph": (
                AROUND,
                "target.worker:recapture_every_width",
            ),
            "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner.get_spec_info": (
                AFTER,
                "target.verify:input_for_capture",
            ),
            "layers.attention.triton_backend.TritonAttnBackend.forward_extend": (
                AROUND,
                "target.windows:verify_as_decoded",
            ),
            "speculative.spec_info.create_dummy_verify_input": (AFTER, "target.verify:input_for_warm_up"),
            "mem_cache.allocation_sizing.get_req_to_token_extra_context_len": (
                AFTER,
                "target.verify:widen_rows",
            ),
            "disaggregation.decode.SchedulerDisaggregationDecodeMixin.get_next_disagg_decode_batch_to_run": (
                BEFORE,
                "lifecycle:take_decode_turn",
            ),
            f"{_SCHEDULER}.flush_cache": (AFTER, "lifecycle:renew_scopes"),
            "mem_cache.common.release_kv_cache": (BEFORE, "lifecycle:close_request"),
            "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
            "._resolve_spec_v2_tokens": (AFTER, "target.finishing:cut_runs"),
            "managers.scheduler_components.output_streamer._GenerationStreamAccumulator.accept": (
                AROUND,
                "target.detokenizing:hold_unsettled",
            ),
            "managers.schedule_batch.Req._check_str_based_finish": (
                BEFORE,
                "target.detokenizing:search_at_last_token",
            ),
            "speculative.spec_sampling_mask.validate_spec_sampling_mask_request": (
                AROUND,
                "target.plain_features:allow_sampling_masks",
            ),
            "managers.scheduler_components.metrics_reporter.SchedulerMetricsReporter.update_spec_metrics": (
                AFTER,
                "target.stock_metrics:correct_accept_rate",
            ),
        },
        "detokenizer": {
            "managers.detokenizer_manager.find_printable_text": (
                AFTER,
                "target.detokenizing:whole_characters",
            ),
        },
        "tokenizer": {
            **_BOTH_TOKENIZERS,
            f"{_TOKENIZER}.TokenizerManager._calculate_spec_decoding_metrics": (
                AFTER,
                "target.stock_metrics:correct_proposed_drafts",
            ),
        },
    },
    "draft": {
        "scheduler": {
            **_BOTH_SCHEDULERS,
            f"{_SCHEDULER}.flush_cache": (AFTER, "lifecycle:forget_flushed"),
            "mem_cache.kv_cache_configurator.KVCacheConfigurator._build_mha_kv_pool": (
                AROUND,
                "draft.window_pool:build_kv_pool",
            ),
            f"{_SCHEDULER}._should_defer_prefill": (AFTER, "lifecycle:hold_prefill"),
            "model_executor.model_runner.ModelRunner.forward": (AROUND, "lifecycle:carry_step"),
            f"{_SCHEDULER}.maybe_sleep_on_idle": (AROUND, "lifecycle:sleep_unless_busy"),
            "mem_cache.unified_radix_cache.UnifiedRadixCache.session_records": (
                AFTER,
                "lifecycle:add_records",
            ),
            "managers.scheduler_components.pool_stats_observer.SchedulerPoolStatsObserver"
            ".session_held_tokens": (AFTER, "lifecycle:add_block_slots"),
            "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
            ".record_weight_version_after_update": (AFTER, "lifecycle:forget_old_weights"),
        },
        "tokenizer": {
            **_BOTH_TOKENIZERS,
            f"{_TOKENIZER}.SignalHandler.sigterm_handler": (AFTER, "lifecycle:announce_leaving"),
        },
    },
}

_GATED_DELTA = "srt.layers.attention.linear.kernels.gdn_triton.TritonGDNKernel"
_CONVOLUTION = "kernels.ops.mamba.causal_conv1d_triton"
_STATES = "kernels.ops.mamba.mamba_state_scatter_triton"
_SPLIT = "kernels.ops.attention.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat"

# SGLang's function, below sglang -> (kind, our function, below spectre.cpu)
CPU_HOOKS: Hooks = {
    "srt.configs.model_config.ModelConfig._parse_quant_hf_config": (
        AROUND,
        "startup:read_quantization_from_cache",
    ),
    "srt.utils.numa_utils.init_threads_binding": (REPLACE, "threads:set_rank_threads"),
    # On AMX and ARM hosts this calls into the CPU build of sgl_kernel.
    "srt.distributed.bootstrap._init_cpu_threads_env": (REPLACE, "hooks:skip"),
    "srt.managers.scheduler.Scheduler.init_tp_model_worker": (BEFORE, "hooks:keep_torch_off_cuda"),
    "srt.model_loader.loader._initialize_model": (AFTER, "hooks:narrow_weights"),
    "srt.model_executor.model_runner_components.weight_updater._unsupported_derived_weight_cache_error": (
        REPLACE,
        "hooks:refuse_weight_update",
    ),
    "srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": (
        REPLACE,
        "hooks:copy_kv_with_torch",
    ),
    "srt.mem_cache.allocation.assign_req_to_token_pool_func": (REPLACE, "kernels:assign_request_slots"),
    # SGLang picks the torch version by the attention backend's name.
    "srt.mem_cache.allocation.get_last_loc": (REPLACE, "hooks:last_slots"),
    "srt.model_executor.model_runner.ModelRunner.init_lora_manager": (AROUND, "unpinned:run"),
    "srt.disaggregation.prefill.SchedulerDisaggregationPrefillMixin._send_kv_chunk": (AROUND, "unpinned:run"),
    "srt.lora.lora_manager.LoRAManager.prepare_lora_batch": (AROUND, "unpinned:run"),
    f"{_GATED_DELTA}.packed_decode": (REPLACE, "gated_delta:decode"),
    f"{_GATED_DELTA}.target_verify": (REPLACE, "gated_delta:verify"),
    f"{_GATED_DELTA}.extend": (REPLACE, "gated_delta:prefill"),
    "kernels.ops.attention.linear.fused_gdn_gating.fused_gdn_gating": (REPLACE, "gated_delta:gates"),
    f"{_CONVOLUTION}.causal_conv1d_fn": (REPLACE, "recurrent_layers:convolve_prompts"),
    f"{_CONVOLUTION}.causal_conv1d_update": (REPLACE, "recurrent_layers:convolve_round"),
    f"{_STATES}.scatter_mamba_states_after_mtp_verify": (REPLACE, "recurrent_layers:commit_states"),
    f"{_STATES}.track_mamba_states_all_layers": (REPLACE, "recurrent_layers:snapshot_states"),
    _SPLIT: (REPLACE, "recurrent_layers:split_by_head"),
    f"{_SPLIT}_contiguous": (REPLACE, "recurrent_layers:split_by_part"),
    "kernels.ops.attention.fla.fused_norm_gate.FusedRMSNormGated.forward": (
        REPLACE,
        "recurrent_layers:gated_norm",
    ),
    "kernels.ops.attention.fla.layernorm_gated.RMSNorm.forward": (REPLACE, "recurrent_layers:gated_norm"),
    "kernels.ops.elementwise.elementwise.fused_sigmoid_mul": (REPLACE, "recurrent_layers:gate_output"),
    "kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add": (
        REPLACE,
        "recurrent_layers:add_shared_expert",
    ),
    "kernels.ops.sampling.murmur_hash.murmur_hash32": (REPLACE, "kernels:murmur_hash32"),
    # It would send matrix products to Triton kernels.
    "srt.model_executor.model_runner.ModelRunner.maybe_enable_batch_invariant_mode": (REPLACE, "hooks:skip"),
}

# What we read, write, call or override on SGLang's objects: their class, below sglang.srt -> the names.
# A module or a function stands in where a name belongs to no class.
MEMBERS = {
    # The scheduler and its parts
    "managers.scheduler.Scheduler": """
        chunked_prefill_size chunked_req device device_module disable_radix_cache draft_worker enable_overlap
        forward_stream forward_stream_ctx grammar_manager idle_sleeper is_mixed_chunk last_batch
        max_prefill_tokens max_req_len max_running_requests max_total_num_tokens metrics_collector
        metrics_collector_context model_config new_token_ratio_tracker page_size req_to_token_pool
        running_batch schedule_stream spec_algorithm token_to_kv_pool_allocator tokenizer tp_worker tree_cache
        server_args truncation_align_size waiting_queue weight_updater
    """,
    "managers.scheduler_components.idle_sleeper.IdleSleeper": "poller",
    "managers.scheduler_components.metrics_reporter.SchedulerMetricsReporter": """
        spec_num_accept_tokens spec_num_cap_tokens spec_num_correct_drafts spec_num_forward_ct
    """,
    "managers.scheduler_components.new_token_ratio_tracker.NewTokenRatioTracker": "current",
    "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager": "offload_tags",
    "observability.metrics_collector.SchedulerMetricsCollector": "labels",
    "observability.metrics_collector.SchedulerMetricsCollectorContext": "current_scheduler_metrics_enabled",
    "distributed.parallel_state.GroupCoordinator": "broadcast cpu_group device_group ranks world_size",
    # The HTTP process and its messages
    "managers.tokenizer_manager.SignalHandler": "tokenizer_manager",
    "managers.tokenizer_manager.TokenizerManager": """
        auto_create_handle_loop server_args set_internal_state
    """,
    "entrypoints.http_server._GlobalState": "tokenizer_manager",
    "managers.tokenizer_control_mixin.TokenizerControlMixin.set_internal_state": """
        set_internal_state_communicator
    """,
    "utils.auth.AuthDecision": "allowed",
    "utils.auth.AuthLevel": "ADMIN_OPTIONAL",
    "managers.io_struct.BatchTokenIDOutput": "spec_num_cap_tokens spec_verify_ct",
    "managers.io_struct.GetInternalStateReqOutput": "internal_state",
    "managers.io_struct.SetInternalStateReq": "server_args",
    "managers.io_struct.SetInternalStateReqOutput": "rid updated",
    # Requests, batches and results
    "managers.schedule_batch.Req": """
        _check_str_based_finish _check_token_based_finish _stop_match_tail_len cache_salt
        check_match_stop_str_prefix custom_logit_processor eos_token_ids extra_key finished finished_len
        finished_reason grammar input_embeds is_prefill_only is_retracted kv multimodal_inputs
        origin_input_ids output_ids return_sampling_mask rid sampling_params seqlen skip_radix_cache_insert
        tail_str tokenizer
    """,
    "managers.schedule_batch.ReqKvInfo": """
        cache_protected_len kv_allocated_len kv_committed_len mamba_ping_pong_track_buffer mamba_pool_idx
        req_pool_idx
    """,
    "managers.schedule_batch.ScheduleBatch": """
        batch_is_full chunked_req device enable_overlap extend_lens extend_logprob_start_lens
        extend_num_tokens forward_mode has_grammar input_ids is_empty mamba_track_indices mamba_track_mask
        mamba_track_seqlens model_config multimodal_inputs orig_seq_lens out_cache_loc prefix_lens
        req_pool_indices req_pool_indices_cpu req_to_token_pool reqs return_logprob sampling_info seq_lens
        seq_lens_cpu seq_lens_sum spec_algorithm spec_info token_ids_logprobs token_to_kv_pool_allocator
        top_logprobs_nums tree_cache
    """,
    "managers.utils.GenerationBatchResult": """
        accept_lens can_run_cuda_graph cap_lens extra_keep_alive_refs logits_output new_seq_lens
        next_draft_input next_token_ids num_correct_drafts_per_req_cpu speculative_num_draft_tokens
    """,
    "model_executor.forward_batch_info.CaptureHiddenMode": "NULL",
    "model_executor.forward_batch_info.ForwardBatch": """
        batch_size capture_hidden_mode engram_history extend_seq_lens forward_mode init_new input_embeds
        input_ids mm_inputs ngram_embedding_info out_cache_loc replace_embeds req_pool_indices rids
        sampling_info seq_lens seq_lens_cpu seq_lens_sum spec_info
    """,
    "model_executor.forward_batch_info.ForwardMode": """
        DECODE EXTEND TARGET_VERIFY is_decode is_extend is_target_verify
    """,
    "utils.hf_transformers.common.attach_additional_stop_token_ids": "additional_stop_token_ids",
    # Sampling
    "sampling.sampling_params.SamplingParams": """
        custom_params frequency_penalty max_new_tokens min_new_tokens presence_penalty repetition_penalty
        stop_regex_strs stop_strs stop_token_ids
    """,
    "sampling.sampling_batch_info.SamplingBatchInfo": """
        acc_additive_penalties acc_scaling_penalties grammars
        has_custom_logit_processor is_all_greedy logit_bias min_ps sampling_mask_batch_indices sampling_seed
        temperatures top_ks top_ps vocab_size
    """,
    "layers.logits_processor.LogitsProcessorOutput": "next_token_logits next_token_logprobs",
    "constrained.base_grammar_backend.BaseGrammarObject": "move_vocab_mask rollback",
    "constrained.base_grammar_backend.GrammarMask": "apply",
    "constrained.grammar_manager.GrammarManager": "grammar_queue",
    "constrained.reasoner_grammar_backend.ReasonerGrammarObject": "grammar",
    # KV
    "mem_cache.allocator.base.BaseTokenToKVPoolAllocator": """
        alloc available_size free_group_begin free_group_end free_segment get_kvcache size
    """,
    "mem_cache.allocator.mamba.MambaSlotAllocator": "free",
    "mem_cache.base_prefix_cache.BasePrefixCache": "evict evictable_size page_size supports_mamba",
    "mem_cache.base_prefix_cache.EvictParams": "mamba_num num_tokens",
    "mem_cache.kv_cache_configurator.KVCacheConfigurator": "kv_cache_dtype pool_page_size",
    "mem_cache.kv_index_translator.KVIndexTranslator": "bind_and_verify_backends",
    "mem_cache.memory_pool.MHATokenToKVPool": """
        _init_kv_copy_and_warmup _kv_copy_config get_kv_buffer move_kv_cache use_hnd use_native_move_kv_cache
    """,
    "mem_cache.memory_pool.HybridReqToTokenPool": """
        enable_mamba_extra_buffer mamba_allocator mamba_initial_tracking_slots mamba_pool
        req_index_to_mamba_index_mapping
    """,
    "mem_cache.memory_pool.MambaPool": "clear_slots copy_from",
    "mem_cache.swa_memory_pool.SWAKVPool": """
        full_to_swa_index_mapping register_mapping translate_loc_from_full_to_swa
    """,
    "mem_cache.unified_radix_cache.UnifiedRadixCache": "mamba_evictable_size",
    "mem_cache.memory_pool.ReqToTokenPool": "alloc_rows available_size free_rows req_to_token size",
    # Forwards
    "managers.tp_worker.TpModelWorker": "forward_batch_generation model_runner",
    "model_executor.model_runner.ModelRunner": """
        attn_backend decode_cuda_graph_runner device kv_index_translator lora_manager model_config
        req_to_token_pool sampler server_args shared_read_done_event sliding_window_size spec_algorithm
        token_to_kv_pool use_mla_backend
    """,
    "model_executor.model_runner.ModelRunnerOutput": "can_run_graph logits_output",
    "model_executor.model_runner_components.attention_backend_setup.AttentionBackends": "attn_backend",
    "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner": """
        _capture_ragged_verify_layout capture_num_tokens captured_req_width max_bs
    """,
    "lora.lora_manager.LoRAManager": "lora_backend max_bs_in_decode_cuda_graph",
    "lora.backend.base_backend.BaseLoRABackend": "_moe_cg_buffer_max_bs",
    "lora.backend.triton_backend.TritonLoRABackend": "cuda_graph_batch_info cuda_graph_sgemm_batch_info",
    "lora.backend.triton_v2_backend.TritonV2LoRABackend": "decode_cuda_graph_batch_info",
    "utils.hf_transformers.config._apply_gemma4_attention_overrides": "swa_num_key_value_heads",
    "configs.model_config.ModelConfig": """
        attention_chunk_size context_len dtype get_total_num_kv_heads head_dim hf_config hf_text_config
        is_encoder_decoder is_generation is_hybrid_swa is_hybrid_swa_compress model_is_mrope model_path
        num_hidden_layers revision swa_head_dim swa_v_head_dim v_head_dim vocab_size
    """,
    # Speculation. Our classes override these, or imitate them where SGLang expects EAGLE's.
    "managers.overlap_utils.FutureMap": "needs_cpu_seq_lens publish resolve_seq_lens_cpu stash",
    "managers.overlap_utils.RelayPayload": "bonus_tokens",
    "speculative.base_spec_worker.BaseSpecWorker": "_draft_worker _target_worker init_cuda_graphs",
    "speculative.dflash_info.DFlashVerifyInput": """
        capture_hidden_mode draft_token positions ragged_verify_layout
    """,
    "speculative.ragged_verify.RaggedVerifyLayout": """
        extend_start_loc graph_num_tokens qo_indptr_device total_verify_tokens verify_lens verify_lens_cpu
    """,
    "speculative.eagle_info.EagleDraftInput": """
        bonus_tokens dsa_topk_indices filter_batch future_dsa_topk_indices_available future_indices
        hidden_states merge_batch topk_index topk_p
    """,
    "speculative.eagle_info.EagleVerifyInput": "tree_topk",
    "speculative.eagle_worker_v2.EAGLEWorkerV2": """
        forward_batch_generation speculative_num_draft_tokens speculative_num_steps
    """,
    "speculative.spec_info.SpeculativeAlgorithm": """
        carries_draft_hidden_states create_future_map from_string get_platform_worker_cls
        need_topk register
    """,
    "speculative.spec_registry.CustomSpecAlgo": """
        build_disagg_draft_input handle_server_args has_draft_kv supports_ragged_verify
    """,
    # Arguments and plugins
    "server_args.ServerArgs": """
        attention_backend attn_cp_size attn_dp_size chunked_prefill_size cuda_graph_config dcp_size
        decode_attention_backend disable_cuda_graph disable_cuda_graph_padding disable_hybrid_swa_memory
        disaggregation_decode_retraction_backup disaggregation_mode dllm_algorithm dp_size dtype
        enable_dp_attention enable_flexkv enable_hisparse enable_int8_mamba_checkpoint enable_linear_replayssm
        enable_lora enable_mixed_chunk enable_pdmux enable_unified_memory enable_watermark host lora_backend
        lora_paths max_mamba_cache_size max_running_requests max_total_tokens mem_fraction_static
        moe_runner_backend node_rank port pp_size prefill_attention_backend radix_cache_backend sleep_on_idle
        speculative_adaptive speculative_algorithm speculative_draft_model_path speculative_eagle_topk
        speculative_num_draft_tokens speculative_num_steps tp_size
    """,
    "arg_groups.choices": """
        add_attention_backend_choices add_deterministic_attention_backend_choices
        add_radix_supported_deterministic_attention_backend_choices
    """,
    "arg_groups.fields.exec_.ExecFeatures": """
        enable_memory_saver enable_return_indexer_topk enable_return_routed_experts features
    """,
    "arg_groups.fields.exec_.ExecKernel": """
        attention_backend decode_attention_backend kernel prefill_attention_backend
    """,
    "arg_groups.fields.lora.Lora": "enable_lora",
    "arg_groups.fields.model.Model": "revision trust_remote_code",
    "arg_groups.fields.parallel.Parallel": "tp_group tp_rank tp_size",
    "arg_groups.fields.serving.Serving": "admin_api_key skip_server_warmup tokenizer_path",
    "arg_groups.fields.spec.Spec": """
        speculative_algorithm speculative_attention_mode speculative_num_draft_tokens
    """,
    "arg_groups.memory_hook": "handle_gpu_memory_settings",
    "arg_groups.serving_hook": "handle_missing_default_values handle_other_validations",
    "environ.EnvField": "get",
    "environ.Envs": """
        SGLANG_ENABLE_METADATA_GLUE_GRAPH SGLANG_EXTERNAL_MODEL_PACKAGE SGLANG_PLATFORM SGLANG_PLUGINS
        SGLANG_RUST_SERVER
    """,
    "model_executor.cuda_graph_config.CudaGraphConfig": "decode",
    "model_executor.cuda_graph_config.PhaseConfig": "backend bs",
    "plugins.hook_registry.HookRegistry": "_apply_target _patched register",
    "runtime_context._ConfigBag": "override",
    # The CPU platform
    "platforms.cpu.CpuDeviceMixin": "_enum get_device",
    "platforms.device_mixin.PlatformEnum": "OOT",
    "platforms.interface.PlatformCapabilities": "supports_triton",
    "platforms.interface.SRTPlatform": """
        apply_server_args_defaults capabilities get_default_attention_backend get_torch_profiler_activity
        get_torch_profiler_activity_str is_out_of_tree post_load_model support_mamba_cache_extra_buffer
        supports_speculative_algorithm
    """,
    "layers.attention.base_attn_backend.AttentionBackend": """
        forward_decode forward_extend init_forward_metadata support_triton
    """,
    "layers.layernorm.RMSNorm": "variance_epsilon weight",
    "layers.linear.ColumnParallelLinear": "bias",
    "layers.linear.LinearBase": "params_dtype quant_method",
    "layers.quantization.unquant.UnquantizedEmbeddingMethod": "apply embedding",
    "layers.radix_attention.AttentionType": "DECODER",
    "layers.radix_attention.RadixAttention": """
        attn_type is_cross_attention layer_id qk_head_dim scaling sliding_window_size tp_k_head_num
        tp_q_head_num
    """,
    "layers.rotary_embedding.base.RotaryEmbedding": """
        cos_sin_cache forward_native head_size is_neox_style rotary_dim
    """,
    "mem_cache.memory_pool.MambaPool.SpeculativeState": """
        conv intermediate_conv_window intermediate_ssm temporal
    """,
    "models.qwen3_next.FusedRMSNormGated": "activation eps",
    "models.registry.import_model_classes": "EntryClass",
    # Qwen's modules have the same names as Llama's, and Qwen3's two more.
    "models.llama.LlamaAttention": "attn head_dim num_heads num_kv_heads o_proj qkv_proj rotary_emb",
    "models.llama.LlamaDecoderLayer": "input_layernorm mlp post_attention_layernorm self_attn",
    "models.llama.LlamaForCausalLM": "lm_head model",
    "models.llama.LlamaMLP": "down_proj gate_up_proj",
    "models.llama.LlamaModel": "embed_tokens forward layers norm",
    "models.qwen3.Qwen3Attention": "k_norm q_norm",
}
