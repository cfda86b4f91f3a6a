"""The CPU platform at a card's pace: a forward books its cost on a queue, and follows the script."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.platforms.interface import PlatformCapabilities

from benchmarks.card import device
from benchmarks.card.script import VOCAB_SIZE, is_scoring, is_tree
from benchmarks.card.scripted_server import follow_script, own_part
from rigs.graphs import replay_as_on_a_gpu
from spectre.cpu.platform import CpuPlatform

_NOISE_POSITIONS = 4093
KEYS = random.Random(0)


class EmulatedPlatform(CpuPlatform):
    capabilities = PlatformCapabilities(graph_capture=True)

    def get_graph_runner_cls(self) -> type:
        from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

        return DecodeCudaGraphRunner

    def get_full_graph_backend_cls(self) -> type:
        from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend

        # The interface's name and module depend on SGLang's version.
        return type("Graphs", (_Graphs, FullCudaGraphBackend.__base__), {})

    def post_load_model(self, model: Any) -> None:
        from sglang.srt.layers.logits_processor import LogitsProcessorOutput

        def forward(tokens: torch.Tensor, _positions: Any, batch: Any, **_: Any) -> Any:
            if is_scoring(batch):  # SGLang works out the logprobs, from a head that changes nothing.
                head = SimpleNamespace(weight=torch.eye(VOCAB_SIZE))
                return model.logits_processor.forward(tokens, _forward(batch), head, batch)
            return LogitsProcessorOutput(_forward(batch))

        model.forward = forward


class _Graphs:
    """A replay runs the captured forward, on the graph's own padded buffers. A capture runs nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._forwards: dict[Any, Callable[[], Any]] = {}

    def capture_session(self, *_: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    replay_session = capture_session

    def capture_one(self, shape: Any, forward: Callable[[], Any], *_: Any, **__: Any) -> None:
        self._forwards[shape] = forward

    def can_run(self, batch: Any, shape: Any) -> bool:
        return shape in self._forwards

    def replay(self, shape: Any, *_: Any, **__: Any) -> Any:
        return self._forwards[shape]()

    def cleanup(self) -> None:
        self._forwards.clear()


def _forward(batch: Any) -> torch.Tensor:
    """The cost is booked first, so that the work of following the script hides behind it."""
    now, part, mode = time.monotonic(), own_part(), batch.forward_mode
    with torch._C.DisableTorchFunctionSubclass():
        rows = len(batch.input_ids)
        if mode.is_decode() or mode.is_target_verify():
            lengths = batch.seq_lens.numpy()
            lengths = lengths[lengths > 1]  # A graph's empty places have one token.
            requests, total = max(len(lengths), 1), int(lengths.sum())
            # Padding adds arithmetic to a verify, and is a request without a context to a decode step.
            sequences = rows if mode.is_decode() else requests
            seconds = part.costs.forward(sequences, rows / sequences, total / sequences)
            seconds += part.tree_seconds * is_tree(batch)
            device.DEVICE.launch(now, seconds, requests, total - requests * mode.is_decode(), rows)
        else:
            # Only decoding is measured, and a target's prefill would take most of a run. A plan times some.
            prompt = 2 * int(batch.positions.sum()) / rows
            seconds = part.costs.prefill(rows, prompt) if part.role == "draft" or is_scoring(batch) else 0.0
            device.DEVICE.launch(now, seconds, 0, 0, rows)
            rows = rows if is_scoring(batch) else batch.batch_size
        follow_script(logits := torch.empty(rows, VOCAB_SIZE), batch)
    logits.__class__ = device.OnDevice
    return logits


def _create_attention(runner: Any) -> Any:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds

    class Attention(AttentionBackend):
        """It asks of the host what FA3 does, and computes nothing."""

        needs_cpu_seq_lens, supports_ragged_verify_graph = False, True
        req_to_token_pool, token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool

        def init_cuda_graph_state(self, *_: Any, **__: Any) -> None:
            """It has none."""

        def get_cuda_graph_seq_len_fill_value(self) -> int:
            return 1

        def shared_read_ends(self, mode: Any) -> Any:
            """A real graph has an event at its start for this."""
            return SharedReadEnds.PRE_REPLAY if mode.is_cuda_graph() else SharedReadEnds.UNKNOWN

    return Attention()


def _free_in_place(original: Callable[..., None], allocator: Any, slots: torch.Tensor) -> None:
    """SGLang copies its whole free list, which is nothing to a card and a millisecond to a CPU."""
    if allocator.free_group is not None or allocator.need_sort:
        return original(allocator, slots)
    free, count = allocator.free_pages, len(allocator.free_pages)
    if (free.storage_offset() + count + len(slots)) * free.itemsize > free.untyped_storage().nbytes():
        free = torch.cat((free, free.new_empty(allocator.size)))
    allocator.free_pages = free.as_strided((count + len(slots),), (1,))
    allocator.free_pages[count:] = slots


def _draw_beforehand() -> None:
    """The noise is a fused kernel to a card, and much work to a CPU. Keys are alike in every trial."""
    from sglang.srt.layers import sampler

    from spectre.plugin import noise
    from spectre.plugin.target import keyed_draw

    table = torch.empty(_NOISE_POSITIONS, VOCAB_SIZE).exponential_(generator=torch.Generator().manual_seed(0))

    def exponential(keys: Any, positions: Any, vocab_size: int, tokens: Any = None) -> torch.Tensor:
        rows = table.index_select(0, (keys + positions) % _NOISE_POSITIONS)
        return rows if tokens is None else rows.gather(1, tokens)

    def draw(probs: torch.Tensor, positions: torch.Tensor, **_: Any) -> torch.Tensor:
        return (probs / table[positions % _NOISE_POSITIONS]).argmax(dim=-1).int()

    noise.exponential, sampler.sampling_from_probs_torch = exponential, draw
    keyed_draw.fresh_key = lambda: KEYS.randrange(1, 2**53)


def prepare_scheduler() -> None:
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.managers import utils
    from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator

    log = own_part().log
    assert log is not None
    device.install(log.open("ab", buffering=0), own_part().shares_core)
    replay_as_on_a_gpu()
    ATTENTION_BACKENDS["fa3"] = _create_attention
    utils._async_d2h = lambda tensor: tensor.to("cpu", non_blocking=True)
    free = TokenToKVPoolAllocator.free
    TokenToKVPoolAllocator.free = lambda allocator, slots: _free_in_place(free, allocator, slots)
    _draw_beforehand()
