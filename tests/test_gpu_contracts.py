"""Feeds our verify inputs to the planning code of SGLang's GPU backends, which runs without a GPU."""

import inspect
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

LENGTHS, ROWS = [5, 17, 9], [2, 1, 3]


@pytest.fixture(params=[1, 4, 8])
def width(request):
    return request.param


@pytest.fixture
def batch(width):
    """Each slot is 100 × its row + its position."""
    from spectre.plugin.verify import NO_DRAFT, Carry, lay_out, prepare_verify

    table = (100 * torch.arange(4)[:, None] + torch.arange(64)).int()
    made = SimpleNamespace(
        batch_size=3,
        spec_info=Carry(torch.tensor([7, 8, 9])),
        seq_lens=torch.tensor(LENGTHS),
        seq_lens_cpu=torch.tensor(LENGTHS),
        seq_lens_sum=None,
        req_pool_indices=torch.tensor(ROWS),
        req_to_token_pool=SimpleNamespace(req_to_token=table),
    )
    candidates = torch.full((3, width), NO_DRAFT)
    candidates[0] = 30
    made.positions = prepare_verify(made, torch.from_numpy(lay_out(candidates.numpy())[0]))
    return made


def test_tokens_positions_and_slots(batch, width):
    assert batch.input_ids.view(3, width)[:, 0].tolist() == [7, 8, 9] and batch.input_ids.min() >= 0
    assert batch.positions.tolist() == [length + step for length in LENGTHS for step in range(width)]
    assert (batch.out_cache_loc - batch.positions).tolist() == [
        100 * row for row in ROWS for _ in range(width)
    ]
    assert batch.input_ids.dtype == batch.positions.dtype == batch.out_cache_loc.dtype == torch.int64


def test_flashinfer_plans_the_same_lengths_on_the_host_and_on_the_device(batch, width):
    from sglang.srt.layers.attention import flashinfer_backend as module

    with mock.patch.object(module, "fast_prefill_plan") as fast_plan:
        wrapper = SimpleNamespace(
            begin_forward=partial(fast_plan), is_cuda_graph_enabled=True, _custom_mask_buf=None
        )
        module.FlashInferIndicesUpdaterPrefill.call_begin_forward(
            *(mock.MagicMock(), None, wrapper, batch.req_pool_indices, batch.seq_lens, batch.seq_lens_sum),
            *(batch.seq_lens, None, None, None, None, False, batch.spec_info),
            seq_lens_cpu=batch.seq_lens_cpu,
            plan=None,
        )
    (queries, keys, indices, *_), options = fast_plan.call_args
    assert options["qo_indptr_host"].tolist() == queries.tolist() == [0, width, 2 * width, 3 * width]
    assert options["kv_indptr_host"].tolist() == keys.tolist()
    assert keys.diff().tolist() == [length + width for length in LENGTHS]
    assert len(indices) >= keys[-1] and options["custom_mask"] is None


@pytest.mark.parametrize("host_lengths", [True, False])
def test_fa3_reads_the_prefix_and_the_whole_chain(batch, width, host_lengths):
    kernels = ("sgl_kernel", "sglang.kernels.ops.attention.flash_attention")
    with mock.patch.dict("sys.modules", {name: mock.MagicMock() for name in kernels}):
        from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
    backend = mock.MagicMock(topk=1, speculative_num_draft_tokens=width, max_context_len=64, page_size=1)
    backend.configure_mock(req_to_token_pool=batch.req_to_token_pool, use_sliding_window_kv_pool=False)
    backend.kv_index_translator.configure_mock(is_translating=False, reads_are_translated=False)
    backend._kv_shard_pool = batch.encoder_lens = None
    if not host_lengths:
        batch.seq_lens_cpu = None
    FlashAttentionBackend.init_forward_metadata(backend, batch)
    metadata = backend.forward_metadata
    assert metadata.cache_seqlens_int32.tolist() == [length + width for length in LENGTHS]
    assert metadata.cu_seqlens_q.tolist() == [0, width, 2 * width, 3 * width]
    for row, length in enumerate(LENGTHS):
        written = batch.out_cache_loc.view(3, width)[row]
        assert metadata.page_table[row, length : length + width].tolist() == written.tolist()


def test_a_graph_captured_at_one_width_is_replayed_at_that_width_alone(batch, width):
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

    from spectre.plugin.verify import input_for_capture, input_for_warm_up

    batch.replace_embeds = None
    for captured in (1, 4, 8):
        runner = mock.MagicMock(captured_req_width=captured, max_bs=4)
        for switch in ("ragged_verify_mode", "require_mlp_tp_gather", "require_mlp_sync", "disable_padding"):
            setattr(runner, switch, False)
        runner.is_encoder_decoder = runner.enable_two_batch_overlap = runner.enable_pdmux = False
        runner.model_runner.spec_algorithm.is_ngram.return_value = False
        assert DecodeCudaGraphRunner.can_run_graph(runner, batch) == (captured == width)
    # FlashInfer fixes its mask mode and its planner at capture.
    shape = ("spec_input_type", "custom_mask", "draft_token_num", "num_tokens_per_req", "capture_hidden_mode")
    for dummy in (
        input_for_capture(None, SimpleNamespace(captured_req_width=width), 3 * width),
        input_for_warm_up(None, None, torch.ones(9), width, False),
    ):
        assert [getattr(dummy, name) for name in shape] == [getattr(batch.spec_info, name) for name in shape]


def test_each_width_gets_its_own_backend_and_graphs():
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

    from spectre.plugin import widths as module

    published = [8]

    class Graphs:
        def __init__(self, runner, **options):
            inspect.signature(DecodeCudaGraphRunner.__init__).bind(self, runner, **options)
            self.built_with = options.get("attn_backend"), options.get("speculative_num_draft_tokens")

    runner = SimpleNamespace(attn_backend="reads 8", init_new_workspace=False)
    runner.decode_cuda_graph_runner = own = Graphs(runner)
    runner._get_attention_backend = lambda init_new_workspace: f"reads {published[-1]}"
    with mock.patch.object(module, "_publish_width", published.append):
        widths = module.Widths(runner, 8, adaptive=True)
    assert widths.up_to(8) == [1, 4, 8] and published[-1] == 8
    for width in (1, 4):
        with widths.using(width):
            assert runner.decode_cuda_graph_runner.built_with == (runner.attn_backend, width)
            assert runner.attn_backend == f"reads {width}"
        assert (runner.attn_backend, runner.decode_cuda_graph_runner) == ("reads 8", own)
