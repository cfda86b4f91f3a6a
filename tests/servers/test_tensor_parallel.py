"""A target of two ranks over gloo. Ranks that disagreed would hang or change tokens."""

import itertools
import random
import time

import pytest

from rigs.servers import FORKING, Sglang, eventually, free_port, together
from rigs.traffic import Traffic, prompt_of
from spectre.cli import main
from tests.doubles.mock_drafter import MockDrafter
from tests.doubles.penalised import PENALTIES, penalised_reply

pytestmark = pytest.mark.server
PORT = free_port()


@pytest.fixture(scope="module")
def target(models, plain):
    flags = ("--speculative-algorithm", "SPECTRE", "--spectre-zmq-port", PORT, "--tp-size", 2)
    with Sglang("tp2", models.target, models.logs, *flags, module=FORKING) as server:
        yield server.ready()


def mock_for(target, replies):
    mock = MockDrafter(PORT)
    mock.error_rate = 0.2
    for prompt, tokens in replies:
        mock.learn(prompt + tokens)
    target.await_drafters(1)
    return mock


@pytest.mark.parametrize("mode", ["hybrid", "auto"])
def test_replies_around_the_deadline_with_one_rank_slowed(target, replies, mode):
    target.retune(mode=mode)
    with mock_for(target, replies) as mock, Traffic(target, replies, 8) as traffic:
        traffic.await_drafts()
        # A deadline follows the usual delay, so these sweep across it, a millisecond apart.
        sweep = itertools.cycle(range(2, 60))
        draw = random.Random(0)
        mock.delay = lambda: next(sweep) / 1000 if draw.random() < 0.15 else 0.0
        timeouts, slowed = target.total("timeouts"), target.schedulers()[1]
        for _ in range(20):
            slowed.suspend()
            time.sleep(0.03)
            slowed.resume()
            time.sleep(0.1)
        eventually(lambda: target.total("timeouts") > timeouts + 2 or traffic.problems, 120)
        traffic.await_drafts()
    target.await_drafters(0)


def test_the_drafter_dies_and_returns(target, replies):
    target.retune(mode="ordinary")
    with Traffic(target, replies, 8) as traffic:
        for _ in range(2):
            with mock_for(target, replies):
                traffic.await_drafts()
            target.await_drafters(0)
            traffic.advance(8)


def test_orders_keep_the_ranks_in_step(target, replies):
    target.retune(mode="ordinary")
    address = f"127.0.0.1:{PORT}"
    orders = "--speculation off", "--speculation on --mode hybrid", f"--remove-drafter {address}"
    with mock_for(target, replies), Traffic(target, replies, 4) as traffic:
        for flags in (*orders, f"--add-drafter {address}"):
            assert main(["control", target.url, *flags.split()]) == 0
            traffic.advance(1)
        traffic.await_drafts()
    target.retune(width=8)
    target.await_drafters(0)


def test_sampling_and_grammars_agree_across_ranks(plain, target, replies):
    target.retune(mode="ordinary")
    with mock_for(target, replies):
        sampled = target.generate([prompt for prompt, _ in replies[:8]], 60, temperature=0.7, ignore_eos=True)
        assert [len(reply["output_ids"]) for reply in sampled] == [60] * 8
        grammar = {"regex": "[a-z]{40}"}
        assert target.tokens(prompt_of(1), 50, **grammar) == plain.tokens(prompt_of(1), 50, **grammar)
    assert target.total("internal_errors") == 0


def test_every_rank_counts_penalties(target, models):
    target.retune(mode="ordinary")
    jobs = [(prompt_of(seed), setting) for seed, setting in enumerate(PENALTIES)]
    replies = [(prompt, penalised_reply(models.target, prompt, 40, **setting)) for prompt, setting in jobs]
    with mock_for(target, replies), target.accepting_drafts():
        got = together(lambda job: target.tokens(job[0], 40, **job[1]), jobs)
    assert got == [reply for _, reply in replies]
