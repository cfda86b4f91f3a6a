"""Shared and idle draft KV in SGLang's own pools, under SGLang's own leak checks, without a server."""

import dataclasses
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from spectre.draft.engine import Limits, Step
from spectre.plugin import lifecycle
from spectre.plugin.draft.local_needs import LocalNeeds
from spectre.plugin.draft.role import DraftRole
from spectre.plugin.draft.rows import DraftRows
from spectre.plugin.draft.worker import DraftWorker
from spectre.settings import Settings
from spectre.sim.drafter import DrafterNode, SimulatedEngine
from tests.doubles.memory_fleet import OTHER, SCOPE, ScriptedTarget, World, prompt_of
from tests.doubles.ranks import one_rank
from tests.doubles.related_asks import RelatedAsks, assert_right_kv
from tests.plugin.test_draft_rows import PAGES, assert_adds_up, cache_prompts, real_pools, slots_of


class TokenEngine(SimulatedEngine):
    """A token's key is the token, in SGLang's buffer and by SGLang's table."""

    def __init__(self, node, server, pool):
        super().__init__(node)
        self._table, self.pool = server.req_to_token_pool.req_to_token, pool
        self._keys = server.token_to_kv_pool_allocator.get_kvcache().k_buffer[0][:, 0, 0]

    def context(self, row, length):
        return self._keys[self._table[row, :length]].int().tolist()

    def prefill(self, chunks):
        for row, start, tokens in chunks:
            self._keys[self._table[row, start : start + len(tokens)]] = torch.tensor(tokens).float()
        return 0.001

    def _forward(self, feeds, top):
        self.pool.forks.lay_out(feeds.forks)
        self._keys[self._table[feeds.rows, feeds.positions]] = torch.tensor(feeds.tokens).float()
        self.pool.forks.keep()
        return Step([list(range(top))] * len(feeds.rows), np.full((len(feeds.rows), top), 0.1), 0.001)


class Rig:
    """A drafter's role on real pools, with no socket and no model."""

    def __init__(self, page, slots=1024, share=1024):
        self.server = server = real_pools(page, rows=16, slots=slots, context=256)
        self.allocator, self.needs = server.token_to_kv_pool_allocator, LocalNeeds(server)
        self.rows = DraftRows(server, self.needs)
        limits = Limits(sequences=8, tokens=share, length=256, step_rows=16, chunk=48, page=page)
        self.node = DrafterNode(World(), lambda node: TokenEngine(node, server, self.rows), limits)
        self.service, self.cache = self.node.service, self.node.service.cache
        self.role = role = DraftRole.__new__(DraftRole)
        self.worker = worker = DraftWorker.__new__(DraftWorker)
        worker.needs, worker.rows, worker.all_engines = self.needs, self.rows, self.node.engine
        worker.ranks, worker.mixer, worker.all_mixers = one_rank(), mock.Mock(), mock.Mock()
        role._scheduler, role._worker, role.has_stale_kv = server, worker, False
        role.service, role.contained = self.service, mock.MagicMock()
        role.contained.__exit__.return_value = False
        server.weight_updater = SimpleNamespace(offload_tags=set())
        self.target = ScriptedTarget(self.node)

    def leave_idle(self, *numbers):
        """192 tokens for each."""
        for number in numbers:
            self.target.ask([(number, 0, prompt_of(number, 200), [])], depth=0, scope=SCOPE)
            self.target.answers()
            self.target.ask([], depth=0, closed=[number])
            self.target.answers()

    def take_turn(self, running=()):
        self.role.take_turn(SimpleNamespace(reqs=list(running)), None)

    def hooked(self):
        return mock.patch.multiple(lifecycle._Process, role=self.role, draft_worker=self.worker)

    def assert_whole(self):
        """By our own count, and by the sums that SGLang's checks make."""
        from sglang.srt.managers.scheduler_components.pool_stats_observer import SchedulerPoolStatsObserver

        assert_adds_up(self.server, self.rows)
        records, pool = {}, self.server.req_to_token_pool
        tree = SimpleNamespace(session_records=lambda: records, page_size=self.server.page_size)
        tree.retained_window_tokens = tree.retained_window_req_count = lambda: 0
        fields = dict.fromkeys(f.name for f in dataclasses.fields(SchedulerPoolStatsObserver) if f.init)
        observer = SchedulerPoolStatsObserver(**fields | {"tree_cache": tree})
        with self.hooked():
            lifecycle.add_records(records)
            held = lifecycle.add_block_slots(observer.session_held_tokens())
        assert held == self.cache.tokens_held + self.cache.idle_tokens
        assert held + self.allocator.available_size() + self.cached == self.allocator.size
        assert observer.session_held_req_count() + pool.available_size() == pool.size
        free = set(self.allocator.free_pages.tolist())
        for record in records.values():
            slots = slots_of(self.server, record.req_pool_idx, record.kv_allocated_len)
            assert free.isdisjoint(slot // self.server.page_size for slot in slots)

    @property
    def cached(self):
        return self.server.tree_cache.evictable_size()


def local(prompt, new_tokens=1):
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    return Req("id", "", [1] * prompt, SamplingParams(max_new_tokens=new_tokens))


@PAGES
@pytest.mark.parametrize("share", [448, 1024])
def test_random_related_asks_have_their_own_kv_and_add_up(page, share):
    rig, draw = Rig(page, share=share), random.Random(page + share)
    cache_prompts(rig.server, 4, 64)
    targets = rig.target, ScriptedTarget(rig.node)
    askers = [RelatedAsks(draw, target) for target in targets]
    for _ in range(250):
        draw.choice(askers).ask()
        evicted = rig.rows.evicted_cache_tokens
        rig.service.read()
        assert rig.rows.evicted_cache_tokens == evicted or not rig.cache.idle_tokens
        for _ in range(draw.randint(0, 4)):
            rig.service.step()
        assert_right_kv(rig.service, rig.node.engine.context)
        rig.assert_whole()
    for target in targets:
        target.disconnect()
    rig.service.read()
    assert rig.cache.reused_tokens > 500
    assert rig.allocator.available_size() + rig.cached == 1024


@PAGES
def test_idle_blocks_hold_no_row(page):
    rig = Rig(page)
    rig.leave_idle(1, 2)
    assert (rig.cache.idle_tokens, rig.server.req_to_token_pool.available_size()) == (384, 16)
    rig.assert_whole()


@PAGES
def test_drafts_take_idle_blocks_before_the_users_cache(page):
    rig = Rig(page)
    cache_prompts(rig.server, 10, 64)
    rig.leave_idle(1)
    for number, cached in ((2, 640), (3, 512)):
        assert rig.cache.idle_tokens
        rig.target.ask([(number, 0, prompt_of(number, 200), [])], depth=0, scope=OTHER)
        rig.target.answers()
        assert rig.cached == cached
    assert not rig.cache.idle_tokens


def test_blocks_that_fall_idle_late_in_an_ask_spare_the_users_cache_too():
    rig = Rig(1)
    cache_prompts(rig.server, 10, 64)
    rig.target.ask([(1, 0, prompt_of(1, 200), [])], depth=0, scope=SCOPE)
    rig.target.answers()
    rig.target.ask([(2, 0, prompt_of(2, 200), []), (1, 200, prompt_of(3, 99), [])], depth=0, scope=SCOPE)
    assert rig.target.answers()[0].refused == [1]
    assert (rig.cached, rig.cache.idle_tokens) == (640, 160)


@PAGES
@pytest.mark.parametrize("queue", ["waiting", "grammar", "chunked"])
def test_arriving_requests_get_idle_blocks_before_they_would_evict_the_users_cache(page, queue):
    rig = Rig(page)
    rig.leave_idle(1, 2)
    cache_prompts(rig.server, 10, 64)
    server = rig.server
    server.waiting_queue.append(local(50))
    if queue == "chunked":
        server.chunked_req = local(100)
    else:
        (server.waiting_queue if queue == "waiting" else server.grammar_manager.grammar_queue).append(
            local(100)
        )
    rig.take_turn()
    assert 0 <= rig.allocator.available_size() - (150 + 2 * page) < 32
    assert rig.cached == 640
    rig.assert_whole()


def test_idle_blocks_stay_while_the_users_have_room():
    rig = Rig(1)
    rig.leave_idle(1, 2)
    rig.server.waiting_queue.append(local(100, 100))
    rig.take_turn([local(10, 100)])
    assert rig.cache.idle_tokens == 384


def test_idle_blocks_keep_no_request_waiting_and_go_before_any_sequence():
    rig = Rig(1)
    rig.leave_idle(1, 2)
    rig.target.ask([(3, 0, prompt_of(3, 200), [])], depth=0, scope=SCOPE)
    rig.target.answers()
    rig.server.waiting_queue += [local(10, 300), local(10, 300)]
    rig.take_turn()
    assert rig.allocator.available_size() > 620 and rig.cache.sequences == 1
    rig.server.waiting_queue[:] = [local(10, 1000)]
    rig.take_turn()
    assert rig.allocator.available_size() == 1024


@pytest.mark.parametrize("flushed", [True, False], ids=["a flush", "new weights"])
def test_a_flush_or_new_weights_leave_nothing_to_reuse(flushed):
    rig = Rig(16)
    rig.leave_idle(1)
    rig.target.ask([(2, 0, prompt_of(2, 200), [])], depth=0, scope=SCOPE)
    rig.target.answers()
    with rig.hooked():
        if flushed:
            rig.server.req_to_token_pool.clear()
            rig.allocator.clear()
            lifecycle.forget_flushed(True)
        else:
            lifecycle.forget_old_weights(None)
            rig.take_turn()
    assert rig.allocator.available_size() == 1024
    rig.leave_idle(1, 2)
    assert (rig.cache.reused_tokens, rig.cache.idle_tokens) == (0, 384)
    rig.assert_whole()


def test_blocks_whose_slots_the_pool_fails_to_give_leak_nothing():
    rig = Rig(1)
    rig.leave_idle(1)
    entries = [(number, 0, prompt_of(1, 100) + prompt_of(2, 100), []) for number in (2, 3)]
    rig.target.ask(entries, depth=0, scope=SCOPE)
    with mock.patch.object(rig.allocator, "alloc", return_value=None), pytest.raises(RuntimeError):
        rig.service.read()
    rig.service.drop_everything()
    assert rig.allocator.available_size() == 1024
    rig.assert_whole()


@PAGES
def test_an_ask_of_related_prompts_frees_and_allocates_once(page):
    rig = Rig(page, share=768)
    rig.leave_idle(1, 2, 3)
    entries = [(number, 0, prompt_of(number % 2 + 4, 140), []) for number in range(4, 12)]
    rig.target.ask(entries, depth=0, scope=SCOPE)
    for name in ("alloc", "free_segment"):
        setattr(rig.allocator, name, mock.Mock(wraps=getattr(rig.allocator, name)))
    rig.service.read()
    assert (rig.cache.sequences, rig.allocator.alloc.call_count, rig.allocator.free_segment.call_count) == (
        8,
        1,
        1,
    )


def test_a_row_that_goes_in_the_batch_that_made_its_blocks_leaves_them_to_the_other():
    server = real_pools(1)
    rows = DraftRows(server, LocalNeeds(server))
    with rows.batch():
        first, second = rows.open_row(), rows.open_row()
        assert rows.grow_row(first, 96)
        blocks = rows.make_blocks(first, 2)
        rows.share_blocks(second, blocks)
        rows.free_rows([first])
    assert slots_of(server, second, 64) == rows.blocks.read(blocks).tolist()
    assert server.token_to_kv_pool_allocator.available_size() == 256 - 64
    assert_adds_up(server, rows)


@pytest.mark.parametrize("bad", [{"unknown": 1}, {"max_draft_priority_steps": -1}, {"take_turns": "x"}])
def test_a_drafter_does_not_leave_on_settings_that_it_refuses(bad):
    role = Rig(page=1).role
    role._settings = Settings("draft")
    with pytest.raises(ValueError):
        role.retune({"leaving": 1, **bad})
    assert not role.service.leaving
    role.retune({"leaving": 1})
    assert role.service.leaving
