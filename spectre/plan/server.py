"""What a running SGLang server says of itself, and what it would do in either role with default settings."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from spectre.bench.client import BASELINE
from spectre.bench.endpoint import BenchError, Endpoint
from spectre.bench.prompt_limit import model_file
from spectre.draft import tuning
from spectre.settings import Settings
from spectre.sim.machine import CPU_WIDTHS, GPU_WIDTHS
from spectre.target.placements import DRAFT_HEADROOM

CPU_TREES, CPU_TREE_BATCH = (2, 3, 4, 5, 6, 8, 12, 16), 4
GPU_TREES, GPU_TREE_TOKENS = (16, 32, 64), 128
_COMPACT_BACKENDS = ("fa3", "fa4", "trtllm_mha")
MASKING_BACKENDS = ("fa3", "flashinfer", "triton")
# In a model's configuration, the signs of experts, latent attention or chunks, each of which rules out trees.
_NO_TREES = ("num_experts", "num_local_experts", "n_routed_experts", "kv_lora_rank", "attention_chunk_size")
_RECURRENT = ("qwen3_next", "qwen3_5")
# The first call is answered without the scheduler, so even a busy server is quick at it.
_GREETING_SECONDS = 10
# Noise in the free memory, by which SGLang weighs a model, is far below this.
_CLEARLY_LARGER = 1.2


@dataclass
class Server:
    flag: str  # that named it
    endpoint: Endpoint
    model: dict[str, Any]  # /model_info
    info: dict[str, Any]  # /server_info, with the first rank's live state
    config: dict[str, Any] = field(default_factory=dict)  # the model's, if it is on this machine or the hub

    @classmethod
    def discover(cls, flag: str, url: str) -> Server:
        bare = Endpoint.at(url)
        try:
            model = bare.call("/model_info", timeout=_GREETING_SECONDS)
            info = bare.call("/server_info")
            endpoint = Endpoint.discover(url)
        except BenchError as error:
            fix = "" if "OPENAI_API_KEY" in str(error) else "; give the URL of a running SGLang server"
            raise BenchError(f"{flag}: {error}{fix}") from None
        if not (isinstance(model, dict) and isinstance(info, dict) and "max_total_num_tokens" in info):
            raise BenchError(f"{flag}: {bare.url} is not an SGLang server; name one itself, not a router")
        info |= next(iter(info.get("internal_states") or ()), {})
        file = model_file(model.get("model_path") or "", "config.json")
        config = json.loads(file.read_bytes()) if file else {}
        faults = {
            "serves no model that generates text": model.get("is_generation") is False,
            "is one half of a disaggregated pair": info.get("disaggregation_mode") in ("prefill", "decode"),
            "runs without a tokenizer": info.get("skip_tokenizer_init"),
        }
        for fault in filter(faults.get, faults):
            raise BenchError(f"{flag}: {endpoint.url} {fault}; name a plain server of that model")
        return cls(flag, endpoint, model, info, config | (config.get("text_config") or {}))

    def __post_init__(self) -> None:
        info, kind = self.info, self.model.get("model_type") or ""
        self.name, self.is_cpu = self.endpoint.model, info.get("device") == "cpu"
        self.tokenizer: str = self.model.get("tokenizer_path") or self.model["model_path"]
        # Under DP attention the ranks are parts of one replica, each with a pool of its own.
        ranks, has_groups = info.get("dp_size") or 1, info.get("enable_dp_attention")
        groups: int = max(ranks if has_groups else 1, info.get("attn_dp_size") or 1)
        self.replicas: int = 1 if has_groups else ranks
        # Of one replica. A rank on a CPU counts as a device, since SGLang does not report its cores.
        self.devices: int = (info.get("tp_size") or 1) * (info.get("pp_size") or 1)
        pool: int = info["max_total_num_tokens"]
        self.pool_tokens, self.context_tokens = groups * pool, min(self.endpoint.context_tokens or pool, pool)
        self.most_running: int = groups * (info.get("effective_max_running_requests_per_dp") or pool)
        # SGLang says so only while it has a prefix cache.
        self.is_recurrent = bool(info.get("uses_mamba_radix_cache")) or kind.startswith(_RECURRENT)

        # How it speculates today. A SPECTRE target does not, since our requests opt out.
        algorithm = str(info.get("speculative_algorithm") or "").upper()
        self.opt_out = {"custom_params": {"spectre": BASELINE}} if algorithm == "SPECTRE" else {}
        self.algorithm = "" if self.opt_out else algorithm
        self.width: int = (self.algorithm and info.get("speculative_num_draft_tokens")) or 1
        has_head = self.algorithm not in ("", "NGRAM")
        self.draft_steps: int = (info.get("speculative_num_steps") or 1) * has_head

        # As a target
        has_mrope = self.model.get("has_image_understanding") and kind.startswith(("qwen", "glm"))
        self._must_pad = bool(self.is_recurrent or has_mrope or info.get("enable_lora") or groups > 1)
        self.is_ragged = (self.is_cpu or self._has_graphs_on(_COMPACT_BACKENDS)) and not self._must_pad
        recurrent_widths = (1, 2, 3, 4) if self.is_cpu else (1, 2, 4)
        self.widths = recurrent_widths if self.is_recurrent else CPU_WIDTHS if self.is_cpu else GPU_WIDTHS

        # As a drafter
        settings, rows = Settings("draft"), int(self.most_running * tuning.ROW_SHARE)
        if self.is_recurrent and (states := info.get("max_mamba_cache_size")):
            rows = min(rows, int(states * settings.kv_share) // tuning.STATE_COPIES)
        self.draft_sequences = min(settings.max_batch_size, max(1, rows))
        self.draft_tokens = int(self.pool_tokens * settings.kv_share)
        self.draft_room = min(self.context_tokens, self.draft_tokens) - DRAFT_HEADROOM  # for one sequence

    def tree_widths(self, batch: int) -> tuple[int, ...]:
        """A model whose configuration is unknown is taken to verify chains."""
        config = self.config
        has_window = config.get("sliding_window") and config.get("use_sliding_window", True)
        if not config or has_window or any(map(config.get, _NO_TREES)) or self._must_pad:
            return ()
        if self.is_cpu:
            return CPU_TREES if batch <= CPU_TREE_BATCH else ()
        masks = self._has_graphs_on(MASKING_BACKENDS) and not self.info.get("enable_deterministic_inference")
        return tuple(width for width in GPU_TREES if masks and batch * width <= GPU_TREE_TOKENS)

    def steps_of(self, counts: dict[str, Any], tokens: int) -> int:
        """That it took to decode a reply of so many tokens, by its own `counts` if it speculates."""
        return (self.algorithm and counts.get("spec_verify_ct")) or tokens - 1

    def looks_larger_than(self, other: Server) -> bool:
        """By its weights. Other processes blur that figure on a CPU, so there it is by the KV of a token."""
        mine, theirs = (server.info.get("memory_usage") or {} for server in (self, other))
        if self.is_cpu or other.is_cpu:
            sizes = mine.get("kvcache", 0) / self.pool_tokens, theirs.get("kvcache", 0) / other.pool_tokens
        else:
            sizes = mine.get("weight", 0), theirs.get("weight", 0)
        return sizes[0] * self.devices > _CLEARLY_LARGER * sizes[1] * other.devices > 0

    def error(self, problem: object) -> BenchError:
        return BenchError(f"{self.flag}: {problem}")

    def _has_graphs_on(self, backends: tuple[str, ...]) -> bool:
        backend = self.info.get("prefill_attention_backend") or self.info.get("attention_backend")
        return backend in backends and not self.info.get("disable_cuda_graph")
