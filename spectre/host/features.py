"""What SPECTRE does with each request field, route and server flag of SGLang.

A target asks `FIELDS` which requests go without drafts, and both roles ask `FLAGS` what to refuse. Tests fail
on a name that no row has, on a word that names nothing, and on a drafted field or route with no comparison.

A row is words and their treatment, and the first row that has a name holds. `*` stands for any text, and
`@1.0` marks a word that only that version has.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from spectre import host
from spectre.host.release import tables


@dataclass(frozen=True)
class Plain:
    """A request that it applies to gets no drafts, and is counted under this reason."""

    reason: str
    applies: Callable[[Any], Any]


@dataclass(frozen=True)
class Drafted:
    """It works with drafts, and replies are plain decoding's."""

    unless: Plain | None = None


@dataclass(frozen=True)
class SameAs:
    """SGLang turns it into this request field or route, or it only qualifies that one."""

    name: str


@dataclass(frozen=True)
class Refused:
    """A server with one of these roles does not start if this applies to the flag's value."""

    feature: str
    applies: Callable[[Any], Any] = bool
    roles: tuple[str, ...] = ("target", "draft")
    message: str = "the {role} role does not support {feature}; remove that setting"


DRAFTED = Drafted()
REFUSED_BY_SGLANG = "SGLang refuses it on a target"
UNRELATED = "no round of decoding depends on it"
Rows = dict[str, Any]
_TARGET, _DRAFT = ("target",), ("draft",)


def _is_short(req: Any) -> bool:
    return req.sampling_params.max_new_tokens - len(req.output_ids) <= 2


def _has_embeddings(req: Any) -> bool:
    return req.input_embeds is not None or req.positional_embed_overrides is not None


def _cannot_roll_back(req: Any) -> bool:
    if req.grammar is None:
        return False
    base, inner = host.BaseGrammarObject, getattr(req.grammar, "grammar", None)  # inside a reasoning wrapper
    return type(inner if isinstance(inner, base) else req.grammar).rollback is base.rollback


def _is_several(size: int | None) -> bool:
    return (size or 1) > 1


# Of GenerateReqInput, SamplingParams, and the OpenAI, Responses, Anthropic, Ollama and Vertex requests
FIELDS: Rows = {
    "max_new_tokens": Drafted(unless=Plain("short", _is_short)),
    # SGLang takes one mask, and runs a processor for one position, in each round.
    "return_sampling_mask": Plain("sampling_mask", lambda req: req.return_sampling_mask),
    "custom_logit_processor": Plain("custom_logit_processor", lambda req: req.custom_logit_processor),
    "input_embeds positional_embed_overrides": Plain("multimodal", _has_embeddings),
    "json_schema regex ebnf structural_tag": Drafted(unless=Plain("grammar_backend", _cannot_roll_back)),
    "beam_width watermark": REFUSED_BY_SGLANG,
    """
    text input_ids image_data session_params lora_path cache_salt extra_key n
    temperature top_p top_k min_p sampling_seed logit_bias custom_params
    frequency_penalty presence_penalty repetition_penalty min_new_tokens require_reasoning max_thinking_tokens
    stop stop_token_ids stop_regex ignore_eos no_stop_trim skip_special_tokens stream stream_interval
    return_logprob logprob_start_len top_logprobs_num token_ids_logprob return_text_in_logprobs
    return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64
    return_hidden_states return_routed_experts routed_experts_start_len
    """: DRAFTED,
    """
    prompt messages input instances instructions system template context raw suffix previous_response_id
    continue_final_message chat_template_kwargs task truncation
    """: SameAs("text"),
    """
    images video_data audio_data modalities use_audio_in_video video_config images_config mm_*
    *_dynamic_patch doc_split_options@1.0
    """: SameAs("image_data"),
    "max_tokens max_completion_tokens max_output_tokens": SameAs("max_new_tokens"),
    "min_tokens": SameAs("min_new_tokens"),
    "seed": SameAs("sampling_seed"),
    "stop_sequences stop_strs stop_str_max_len": SameAs("stop"),
    "stop_regex_strs stop_regex_max_len": SameAs("stop_regex"),
    "spaces_between_special_tokens": SameAs("skip_special_tokens"),
    "stream_options": SameAs("stream"),
    "logprobs include": SameAs("return_logprob"),
    "top_logprobs": SameAs("top_logprobs_num"),
    "echo": SameAs("logprob_start_len"),
    "sampling_logprobs_mode return_flat_raw_sampling_mask*@1.0": SameAs("return_sampling_mask"),
    "response_format format output_config": SameAs("json_schema"),
    "ebnf_full_assistant": SameAs("ebnf"),
    "tools tool_choice parallel_tool_calls max_tool_calls": SameAs("structural_tag"),
    "reasoning reasoning_effort thinking think separate_reasoning stream_reasoning": SameAs(
        "require_reasoning"
    ),
    "model lora_id": SameAs("lora_path"),
    # They hold other fields.
    "sampling_params options parameters": UNRELATED,
    # Only a prefill reads these.
    """
    multi_item_delimiter_indices token_indices_to_pool token_ids_logprob_rows@1.0 decision_layout@1.0
    bidir_prefix_len@1.0
    """: UNRELATED,
    # Only models with sparse attention give any, and a target refuses their attention backends.
    "return_indexer_topk": UNRELATED,
    # Where and when a request runs
    """
    priority session_id kv_hints routing_key *_dp_rank data_parallel_rank@0.5 bootstrap_* decode_tp_size
    http_worker_ipc need_wait_for_mm_inputs num_items_assigned encoder_* background service_tier keep_alive
    """: UNRELATED,
    # Names, records, what the reply repeats, and what SGLang takes but does not use
    """
    rid request_id conversation_id user metadata store betas best_of is_normalized log_metrics no_logs
    custom_labels external_trace_header received_time return_bytes return_entropy return_meta_info
    return_*token_ids return_*_details return_*_in_sglext
    """: UNRELATED,
}

# HTTP paths, the methods of --smg-grpc-mode's service, and what --grpc-port's server calls
ROUTES: Rows = {
    "/generate /v1/completions /v1/chat/completions /v1/responses /v1/messages": DRAFTED,
    "/api/generate /api/chat": DRAFTED,
    """
    /vertex_generate /v1/audio/transcriptions /v1/realtime /health /health_generate
    smg:Generate@0.5 grpc:submit_request@0.5
    """: SameAs("/generate"),
    "/invocations grpc:submit_openai_chat@0.5": SameAs("/v1/chat/completions"),
    "grpc:submit_openai_complete@0.5": SameAs("/v1/completions"),
    # A prefill answers these.
    """
    /encode /classify /v1/embeddings /v2/embed@1.0 /v1/classify /v1/score /v1/rerank /v1/decisions
    /v1/systemone smg:Embed@0.5 grpc:submit_openai_embed@0.5 grpc:submit_openai_classify@0.5
    grpc:submit_openai_score@0.5 grpc:submit_openai_rerank@0.5
    """: UNRELATED,
    # These generate nothing.
    """
    / /ping /ready /docs* /redoc /openapi.json /get_* /*_info /v1/models* /v1/loads /api/tags /api/show
    *tokenize /v1/messages/count_tokens /v1/responses/* /parse_function_call /separate_reasoning
    /abort_request /*_session /pause_generation /continue_generation /flush_cache /hicache/* /*weight*
    /*_memory_occupation /*load_lora_adapter* /*_external_corp* /*_elastic_ep /pd_role_switch /*_profile
    /*_expert_distribution_record /set_* /configure_logging /freeze_gc /slow_down /checkpoint/*@1.0
    /unified-cache/*@1.0 smg:Get*@0.5 smg:*Profile@0.5 smg:*LoRA*@0.5 smg:HealthCheck@0.5 smg:Abort@0.5
    smg:FlushCache@0.5 smg:SubscribeKvEvents@0.5
    """: UNRELATED,
}

# Of ServerArgs, where `group.*` is the rest of one of SGLang's groups. Capitals are environment variables.
FLAGS: Rows = {
    "speculative_algorithm": Refused(
        "--speculative-algorithm {value}", lambda name: (name or "SPECTRE").upper() != "SPECTRE"
    ),
    "pp_size": Refused("pipeline parallelism (--pp-size)", _is_several),
    "enable_dp_attention@0.5": Refused("DP attention (--enable-dp-attention)", roles=_DRAFT),
    "enable_pdmux@0.5": Refused("PD multiplexing (--enable-pdmux)"),
    # It would restore one runner's graphs, and a target has a runner for each width.
    "cuda_graph_persistence@1.0": Refused("--cuda-graph-persistence"),
    # The link's sockets and thread would not survive in a restored process.
    "checkpoint_prepare_on_startup@1.0": Refused("--checkpoint-prepare-on-startup"),
    # A plain round takes the snapshots that this leaves to the caller.
    "disable_mamba_decode_tracking@1.0": Refused("disable_mamba_decode_tracking"),
    # With these a token's KV depends on which tokens share its forward.
    "inkling2_loop_share_cache@1.0": Refused("--inkling2-loop-share-cache"),
    "training_free_loop@1.0": Refused("--training-free-loop"),
    "attn_dp_size": Refused("DP attention (--attn-dp-size)", _is_several, _DRAFT),
    # A target's attention groups agree on each round, so all must be there, and all must decode at once.
    "elastic_ep_backend": Refused("elastic expert parallelism (--elastic-ep-backend)", roles=_TARGET),
    "SGLANG_SCHEDULER_SKIP_ALL_GATHER": Refused("SGLANG_SCHEDULER_SKIP_ALL_GATHER", roles=_TARGET),
    "SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION": Refused(
        "SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION", roles=_TARGET
    ),
    "attn_cp_size dcp_size": Refused("context parallelism (--attn-cp-size, --dcp-size)", _is_several),
    "speculative_eagle_topk": Refused(
        "--speculative-eagle-topk above 1 (--spectre-mode auto shapes trees)", _is_several
    ),
    "speculative_draft_model_path": Refused("--speculative-draft-model-path (the drafter is a server)"),
    "speculative_adaptive": Refused("--speculative-adaptive (--spectre-mode auto adapts)"),
    "enable_watermark": Refused("watermarking (--enable-watermark)"),
    "dllm_algorithm": Refused("diffusion decoding (--dllm-algorithm)"),
    "enable_unified_memory": Refused("--enable-unified-memory"),
    "enable_hisparse": Refused("--enable-hisparse"),
    "SGLANG_RUST_SERVER": Refused("SGLANG_RUST_SERVER"),
    "disaggregation_mode": (
        Refused("PD disaggregation (--disaggregation-mode)", lambda mode: mode != "null", _DRAFT),
        Refused(
            "a prefill server",
            lambda mode: mode == "prefill",
            _TARGET,
            "{feature} verifies no drafts; give the target role to the decode server only",
        ),
    ),
    # The ranks then pad each batch by a count that they agree on as they schedule it.
    "moe_a2a_backend": Refused("--moe-a2a-backend", lambda name: name not in (None, "none"), _DRAFT),
    "moe_dense_tp_size": Refused("--moe-dense-tp-size", roles=_DRAFT),
    "radix_cache_backend enable_flexkv": Refused(
        "a custom prefix cache (--radix-cache-backend, --enable-flexkv)", roles=_DRAFT
    ),
    # A decode step keeps its latest tokens beside the recurrent state, where no verify and no copy looks.
    "enable_linear_replayssm": Refused("--enable-linear-replayssm"),
    # A verify does the same, where a target's plain rounds do not look.
    "enable_linear_replayssm_spec": Refused("--enable-linear-replayssm-spec", roles=_TARGET),
    # Such a state cannot be copied as it stands.
    "enable_int8_mamba_checkpoint": Refused("--enable-int8-mamba-checkpoint", roles=_DRAFT),
    "enable_mixed_chunk": Refused("--enable-mixed-chunk", roles=_TARGET),
    # SGLang can halve only EAGLE's verify.
    "enable_two_batch_overlap": Refused("--enable-two-batch-overlap", roles=_TARGET),
    "enable_nvidia_megakernel enable_amd_monokernel": Refused(
        "--enable-nvidia-megakernel and --enable-amd-monokernel",
        roles=_TARGET,
        message="a target cannot verify several widths in a megakernel; remove {feature}",
    ),
    "SGLANG_ENABLE_METADATA_GLUE_GRAPH": Refused("SGLANG_ENABLE_METADATA_GLUE_GRAPH", roles=_TARGET),
    """
    enable_lmcache enable_pd_role_switch disaggregation_decode_enable_radix_cache enable_kv_cache_sharding
    enable_return_aux_hidden_states speculative_use_block_verification enable_paged_experts dwdp_size
    enable_layernorm_sp weight_cache_mode
    """: REFUSED_BY_SGLANG,
    "enable_custom_logit_processor": SameAs("custom_logit_processor"),
    "sampling_mask_max_tokens": SameAs("return_sampling_mask"),
    # The round. `validation.py` holds the width and the attention backends to those that can verify.
    """
    speculative_num_steps speculative_num_draft_tokens speculative_attention_mode attention_backend
    decode_attention_backend prefill_attention_backend enable_lean_attention triton_attention_*
    cuda_graph_* disable_*cuda_graph* *torch_compile*
    disable_overlap_schedule enable_single_batch_overlap tp_size dp_size ep_size lora.* forward_hooks
    """: DRAFTED,
    # Sampling, and what a reply holds
    """
    sampling_backend grammar_backend constrained_json_* enable_deterministic_inference rl_on_policy_target
    enable_strict_thinking reasoning_parser tool_call_parser stream_interval incremental_streaming_output
    skip_tokenizer_init enable_return_hidden_states return_hidden_states_mode enable_return_routed_experts
    enable_prefill_weight_versions@1.0
    """: DRAFTED,
    # KV and recurrent states
    """
    context_length kv_cache_dtype page_size mem_fraction_static max_total_tokens max_running_requests*
    chunked_prefill_size retraction_policy *priority* disable_radix_cache radix_eviction_*
    strip_thinking_cache enable_streaming_session enable_session_radix_cache enable_page_major_kv_layout swa_*
    disable_hybrid_swa_memory enable_hierarchical_cache hicache_* *external_linker* enable_linker_mla_dedup
    enable_memory_saver disaggregation_decode_* num_reserved_decode_tokens kv_canary* mamba_*
    *_mamba_cache_* uses_mamba_radix_cache linear_attn_* hybrid_cache_checkpoints_level@1.0
    decode_state_free_radix_default@1.0
    """: DRAFTED,
    # They qualify something that is refused above, or belong to another speculative algorithm.
    """
    speculative_* uno_lora_path enable_multi_layer_eagle spec_trace_dir decoupled_spec_* watermark_* dllm_*
    *aux_hidden_state* pp_* enable_dynamic_chunking *cp_* *dp_* pdmux_config_path@0.5 sm_group_num@0.5
    hisparse_config lmcache_config_file flexkv_config_file linear_replayssm_cache_len int8_mamba_ckpt_size
    tbo_token_distribution_threshold *layernorm_sp* enable_draft_weights_cpu_backup
    """: UNRELATED,
    # They are for models with sparse attention, whose attention backends a target refuses.
    "*dsa_* dsv4_* *indexer* *_swa_bounded_replay c128_page_size *engram*@1.0": UNRELATED,
    # Only a prefill, or the choice of the next one, depends on these.
    """
    *prefill* schedule_* scheduler_recv_interval num_continuous_decode_steps max_queued_requests
    min_free_slots_delay *uniboost*@1.0 disable_chunked_prefix_cache flashinfer_mla_disable_ragged enable_mis
    disaggregation_* *encoder_* language_*only enable_adaptive_dispatch_to_encoder
    """: UNRELATED,
    # Kernels and their tools, which treat every row of a forward alike
    """
    *_gemm_* *flashinfer_autotune* enable_fused_qk_norm_rope enable_precise_embedding_interpolation
    enable_fp32_lm_head enable_tf32_matmul enable_profile_cuda_graph enable_cudagraph_gc debug_cuda_graph
    enable_weights_cpu_backup disable_outlines_disk_cache@0.5
    """: UNRELATED,
    "device.* model.* parallel.* exec.comm.* exec.moe.* exec.offload.*": UNRELATED,
    "mm.* serving.* observability.*": UNRELATED,
}


def words_of(rows: Rows) -> Iterator[tuple[str, Any]]:
    """Each word that holds for the installed version, with its treatments."""
    for words, treatments in rows.items():
        for word in words.split():
            name, _, version = word.partition("@")
            if tables.VERSION.startswith(version):
                for treatment in treatments if isinstance(treatments, tuple) else (treatments,):
                    yield name, treatment


_TREATMENTS = (each.unless if isinstance(each, Drafted) else each for each in FIELDS.values())
DECODED_PLAINLY = tuple(each for each in _TREATMENTS if isinstance(each, Plain))
REFUSALS = tuple((name, each) for name, each in words_of(FLAGS) if isinstance(each, Refused))
