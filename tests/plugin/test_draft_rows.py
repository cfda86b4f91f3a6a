"""Draft rows in SGLang's own pools and prefix cache, without a server."""

import contextlib
import random
from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from spectre.draft.engine import Limits
from spectre.host.release import VERSION
from spectre.plugin.draft.local_needs import LocalNeeds
from spectre.plugin.draft.rows import DraftRows
from spectre.sim.drafter import DrafterNode
from tests.doubles.memory_fleet import ScriptedTarget, World, new_entries

PAGES = pytest.mark.parametrize("page", [1, 16])


def _full_attention_tree():
    if VERSION == "0.5.23":
        from sglang.srt.mem_cache.unified_radix_cache import ComponentType

        return {"tree_components": (ComponentType.FULL,)}
    from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot

    return {"tree_slots": (TreeSlot(component="FULL", family=TREE_TOKEN),)}


def real_pools(page, rows=8, slots=256, context=128):
    """The parts of an idle scheduler that hold memory."""
    from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    pool = ReqToTokenPool(rows, context, "cpu", False)
    kv = MHATokenToKVPool(slots, page, torch.float32, 1, 1, 1, "cpu", False, enable_alt_stream=False)
    kv._init_kv_copy_and_warmup = lambda: setattr(kv, "use_native_move_kv_cache", True)  # not with Triton
    if page == 1:
        allocator = TokenToKVPoolAllocator(slots, torch.float32, "cpu", kv, False)
    else:
        allocator = PagedTokenToKVPoolAllocator(slots, page, torch.float32, "cpu", kv, False)
    params = CacheInitParams(False, pool, allocator, page, **_full_attention_tree())
    return SimpleNamespace(
        req_to_token_pool=pool,
        token_to_kv_pool_allocator=allocator,
        tree_cache=UnifiedRadixCache(params),
        page_size=page,
        max_running_requests=rows,
        waiting_queue=[],
        grammar_manager=SimpleNamespace(grammar_queue=[]),
        chunked_req=None,
        running_batch=SimpleNamespace(batch_is_full=True),
        new_token_ratio_tracker=SimpleNamespace(current=1.0),
    )


def cache_prompts(server, count, length):
    """Leaves the KV of that many finished requests in the users' prefix cache."""
    from sglang.srt.mem_cache.base_prefix_cache import InsertParams
    from sglang.srt.mem_cache.radix_cache import RadixKey

    for token in range(count):
        slots = server.token_to_kv_pool_allocator.alloc(length)
        server.tree_cache.insert(InsertParams(RadixKey(array("q", [token] * length)), slots))


def rows_in(server):
    return DraftRows(server, LocalNeeds(server))


def slots_of(server, row, end):
    return server.req_to_token_pool.req_to_token[row, :end].tolist()


def assert_adds_up(server, rows):
    """Every row and slot is free, cached or ours, and only one of these."""
    allocator, records = server.token_to_kv_pool_allocator, rows.records.values()
    page, pool = server.page_size, server.req_to_token_pool
    slots = [number * page + offset for number in allocator.free_pages.tolist() for offset in range(page)]
    for record in records:
        slots += slots_of(server, record.req_pool_idx, record.kv_allocated_len)[record.cache_protected_len :]
    slots += [slot for part in rows.forks._slots for slot in part.tolist()]
    if rows.blocks.held:
        slots += rows.blocks.read(list(rows.blocks._lines)).tolist()
    assert len(set(slots)) == len(slots) == allocator.size - server.tree_cache.evictable_size()
    assert sorted(pool.free_slots + [record.req_pool_idx for record in records]) == [*range(1, pool.size + 1)]


@PAGES
def test_a_fork_reads_its_trunk_and_its_ancestors_and_its_own_kv_outlasts_the_step(page):
    server = real_pools(page)
    rows, kv = rows_in(server), server.token_to_kv_pool_allocator.get_kvcache()
    parent, buffers = rows.open_row(), (kv.k_buffer[0], kv.v_buffer[0])
    assert rows.grow_row(parent, 32)
    for buffer in buffers:
        buffer[slots_of(server, parent, 32), 0, 0] = torch.arange(1.0, 33.0)
    one, other = rows.grow_branches(2, 16)

    def step(*forks):
        """A node's KV is 100 and its cell."""
        rows.forks.lay_out(list(forks))
        for row, _, position, cells in forks:
            slots = slots_of(server, row, position + 1)
            assert all(slot % page == place % page for place, slot in enumerate(slots))
            assert all(slots[place] == slots[place - 1] + 1 for place in range(position + 1) if place % page)
            trunk = list(range(1, position + 2 - len(cells)))
            for buffer in buffers:
                buffer[slots[-1], 0, 0] = 100 + cells[-1]
                assert buffer[slots, 0, 0].tolist() == trunk + [100 + cell for cell in cells]
        rows.forks.keep()

    step((one, parent, 5, (3,)), (other, parent, 15, (0,)))
    step((one, parent, 16, (0, 7)), (other, parent, 16, (0, 8)))
    step((one, parent, 6, (3, 9)), (other, parent, 17, (0, 7, 1)))
    rows.copy_cells([(parent, 15, 0), (parent, 16, 7), (parent, 17, 1)])
    for buffer in buffers:
        assert buffer[slots_of(server, parent, 19)[14:], 0, 0].tolist() == [15, 100, 107, 101, 19]
    rows.free_branches()
    assert server.token_to_kv_pool_allocator.available_size() == 256 - 32
    assert_adds_up(server, rows)
    assert not server.running_batch.batch_is_full


@PAGES
@pytest.mark.parametrize("batched", [False, True])
def test_a_row_grows_whenever_there_is_room_and_keeps_its_slots(page, batched):
    server, draw, lengths, refusals = real_pools(page), random.Random(page), {}, 0
    rows = rows_in(server)
    cache_prompts(server, 4, 32)
    for _ in range(40):
        before = {row: slots_of(server, row, length) for row, length in lengths.items()}
        with rows.batch() if batched else contextlib.nullcontext():
            for _ in range(6):
                if (row := rows.open_row()) is not None:
                    lengths[row] = 0
                row = draw.choice(list(lengths))
                if draw.random() < 0.3 or lengths[row] == 128:
                    rows.free_rows([row])
                    del lengths[row]
                    before.pop(row, None)
                    continue
                fits = sum(lengths.values()) + 32 <= 256
                assert rows.grow_row(row, lengths[row] + 32) == fits
                lengths[row] += 32 * fits
                refusals += not fits
        assert {record.req_pool_idx: record.kv_allocated_len for record in rows.records.values()} == lengths
        assert all(slots_of(server, row, len(slots)) == slots for row, slots in before.items())
        assert_adds_up(server, rows)
    assert refusals


@PAGES
def test_only_what_drafts_push_out_of_the_users_cache_counts_as_evicted(page):
    server = real_pools(page)
    rows = rows_in(server)
    cache_prompts(server, 4, 48)
    row = rows.open_row()
    assert rows.grow_row(row, 64) and rows.evicted_cache_tokens == 0
    assert rows.grow_row(row, 96) and rows.evicted_cache_tokens == 48
    with rows.batch():
        rows.free_rows([row])
        assert rows.grow_row(rows.open_row(), 128)
    assert (rows.evicted_cache_tokens, server.tree_cache.evictable_size()) == (96, 96)


def test_a_pool_that_cannot_copy_says_so():
    server = real_pools(1)
    assert rows_in(server).can_copy
    server.token_to_kv_pool_allocator.get_kvcache().move_kv_cache = mock.Mock(side_effect=NotImplementedError)
    assert not rows_in(server).can_copy


def test_rows_that_a_flush_took_are_not_freed_again():
    server = real_pools(1)
    rows = rows_in(server)
    row = rows.open_row()
    assert rows.grow_row(row, 32)
    server.req_to_token_pool.clear()
    server.token_to_kv_pool_allocator.clear()
    rows.forget_rows()
    rows.free_rows([row])
    assert_adds_up(server, rows)


def test_slots_that_the_pool_fails_to_give_are_an_error_that_leaks_nothing():
    server = real_pools(1)
    rows = rows_in(server)
    row = rows.open_row()
    server.token_to_kv_pool_allocator.alloc = lambda count: None
    with pytest.raises(RuntimeError, match="KV pool"), rows.batch():
        rows.grow_row(row, 32)
    rows.free_rows([row])
    assert_adds_up(server, rows)


@PAGES
def test_an_ask_frees_and_evicts_once_however_many_sequences_it_moves(page):
    server = real_pools(page, rows=16, slots=1024)
    rows, allocator, cache = rows_in(server), server.token_to_kv_pool_allocator, server.tree_cache
    cache_prompts(server, 32, 32)
    limits = Limits(sequences=16, tokens=4096, length=32, step_rows=8, page=page)
    drafter = DrafterNode(World(), lambda _: SimpleNamespace(pool=rows), limits)
    first, second = ScriptedTarget(drafter), ScriptedTarget(drafter)
    cache.evict = mock.Mock(wraps=cache.evict)
    first.ask(new_entries(range(16)), depth=0)
    with mock.patch("torch.cat", wraps=torch.cat) as cat:
        drafter.service.read()
    assert cat.call_count <= 2, "the free list was copied for each evicted prefix"
    assert (cache.evict.call_count, rows.evicted_cache_tokens) == (1, 512)
    allocator.free_segment = mock.Mock(wraps=allocator.free_segment)
    second.ask(new_entries(range(16)), depth=0)
    drafter.service.read()
    assert (allocator.free_segment.call_count, drafter.service.admission.evictions) == (1, 8)
    first.disconnect()
    drafter.service.read()
    assert (allocator.free_segment.call_count, allocator.available_size()) == (2, 256)
    assert_adds_up(server, rows)
