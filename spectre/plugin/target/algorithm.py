"""SPECTRE as one of SGLang's speculative algorithms."""

from __future__ import annotations

from typing import Any

from spectre.host import CustomSpecAlgo, SpeculativeAlgorithm
from spectre.plugin.flags import ALGORITHM
from spectre.plugin.target.graph_budget import DEFAULT_RUNNING_REQUESTS, widest_of
from spectre.settings import Settings

# A verify keeps a recurrent state for each position of each request, and a large model's is over 100 MB.
_RECURRENT_WIDTH, _RECURRENT_RUNNING_REQUESTS = 4, 32


class SpectreAlgorithm(CustomSpecAlgo):
    def has_draft_kv(self) -> bool:
        return False

    def carries_draft_hidden_states(self) -> bool:
        return False

    def need_topk(self) -> bool:
        return False

    def supports_ragged_verify(self) -> bool:
        return True

    def get_platform_worker_cls(self) -> None:
        return None

    def create_future_map(self, device: Any, req_to_token_pool: Any, *args: Any, **kwargs: Any) -> Any:
        from spectre.plugin.target.carry import CarriedLengths

        return CarriedLengths(device, self, req_to_token_pool, *args, **kwargs)

    def build_disagg_draft_input(self, batch: Any, last_tokens_tensor: Any, future_map: Any) -> Any:
        from spectre.plugin.target.carry import carry_arrivals

        return carry_arrivals(batch, last_tokens_tensor, future_map)

    def handle_server_args(self, server_args: Any) -> None:
        from spectre.host import model_config_of, uses_ssm_state

        settings = getattr(server_args, "_spectre", None) or Settings("target")
        width, running = widest_of(server_args, settings), DEFAULT_RUNNING_REQUESTS
        if uses_ssm_state(model_config_of(server_args)):
            is_given = server_args.speculative_num_draft_tokens or server_args.speculative_num_steps
            width, running = width if is_given else _RECURRENT_WIDTH, _RECURRENT_RUNNING_REQUESTS
        server_args.speculative_num_draft_tokens = width
        server_args.speculative_num_steps = width - 1
        server_args.speculative_eagle_topk = server_args.speculative_eagle_topk or 1
        if server_args.max_running_requests is None:
            server_args.max_running_requests = running


def drafts_chains(result: bool, algorithm: str) -> bool:
    """SGLang picks the attention backend before it asks us, and keeps Blackwell's best from trees."""
    return result or str(algorithm).upper() == ALGORITHM


def register_algorithm() -> None:
    SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=SpectreAlgorithm)(
        _worker_class
    )


def _worker_class(server_args: Any) -> type:
    from spectre.plugin.target.worker import SpectreWorker

    return SpectreWorker
