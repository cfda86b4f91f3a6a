"""Feeds our verify inputs to the planning code of SGLang's GPU backends, which runs without a GPU."""

import contextlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

LENGTHS, ROWS = [5, 17, 9], [2, 1, 3]


@pytest.fixture(params=[2, 4, 8])
def width(request):
    return request.param


@pytest.fixture
def topk():
    """Sets what the backend that is being built is for."""
    from spectre.plugin.target import graph_budget

    with mock.patch.object(graph_budget, "get_spec") as get_spec:
        yield lambda value: setattr(get_spec(), "speculative_eagle_topk", value)


def decode_batch():
    """Each slot is 100 × its row + its position."""
    from spectre.plugin.target.carry import Carry

    table = (100 * torch.arange(4)[:, None] + torch.arange(64)).int()
    return SimpleNamespace(
        batch_size=3,
        spec_info=Carry(torch.tensor([7, 8, 9])),
        seq_lens=torch.tensor(LENGTHS),
        seq_lens_cpu=torch.tensor(LENGTHS),
        seq_lens_sum=None,
        req_pool_indices=torch.tensor(ROWS),
        req_to_token_pool=SimpleNamespace(req_to_token=table),
    )


@pytest.fixture
def batch(width):
    from spectre.plugin.target.verify import NO_DRAFT, lay_out, prepare_verify

    made, candidates = decode_batch(), torch.full((3, width), NO_DRAFT)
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
    backend.runner_ids = backend.kv_index_translator
    backend.max_kv_len = backend.max_context_len
    backend._use_mla_dcp.return_value = False
    backend._ring_seq_lens = lambda mode, rows, lengths: lengths
    backend._kv_shard_pool = backend._draft_kv_ring = None
    batch.encoder_lens = batch.ragged_verify_layout = None
    if not host_lengths:
        batch.seq_lens_cpu = None
    FlashAttentionBackend.init_forward_metadata(backend, batch)
    metadata = backend.forward_metadata
    assert metadata.cache_seqlens_int32.tolist() == [length + width for length in LENGTHS]
    assert metadata.cu_seqlens_q.tolist() == [0, width, 2 * width, 3 * width]
    for row, length in enumerate(LENGTHS):
        written = batch.out_cache_loc.view(3, width)[row]
        assert metadata.page_table[row, length : length + width].tolist() == written.tolist()


def padded_graphs(width):
    return SimpleNamespace(captured_req_width=width, _capture_ragged_verify_layout=lambda rows: None)


def test_flashinfer_captures_the_mask_mode_and_the_planner_that_it_replays(batch, width, topk):
    """Both are fixed at capture, by what the dummy input says of itself."""
    from sglang.srt.speculative.spec_info import SpecInputType

    from spectre.plugin.target.verify import input_for_capture, input_for_warm_up

    for chain in (
        input_for_capture(None, padded_graphs(width), 3 * width),
        input_for_warm_up(None, None, torch.ones(9), width, False),
        batch.spec_info,
    ):
        assert chain.spec_input_type == SpecInputType.DFLASH_VERIFY and chain.custom_mask is None
        assert chain.draft_token_num == chain.num_tokens_per_req == width


def test_flashinfer_captures_trees_with_a_mask_and_plans_each_replay_with_its_own(topk):
    from sglang.srt.layers.attention import flashinfer_backend as module

    from spectre.plugin.target.trees import Trees
    from spectre.plugin.target.verify import input_for_capture, input_for_warm_up, prepare_trees
    from spectre.plugin.uploads import Uploads

    topk(2)
    mask = torch.ones(9)
    graphs = SimpleNamespace(captured_req_width=4, buffers=SimpleNamespace(custom_mask=mask))
    assert (
        input_for_capture(None, graphs, 12).custom_mask
        is input_for_warm_up(None, None, mask, 4).custom_mask
        is mask
    )

    batch, candidates, uploads = decode_batch(), np.tile([0, 5, 6, 7], (3, 1)), Uploads("cpu")
    prepare_trees(batch, candidates, Trees(candidates, np.tile([0, 0, 0, 2], (3, 1)), uploads), 999, uploads)
    assert batch.spec_info.positions.tolist() == [
        length + depth for length in LENGTHS for depth in (0, 1, 1, 2)
    ]
    wrapper = mock.Mock(begin_forward=mock.Mock(spec=[]), is_cuda_graph_enabled=True)
    module.FlashInferIndicesUpdaterPrefill.call_begin_forward(
        *(mock.MagicMock(), None, wrapper, batch.req_pool_indices, batch.seq_lens, batch.seq_lens_sum),
        *(batch.seq_lens, None, None, None, None, False, batch.spec_info),
        seq_lens_cpu=batch.seq_lens_cpu,
        plan=None,
    )
    (queries, keys, indices, *_), options = wrapper.begin_forward.call_args
    assert keys.diff().tolist() == [length + 4 for length in LENGTHS] and len(indices) >= keys[-1]
    # FlashInfer cuts the mask by each request's queries times its keys.
    cells = (queries.diff() * keys.diff()).tolist()
    for own, length in zip(options["custom_mask"][: sum(cells)].split(cells), LENGTHS, strict=True):
        seen = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]
        assert own.view(4, -1).int().tolist() == [[1] * length + row for row in seen]


@pytest.mark.parametrize("host_lengths", [True, False])
def test_a_round_without_drafts_is_a_plain_decode_step(host_lengths, topk):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from spectre.plugin.target.carry import Carry
    from spectre.plugin.target.verify import input_for_capture, prepare_decode

    batch = SimpleNamespace(
        forward_mode=ForwardMode.DECODE,
        spec_info=Carry(torch.tensor([7, 8, 9])),
        seq_lens=torch.tensor(LENGTHS),
        seq_lens_cpu=torch.tensor(LENGTHS) if host_lengths else None,
        req_pool_indices=torch.tensor(ROWS),
        req_to_token_pool=SimpleNamespace(
            req_to_token=(100 * torch.arange(4)[:, None] + torch.arange(64)).int()
        ),
    )
    assert prepare_decode(batch).tolist() == LENGTHS
    assert batch.forward_mode.is_decode() and batch.spec_info is None
    assert batch.seq_lens.tolist() == batch.seq_lens_cpu.tolist() == [6, 18, 10] and batch.seq_lens_sum == 34
    assert batch.input_ids.tolist() == [7, 8, 9] and batch.out_cache_loc.tolist() == [205, 117, 309]
    assert input_for_capture(None, padded_graphs(1), 3) is None


@pytest.mark.parametrize(("last_round_had_drafts", "waits"), [(False, 0), (True, 1)])
def test_flashinfers_host_lengths_cost_no_wait_between_rounds_without_drafts(last_round_had_drafts, waits):
    from spectre.plugin.target.algorithm import SpectreAlgorithm
    from spectre.plugin.target.carry import Carry

    pool = SimpleNamespace(req_to_token=torch.zeros(4, 8))
    futures = SpectreAlgorithm.create_future_map(mock.Mock(), "cpu", pool, needs_cpu_seq_lens=True)
    rows, lengths = torch.tensor(ROWS), torch.tensor(LENGTHS)
    futures.publish(rows, lengths)
    futures.fwd_prepare_d2h_stream, futures.new_seq_lens_cpu_pinned = mock.Mock(), torch.zeros(4, dtype=int)
    carry = Carry(rows[:2], None if last_round_had_drafts else lengths[:2], rows[:2])
    carry.merge_batch(Carry(rows[2:], lengths[2:], rows[2:]))
    carry.filter_batch(torch.tensor([0, 2]), [0, 2])
    batch = SimpleNamespace(spec_info=carry, req_pool_indices_cpu=rows[[0, 2]])
    futures.resolve_seq_lens_cpu(batch)
    assert batch.seq_lens.tolist() == batch.seq_lens_cpu.tolist() == [5, 9] and batch.seq_lens_sum == 14
    assert futures.fwd_prepare_d2h_stream.synchronize.call_count == waits


def test_each_width_gets_a_backend_of_its_own_on_the_shared_workspace(models):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_executor.model_runner_components import attention_backend_setup as setup
    from sglang.srt.runtime_context import get_context, get_spec

    from spectre.plugin.target.algorithm import register_algorithm
    from spectre.plugin.target.widths import Widths

    def build(*, model_runner, resolved, init_new_workspace):
        assert not init_new_workspace
        is_plain = model_runner.spec_algorithm.is_none() and get_spec().speculative_algorithm is None
        return SimpleNamespace(reads="plain" if is_plain else get_spec().speculative_num_draft_tokens)

    class Graphs:
        max_bs = 8

        def __init__(self, runner):
            self.backend = runner.attn_backend

    with contextlib.suppress(ValueError):
        register_algorithm()
    runner = mock.Mock(attn_backend=SimpleNamespace(reads=8), device="cpu")
    runner.decode_cuda_graph_runner = Graphs(runner)
    runner.model_config = ModelConfig(str(models.target))
    with (
        get_context().override_server_args(speculative_algorithm="SPECTRE", speculative_num_draft_tokens=8),
        mock.patch.object(setup, "_build_resolved_backend", build),
    ):
        widths = Widths(runner, [1, 4, 8])
    for width, reads in ((1, "plain"), (4, 4), (8, 8)):
        with widths.using(width):
            assert runner.attn_backend.reads == reads
            assert runner.decode_cuda_graph_runner.backend is runner.attn_backend
        assert runner.attn_backend.reads == 8
