"""Every name of SGLang 0.5 that SPECTRE imports or hooks. tests/host holds them against the installed one."""

VERSION = "0.5.23"

# A module, below sglang -> what `spectre.host` hands out from it
IMPORTS = {
    "kernels.ops.sampling.murmur_hash": "murmur_hash32",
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
    "srt.layers.dp_attention": "memcpy_cpu",
    "srt.layers.linear": "LinearBase",
    "srt.layers.quantization.unquant": "UnquantizedLinearMethod",
    "srt.layers.radix_attention": "AttentionType",
    "srt.layers.rotary_embedding.base": "RotaryEmbedding",
    "srt.layers.sampler": "CUSTOM_SAMPLERS apply_custom_logit_processor",
    "srt.layers.vocab_parallel_embedding": "VocabParallelEmbedding",
    "srt.managers.io_struct": "SetInternalStateReq SetInternalStateReqOutput",
    "srt.managers.overlap_utils": "FutureMap RelayPayload",
    "srt.managers.schedule_batch": "PROMPT_TAIL_LEN Req ReqKvInfo ScheduleBatch",
    "srt.managers.schedule_policy": "CLIP_MAX_NEW_TOKENS",
    "srt.managers.tokenizer_manager": "PER_TOKEN_META_INFO",
    "srt.managers.utils": "GenerationBatchResult",
    "srt.mem_cache.allocation": "alloc_for_spec_decode get_last_loc_torch",
    "srt.mem_cache.allocation_sizing": "get_alloc_page_size get_alloc_reserve_per_decode",
    "srt.mem_cache.base_prefix_cache": "EvictParams",
    "srt.mem_cache.common": "evict_from_tree_cache",
    "srt.mem_cache.kv_cache_builder": "uses_ssm_state",
    "srt.mem_cache.memory_pool": "MHATokenToKVPool",
    "srt.mem_cache.swa_memory_pool": "SWAKVPool",
    "srt.model_executor.forward_batch_info": "CaptureHiddenMode ForwardBatch ForwardMode",
    "srt.model_executor.forward_context": "get_attn_backend",
    "srt.model_executor.model_runner_components.attention_backend_setup": "build_attention_backends",
    "srt.model_executor.runner.eager_runner": "EagerRunner",
    "srt.models.deepseek_common.attention_backend_handler": "AttentionBackendRegistry AttnForwardMethod",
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
    "srt.sampling.sampling_params": "SamplingParams",
    "srt.server_args": "ServerArgs",
    "srt.speculative.base_spec_worker": "BaseSpecWorker",
    "srt.speculative.dflash_info": "DFlashVerifyInput",
    "srt.speculative.ragged_verify": "RaggedVerifyLayout ragged_verify_compact_enabled",
    "srt.speculative.spec_info": "SpeculativeAlgorithm",
    "srt.speculative.spec_registry": "CustomSpecAlgo",
    "srt.speculative.spec_utils": """
        commit_mamba_states_after_verify generate_token_bitmask prepare_mamba_track_for_verify
    """,
    "srt.utils": "DynamicGradMode is_pin_memory_available require_mlp_sync",
    "srt.utils.auth": "AuthLevel auth_level decide_request_auth",
    "srt.utils.hf_transformers_utils": "get_tokenizer",
    "srt.utils.patch_tokenizer": "decode_without_hf_kwargs",
    "utils": "find_printable_text",
}

# Our name in IMPORTS -> SGLang's, where the two differ
RENAMED = {
    "CUSTOM_SAMPLERS": "_CUSTOM_SAMPLER_FACTORIES",
    "PER_TOKEN_META_INFO": "_INCREMENTAL_STREAMING_META_INFO_KEYS",
    "PROMPT_TAIL_LEN": "INIT_INCREMENTAL_DETOKENIZATION_OFFSET",
}
# What we write anew for each version, and `spectre.host` hands out too -> its place below spectre.plugin
OURS = {
    "guard_as_admin": "control.guard_0_5:guard_as_admin",
    "ChainSampler": "target.sampler_0_5:ChainSampler",
}
# The model runner's member that every attention backend is bound to
SLOT_TRANSLATOR = "kv_index_translator"
# The distribution whose presence makes SGLang choose a CPU platform of its own
OWN_CPU_BUILD: str | None = None

# Whether several HTTP workers check --admin-api-key, and keep it out of /server_info
WORKERS_GUARD_ADMIN_KEY = False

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
            "model_executor.forward_batch_info.ForwardBatch.post_forward_mlp_sync_batch": (
                BEFORE,
                "target.verify:forget_idle_input",
            ),
            "layers.attention.triton_backend.TritonAttnBackend.forward_extend": (
                AROUND,
                "target.windows:verify_as_decoded",
            ),
            "speculative.eagle_utils.eagle_prepare_for_decode": (AFTER, "target.tree_room:prepare_room"),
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
            "session.session_controller.Session.create_req": (AFTER, "target.consent:inherit_from_session"),
            "mem_cache.common.release_kv_cache": (BEFORE, "lifecycle:close_request"),
            "session.streaming_session.StreamingSession.try_cache_finished_req": (
                AROUND,
                "target.sessions:keep_no_recurrent_state",
            ),
            "disaggregation.decode_kvcache_offload_manager.DecodeKVCacheOffloadManager"
            "._release_finished_req": (BEFORE, "lifecycle:close_offloaded"),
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
            "managers.scheduler_components.metrics_reporter.SchedulerMetricsReporter.report_decode_stats": (
                AROUND,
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
            f"{_TOKENIZER}.TokenizerManager.generate_request": (BEFORE, "target.consent:mark_request"),
            "entrypoints.openai.serving_transcription.OpenAIServingTranscription.handle_websocket": (
                BEFORE,
                "target.consent:note_websocket",
            ),
            "managers.multi_tokenizer_mixin.write_data_for_multi_tokenizer": (
                BEFORE,
                "target.consent:load_in_workers",
            ),
            f"{_TOKENIZER}.TokenizerManager._calculate_spec_decoding_metrics": (
                AFTER,
                "target.stock_metrics:correct_proposed_drafts",
            ),
            "entrypoints.openai.serving_chat.OpenAIServingChat._generate_chat_stream": (
                BEFORE,
                "target.chunks:note_chat",
            ),
            "entrypoints.openai.serving_responses.OpenAIServingResponses"
            ".responses_stream_generator_non_harmony": (BEFORE, "target.chunks:note_responses"),
            f"{_TOKENIZER}.TokenizerManager._send_one_request": (BEFORE, "target.chunks:prepare"),
            f"{_TOKENIZER}.TokenizerManager._stream_one_response": (AFTER, "target.chunks:cut_anew"),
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
            "lora.lora_manager.LoRAManager.prepare_lora_batch": (AROUND, "draft.adapters:route_rows"),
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
_GROUP = "srt.distributed.parallel_state.GroupCoordinator"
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
    # Under --enable-strict-thinking it masks the requests that have no grammar.
    "srt.constrained.xgrammar_backend.XGrammarGrammarBackend.apply_vocab_mask": (
        REPLACE,
        "hooks:mask_tokens",
    ),
    "srt.mem_cache.allocation.assign_req_to_token_pool_func": (REPLACE, "kernels:assign_request_slots"),
    # SGLang picks the torch version by the attention backend's name.
    "srt.mem_cache.allocation.get_last_loc": (REPLACE, "hooks:last_slots"),
    "srt.model_executor.model_runner.ModelRunner.init_lora_manager": (AROUND, "unpinned:run"),
    "srt.disaggregation.prefill.SchedulerDisaggregationPrefillMixin._send_kv_chunk": (AROUND, "unpinned:run"),
    "srt.model_executor.forward_batch_info.ForwardBatch.prepare_mlp_sync_batch": (AROUND, "unpinned:run"),
    # They would call operators that SGLang registers only for accelerators.
    f"{_GROUP}.all_gather_into_tensor": (REPLACE, "hooks:all_gather"),
    f"{_GROUP}.reduce_scatter_tensor": (REPLACE, "hooks:reduce_scatter"),
    # Only NCCL has that exchange.
    "srt.layers.moe.utils.should_use_dp_reduce_scatterv": (REPLACE, "hooks:skip"),
    "srt.layers.dp_attention.memcpy": (REPLACE, "hooks:copy_rows"),
    "srt.layers.moe.fused_moe_native.moe_forward_native": (AROUND, "experts:run_own"),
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
