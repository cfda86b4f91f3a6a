"""Thirty-two streams, while the drafter and the link to it fail in every way."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from rigs.servers import assert_whole, eventually, together
from rigs.traffic import Traffic, prompt_of, stream
from spectre.target.drafter import MAX_DEADLINE_SECONDS
from tests.doubles.mock_drafter import frame

pytestmark = pytest.mark.server


@pytest.fixture(params=["hybrid", "auto"])
def traffic(request, target, drafter, replies):
    target.retune(mode=request.param, width=4)
    memory = target.memory(), drafter.memory()
    with Traffic(target, replies) as running:
        yield running
        # Whether drafts pay on such small models is close, so ask for them outright.
        target.retune(mode="hybrid")
        running.await_drafts()
    assert target.total("longest_wait_seconds") < MAX_DEADLINE_SECONDS + 1
    assert target.memory() < memory[0] + 150e6 and drafter.memory() < memory[1] + 150e6
    assert_whole(drafter)


def test_a_paused_drafter(target, drafter, traffic):
    with drafter.paused():
        target.await_drafters(0)
        long_prompts = [prompt_of(seed, 900) for seed in range(4)]
        assert all(len(reply["output_ids"]) == 8 for reply in target.generate(long_prompts, 8))
        traffic.advance()
        assert target.get("/health").ok
    with drafter.paused():
        time.sleep(0.3)


def test_a_link_that_is_cut_then_silent_then_slow_then_corrupt(shared, target, traffic):
    proxy = shared.proxy
    for fault in (proxy.cut, proxy.black_hole):
        fault()
        target.await_drafters(0)
        traffic.advance(16)
        proxy.heal()
        target.await_drafters(1)
    proxy.delay(0.2)
    traffic.advance(16)
    proxy.heal()
    corrupted = proxy.corrupted_bytes
    proxy.corrupt(0.002)
    eventually(lambda: proxy.corrupted_bytes > corrupted + 10, 90)
    traffic.advance(16)
    proxy.heal()


def test_a_flush_of_the_drafters_cache(drafter, traffic):
    for _ in range(3):
        drafter.flush()
        traffic.advance(8)


# `auto` may find that drafts do not pay on such small models, and then holds nothing that could be evicted.
@pytest.mark.parametrize("traffic", ["hybrid"], indirect=True)
def test_local_and_draft_work_exhaust_the_drafters_kv(drafter, traffic):
    def turned_away():
        return drafter.total("evicted_sequences") + drafter.total("refused_sequences")

    def begin_long_reply(prompt):
        for chunk in stream(drafter, prompt, 400, ignore_eos=True):
            if tight.is_set() and len(chunk["output_ids"]) >= 40:
                break
        return chunk["output_ids"][:40]

    # Mixed batches let requests decode between prefills, so short ones would leave before the pool was full.
    prompts, before, tight = (
        [prompt_of(seed, 600) for seed in range(16, 32)],
        turned_away(),
        threading.Event(),
    )
    with ThreadPoolExecutor(len(prompts)) as pool:
        crowded = pool.map(begin_long_reply, prompts)
        eventually(lambda: turned_away() > before, 60)
        tight.set()
    assert list(crowded)[:4] == [drafter.tokens(prompt, 40, ignore_eos=True) for prompt in prompts[:4]]

    drafter.retune(take_turns=1)
    prompts, before = [prompt_of(seed, 600) for seed in range(16)], turned_away()
    crowded = together(lambda prompt: drafter.tokens(prompt, 40), prompts)
    assert crowded[:4] == [drafter.tokens(prompt, 40) for prompt in prompts[:4]]
    assert turned_away() > before


def test_a_flush_of_the_targets_cache(target, drafter, replies):
    target.retune(mode="hybrid", width=4)
    for _ in range(2):
        with Traffic(target, replies) as running:
            running.await_drafts()
        eventually(lambda: drafter.status()["idle_kv_tokens"])
        target.flush()
        eventually(lambda: not drafter.status()["idle_kv_tokens"])
    assert_whole(drafter)


def test_bad_messages_to_the_drafter_are_counted_and_harm_nobody(shared, target, drafter, replies):
    own = drafter.tokens(prompt_of(3), 30)
    target.retune(mode="hybrid", width=4)
    with Traffic(target, replies, 8) as running, zmq.Context.instance().socket(zmq.DEALER) as peer:
        peer.linger, peer.rcvtimeo = 0, 30_000
        peer.connect(f"tcp://127.0.0.1:{shared.link_port}")
        peer.send(frame("hello", tokenizer="0" * 16, round=0, sequences=[]))
        welcome = peer.recv()
        eventually(lambda: "tokenizer differs" in drafter.log)
        tokenizer = welcome[welcome.index(b"tokenizer") + 10 :][:16].decode()
        peer.send(frame("hello", tokenizer=tokenizer, round=0, sequences=[]))
        good = frame("ask", round=1, depth=4, entries=[[1, 0, [40, 41], []]])
        bad = [
            good[:-3],
            b"\x09" + good[1:],
            random.Random(0).randbytes(3 * 2**20),
            frame("ask", round=2, depth=4, entries=[[1, 0, [512], []]]),
            frame("ask", round=3, depth=4, entries=[[1, 0, [-1], []]]),
            frame("ask", round=4, depth=10**6, entries=[]),
            frame("reply", round=5, drafts=[]),
        ]
        counted, refused = drafter.total("bad_messages"), drafter.total("refused_sequences")
        for message in bad:
            peer.send(message)
        peer.send(frame("ask", round=6, depth=4, entries=[[1, 2**50, [40], []], [2, 0, [40] * 60000, []]]))
        eventually(lambda: drafter.total("bad_messages") == counted + len(bad))
        eventually(lambda: drafter.total("refused_sequences") > refused)
        for round_ in range(7, 5000):
            peer.send(
                frame("ask", round=round_, depth=8, rows=32, ahead=True, entries=[[round_, 0, [40] * 30, []]])
            )
        assert drafter.tokens(prompt_of(3), 30) == own
        running.await_drafts()
    assert_whole(drafter)
