"""A model runner with no server around it, and batches for timing it."""

from typing import Any
from unittest import mock


def load_runner(server_args: Any) -> Any:
    from sglang.benchmark import one_batch
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import PortArgs

    server_args.resolve_once()
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    # Random weights come with no tokenizer, and nothing here reads text.
    with mock.patch.object(one_batch, "get_tokenizer"):
        return one_batch.load_model(server_args, PortArgs.init_new(server_args), 0, 0)[0].torch_runner


def batch_on(runner: Any, slots: Any, length: int, **fields: Any) -> Any:
    """Sequences of `length` tokens, each with a row of `slots` for its KV."""
    import torch
    from sglang.srt.managers.schedule_batch import ScheduleBatch

    count, columns = slots.shape
    rows, lengths = 1 + torch.arange(count), torch.full((count,), length)
    runner.req_to_token_pool.req_to_token[1 : 1 + count, :columns] = slots.to(runner.device, torch.int32)
    return ScheduleBatch(
        reqs=[],
        req_to_token_pool=runner.req_to_token_pool,
        token_to_kv_pool_allocator=runner.token_to_kv_pool_allocator,
        model_config=runner.model_config,
        device=runner.device,
        spec_algorithm=runner.spec_algorithm,
        req_pool_indices=rows.to(runner.device),
        req_pool_indices_cpu=rows,
        seq_lens=lengths.to(runner.device),
        orig_seq_lens=lengths.to(runner.device),
        seq_lens_cpu=lengths,
        seq_lens_sum=count * length,
        **fields,
    )


def forward(runner: Any, batch: Any) -> Any:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    return runner.forward(ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False))
