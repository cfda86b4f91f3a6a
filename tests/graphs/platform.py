"""The CPU platform, made to capture and replay as a GPU does."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.platforms.interface import PlatformCapabilities

from rigs.graphs import replay_as_on_a_gpu
from spectre.cpu.platform import CpuPlatform
from spectre.host.release import VERSION
from spectre.link import transport
from tests.graphs.recording import Graph, as_kernel


class GraphPlatform(CpuPlatform):
    capabilities = PlatformCapabilities(supports_triton=True, graph_capture=True)

    def get_graph_runner_cls(self):
        from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

        return DecodeCudaGraphRunner

    def get_full_graph_backend_cls(self):
        from tests.graphs.backend import RecordedGraphs

        return RecordedGraphs

    def post_load_model(self, model):
        """The weights stay unpacked, since the packed product bypasses torch's dispatcher."""


def create_fa3(runner):
    """SGLang's own backend and its metadata kernels. Only the attention kernel is a stand-in."""
    from tests.graphs import attention

    def kernel(q, out=None, return_softmax_lse=False, **options):
        out = torch.zeros_like(q) if out is None else out
        as_kernel(attention.paged)(out, totals := q.new_zeros(q.shape[1], len(q)), q, **options)
        return (out, totals) if return_softmax_lse else out

    kernels = SimpleNamespace(
        flash_attn_with_kvcache=kernel,
        flash_attn_varlen_func=None,
        get_scheduler_metadata=None,
        merge_state_v2=attention.merge_states,
    )
    sys.modules["sgl_kernel"] = sys.modules["sgl_kernel.flash_attn"] = kernels
    from sglang.srt.layers.attention import flashattention_backend

    del sys.modules["sgl_kernel"]
    flashattention_backend.flash_attn_with_kvcache = kernel
    if VERSION != "0.5.23":
        sys.modules["sgl_fa3"] = sys.modules["sglang.kernels.ops.attention.flash_attention_v3"] = kernels
    with mock.patch.object(flashattention_backend, "get_device_capability", return_value=(9, 0)):
        return flashattention_backend.FlashAttentionBackend(runner)


def prepare_lora():
    from sglang.kernels.ops.lora.dense import lora_tuning_config
    from sglang.srt.lora.backend import chunked_backend

    def expand(*args, slice_offsets_cpu=None, **options):
        """That one tensor is on the host on a GPU too, and constant, so a capture may read it."""
        with torch._C.DisableTorchFunction():
            offsets = None if slice_offsets_cpu is None else slice_offsets_cpu.numpy()
        return real_expand(*args, slice_offsets_cpu=offsets, **options)

    real_expand = chunked_backend.chunked_sgmv_lora_expand_forward
    chunked_backend.chunked_sgmv_lora_expand_forward = expand
    lora_tuning_config.get_device_name = lambda: "cpu"


def prepare_experts():
    """On a GPU they are a kernel. Torch's version reads on the host which ones were chosen."""
    from sglang.srt.layers.moe import fused_moe_native

    def experts(layer, x, *args):
        as_kernel(lambda out, *inputs: out.copy_(native(layer, *inputs)))(
            out := torch.zeros_like(x), x, *args
        )
        return out

    native, fused_moe_native.moe_forward_native = fused_moe_native.moe_forward_native, experts


def prepare_collectives():
    """NCCL's are kernels. A replay of gloo's operators would not wait for them."""
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import dp_attention

    for owner, names in (
        (parallel_state.GroupCoordinator, ("all_reduce", "_reduce_scatter_tensor")),
        (parallel_state, ("all_gather_single",)),
        (dp_attention, ("memcpy_cpu",)),
    ):
        for name in names:
            setattr(owner, name, as_kernel(getattr(owner, name)))


def prepare_scheduler():
    from sglang.kernels.ops.attention import decode_attention, extend_attention
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.model_executor import model_runner
    from sglang.srt.model_executor.runner import eager_runner
    from triton.runtime.interpreter import InterpretedFunction

    from spectre.cpu import model_tuning
    from tests.graphs import attention
    from tests.graphs.backend import controls, move_weights, plant_tree_mistakes

    def either(real, quick):
        return as_kernel(lambda *args, **kw: (real if controls.get("real_kernels") else quick)(*args, **kw))

    ATTENTION_BACKENDS["fa3"] = create_fa3
    model_tuning.narrow_weights = lambda *args: None  # They are never packed here.
    prepare_lora()
    prepare_experts()
    prepare_collectives()
    plant_tree_mistakes()
    InterpretedFunction.run = as_kernel(InterpretedFunction.run)
    decode_attention.decode_attention_fwd = either(decode_attention.decode_attention_fwd, attention.decode)
    extend_attention.extend_attention_fwd = either(extend_attention.extend_attention_fwd, attention.extend)
    torch.cpu.is_current_stream_capturing = lambda: Graph.capturing is not None
    replay_as_on_a_gpu()

    run_eagerly, recapture = (
        eager_runner.EagerRunner.execute,
        model_runner.ModelRunner.recapture_decode_cuda_graph,
    )

    def execute(runner, batch, **options):
        if batch.forward_mode.is_cuda_graph():
            controls.note("eager", len(batch.input_ids) // max(batch.batch_size, 1), batch.batch_size)
        return run_eagerly(runner, batch, **options)

    def move_and_recapture(runner):
        move_weights(runner.model)
        recapture(runner)

    def receive(link, *args):
        assert not controls.get("broken_link")
        return receive_events(link, *args)

    receive_events, transport._Link.receive = transport._Link.receive, receive
    eager_runner.EagerRunner.execute = execute
    model_runner.ModelRunner.recapture_decode_cuda_graph = move_and_recapture
