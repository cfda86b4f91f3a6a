"""A second rank repeats rank 0's calls on SGLang's own pools, on a thread."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from spectre.draft.engine import Limits
from spectre.plugin.draft.local_needs import LocalNeeds
from spectre.plugin.draft.ranks import OutOfStep
from spectre.plugin.draft.rows import DraftRows
from spectre.sim.drafter import DrafterNode
from tests.doubles.memory_fleet import ScriptedTarget, World
from tests.doubles.ranks import two_ranks
from tests.doubles.related_asks import RelatedAsks
from tests.plugin.test_draft_blocks import TokenEngine
from tests.plugin.test_draft_rows import PAGES, cache_prompts, real_pools


def pair_of(page=1, patience=10):
    pair = []
    for ranks in two_ranks(patience):
        server = real_pools(page, rows=16, slots=1024, context=256)
        cache_prompts(server, 4, 64)
        rows = DraftRows(server, LocalNeeds(server))
        pair.append(SimpleNamespace(ranks=ranks, server=server, rows=rows, pool=ranks.share("pool", rows)))
    return pair


@contextlib.contextmanager
def turn_of(first, second):
    def follow():
        with second.ranks.in_step():
            pass

    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(follow)
        with first.ranks.in_step():
            yield
        following.result()


def state_of(rank):
    pool = rank.server.req_to_token_pool
    tables = {
        label: pool.req_to_token[record.req_pool_idx, : record.kv_allocated_len].tolist()
        for label, record in rank.rows.records.items()
    }
    free = rank.server.token_to_kv_pool_allocator.free_pages.tolist()
    return tables, free, list(pool.free_slots), rank.rows.blocks.held, rank.rows.forks.held


@PAGES
def test_random_asks_leave_the_ranks_pools_alike(page):
    (first, second), draw = pair_of(page), random.Random(page)
    limits = Limits(sequences=8, tokens=448, length=256, step_rows=16, chunk=48, page=page)
    node = DrafterNode(World(), lambda node: TokenEngine(node, first.server, first.pool), limits)
    with turn_of(first, second):
        askers = [RelatedAsks(draw, ScriptedTarget(node)) for _ in range(2)]
    held = set()
    for _ in range(150):
        with turn_of(first, second):
            draw.choice(askers).ask()
            node.service.read()
            for _ in range(draw.randint(0, 4)):
                node.service.step()
        assert state_of(first) == state_of(second)
        held.add(second.rows.blocks.held)
    assert len(held) > 3


def test_calls_before_an_error_reach_every_rank_and_one_that_all_have_is_contained():
    first, second = pair_of()
    with turn_of(first, second):
        row = first.pool.open_row()
        with pytest.raises(KeyError):
            first.pool.grow_row(row + 1, 16)
        first.pool.grow_row(row, 32)
    assert state_of(first) == state_of(second) and second.rows.record_of(row).kv_allocated_len == 32


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_on_one_rank_alone_stops_it_though_it_is_contained(failing):
    pair = pair_of(patience=1)
    with (
        mock.patch.object(pair[failing].rows, "open_row", side_effect=torch.OutOfMemoryError),
        pytest.raises(OutOfStep) as stop,
        turn_of(*pair),
        contextlib.suppress(Exception),
    ):
        pair[0].pool.open_row()
    assert isinstance(stop.value.__cause__, torch.OutOfMemoryError)


def test_a_rank_whose_pool_gives_another_row_stops_before_it_writes_there():
    first, second = pair_of()
    second.server.req_to_token_pool.alloc_rows(1)
    with pytest.raises(OutOfStep), turn_of(first, second):
        first.pool.grow_row(first.pool.open_row(), 16)
    assert not any(record.kv_allocated_len for record in second.rows.records.values())


def test_no_forward_follows_one_that_broke_off():
    ranks = two_ranks()[0]
    with pytest.raises(MemoryError), ranks.forward():
        raise MemoryError
    with pytest.raises(OutOfStep), ranks.forward():
        pass
