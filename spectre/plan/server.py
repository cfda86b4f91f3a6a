"""What a running SGLang server says of itself."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from spectre.bench.endpoint import BenchError, Endpoint
from spectre.bench.prompt_limit import model_file

_COMPACT_BACKENDS = ("fa3", "fa4", "trtllm_mha")
MASKING_BACKENDS = ("fa3", "flashinfer", "triton")
# In a model's configuration, the signs of experts, latent attention or chunks, each of which rules out trees.
_NO_TREES = ("num_experts", "num_local_experts", "n_routed_experts", "kv_lora_rank", "attention_chunk_size")
# The first call is answered without the scheduler, so even a busy server is quick at it.
_GREETING_SECONDS = 10
# Noise in the free memory, by which SGLang weighs a model, is far below this.
_CLEARLY_LARGER = 1.2


@dataclass(frozen=True)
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
        server = cls(flag, endpoint, model, info, config | (config.get("text_config") or {}))
        server._check_decodes_plainly()
        return server

    @property
    def name(self) -> str:
        return self.endpoint.model

    @property
    def tokenizer(self) -> str:
        return self.model.get("tokenizer_path") or self.model["model_path"]

    @property
    def is_cpu(self) -> bool:
        return self.info.get("device") == "cpu"

    @property
    def replicas(self) -> int:
        """Under DP attention the ranks are parts of one."""
        return 1 if self.info.get("enable_dp_attention") else self.info.get("dp_size") or 1

    @property
    def devices(self) -> int:
        """Of one replica. A rank on a CPU counts as one, since SGLang does not report its cores."""
        return (self.info.get("tp_size") or 1) * (self.info.get("pp_size") or 1)

    @property
    def pool_tokens(self) -> int:
        return self.info["max_total_num_tokens"]

    @property
    def context_tokens(self) -> int:
        return min(self.endpoint.context_tokens or self.pool_tokens, self.pool_tokens)

    @property
    def most_running(self) -> int:
        """In one replica."""
        return self.info.get("effective_max_running_requests_per_dp") or self.pool_tokens

    @property
    def is_recurrent(self) -> bool:
        """SGLang says so only while it has a prefix cache."""
        return bool(self.info.get("uses_mamba_radix_cache")) or self._kind.startswith(
            ("qwen3_next", "qwen3_5")
        )

    @property
    def is_ragged(self) -> bool:
        """Whether it would verify a length for each request, as a target with default settings."""
        return (self.is_cpu or self._has_graphs_on(_COMPACT_BACKENDS)) and not self._must_pad

    @property
    def verifies_trees(self) -> bool:
        """Whether it would, as such a target. A model whose configuration is unknown is taken not to."""
        config = self.config
        has_window = config.get("sliding_window") and config.get("use_sliding_window", True)
        if not config or has_window or any(map(config.get, _NO_TREES)) or self._must_pad:
            return False
        return self.is_cpu or (
            self._has_graphs_on(MASKING_BACKENDS) and not self.info.get("enable_deterministic_inference")
        )

    @property
    def opt_out(self) -> dict[str, Any]:
        """The sampling parameters with which a SPECTRE target decodes as a plain server does."""
        return {"custom_params": {"spectre": False}} if self._algorithm == "SPECTRE" else {}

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

    @property
    def _kind(self) -> str:
        return self.model.get("model_type") or ""

    @property
    def _algorithm(self) -> str:
        return str(self.info.get("speculative_algorithm") or "").upper()

    @property
    def _must_pad(self) -> bool:
        has_multimodal_positions = self.model.get("has_image_understanding") and self._kind.startswith(
            ("qwen", "glm")
        )
        return bool(self.is_recurrent or has_multimodal_positions or self.info.get("enable_lora"))

    def _has_graphs_on(self, backends: tuple[str, ...]) -> bool:
        backend = self.info.get("prefill_attention_backend") or self.info.get("attention_backend")
        return backend in backends and not self.info.get("disable_cuda_graph")

    def _check_decodes_plainly(self) -> None:
        faults = {
            "serves no model that generates text": self.model.get("is_generation") is False,
            f"already speculates with {self._algorithm}": self._algorithm not in ("", "SPECTRE"),
            "is one half of a disaggregated pair": self.info.get("disaggregation_mode")
            in ("prefill", "decode"),
            "runs without a tokenizer": self.info.get("skip_tokenizer_init"),
        }
        for fault, applies in faults.items():
            if applies:
                raise self.error(f"{self.endpoint.url} {fault}; name a plain server of that model")
