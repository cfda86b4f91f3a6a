"""Costs that follow the context, and the rival that is simulated on them."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.simulation import on_the_card, standalone
from benchmarks.simulation.cards import Cards
from benchmarks.simulation.loads import Load, Run
from benchmarks.simulation.measured import COSTS_VERSION
from benchmarks.simulation.replay import build_pair, steady_rate
from benchmarks.simulation.traces import Trace, tempered
from spectre.bench.systems import System
from spectre.plugin.target.graph_budget import captured_trees, tree_batch_sizes
from spectre.settings import MAX_TREE_WIDTH
from spectre.sim.machine import GRAPH_BATCHES, HostTime, Machine

CARDS = Cards.load("h200", "qwen3-32b")
TARGET, TRACE = CARDS.target, Trace.load("gsm8k")


def test_a_models_size_follows_from_its_shape():
    assert TARGET.weights + TARGET.embeddings == pytest.approx(32.8e9, rel=0.005)
    assert TARGET.kv_bytes == 256 * 1024


def test_a_wide_verify_costs_relatively_less_at_a_long_context():
    short, long = (TARGET.forward(64, 8, context) / TARGET.forward(64, 1, context) for context in (100, 8000))
    assert 1 < long < 0.6 * short


@pytest.mark.parametrize(("system", "growth"), [("plain", 0.022), ("serial", 0.052)])
def test_a_round_pays_for_its_requests_contexts_on_each_server(system, growth):
    def round_seconds(context):
        target = build_pair(System(system), partial(CARDS.machine_at, is_padded=True), TRACE, 0.0)
        for start in TRACE.starts[:16]:
            target.submit([TRACE.prompt(start, context)], 1000, 5.0)
        began = target.now
        for _ in range(20):
            target.run_round()
        return (target.now - began) / 20

    # 16 × 20,000 tokens of KV take the target 22 ms to read, and each of three draft steps 10 ms.
    assert round_seconds(20_100) - round_seconds(100) == pytest.approx(growth, rel=0.1)


@pytest.mark.parametrize(("system", "slowdown"), [("plain", 1.0), ("parallel", 1.5)])
def test_only_plain_decoding_hides_the_host(system, slowdown):
    def rate(host):
        machine = Machine(
            lambda batch, width: 0.02, lambda rows: 1e-4, lambda tokens: 1e-4, (1, 4), host=host
        )
        return steady_rate(build_pair(System(system), machine, TRACE, 0.0), TRACE, 10, 20, 200)

    assert rate(HostTime()) / rate(HostTime(round=0.005, request=0.0005)) == pytest.approx(slowdown, rel=0.05)


def test_a_measured_card_is_interpolated_between_its_contexts(tmp_path):
    def cells(size):
        return [
            {"context": context, "width": 1, size: count, "milliseconds": count * context / 100}
            for context in (1000, 3000)
            for count in (1, 2)
        ]

    draft = {"forwards": cells("batch"), "prefills": cells("tokens"), "kv_tokens": 10**5}
    document = {"format_version": COSTS_VERSION, "pair": "tiny", "target": draft, "draft": draft}
    (path := tmp_path / "card.json").write_text(json.dumps(document))
    card = Cards.load(None, None, path, [2000]).machine_at(2000, is_padded=True)
    assert (card.verify(2, 1), card.step(1), card.prefill(2)) == pytest.approx((0.04, 0.02, 0.04))
    with pytest.raises(ValueError, match="no context of 3001"):
        Cards.load(None, None, path, [3001])
    with pytest.raises(ValueError, match="give --pair tiny"):
        Cards.load("h200", "qwen3-32b", path)


def test_a_simulated_card_offers_the_trees_that_a_server_captures():
    for batch in range(1, 20):
        widths = captured_trees(MAX_TREE_WIDTH)
        captured = tuple(width for width in widths if batch <= tree_batch_sizes(GRAPH_BATCHES, width)[-1])
        assert CARDS.machine_at(256).trees(batch) == captured


def run_of(load):
    return Run.of(load, TARGET.kv_tokens, 300, 400)


@pytest.mark.parametrize(("context", "ours", "rivals"), [(256, 64, 64), (8192, 28, 19), (32768, 7, 4)])
def test_only_the_requests_that_fit_run_and_fewer_beside_the_small_model(context, ours, rivals):
    run = run_of(Load(64, context))
    assert (run.batch, standalone.best(CARDS, run).batch) == (ours, rivals)
    assert run.tokens % len(TRACE.ranks) == 0 and run.prompt in (256, context - run.reply)


def test_the_rivals_chains_are_accepted_as_the_real_policys_are():
    target = build_pair(System("serial", 8), CARDS.machine_at(256), TRACE, 0.0)
    steady_rate(target, TRACE, 1, 0, 3 * len(TRACE.ranks))
    lengths, totals = dict(standalone.accepted_lengths(TRACE)), target.coordinator.totals
    assert lengths[7, 1, 8] == pytest.approx(totals.committed_tokens / totals.sequence_rounds, rel=0.04)
    assert lengths[7, 1, 8] < lengths[7, 4, 32] < lengths[7, 8, 64] <= 8


def test_a_tree_that_holds_every_node_accepts_all_that_the_drafter_ranked():
    second = replace(TRACE, ranks=[1] * len(TRACE.ranks))
    lengths = dict(standalone.accepted_lengths(second))
    assert (lengths[3, 1, 4], lengths[1, 2, 3], lengths[1, 2, 2]) == pytest.approx((1, 2, 1), abs=0.01)
    assert lengths[2, 2, 7] == pytest.approx(3, abs=0.01)


def test_a_temperature_sharpens_the_recorded_chances():
    chances = np.array([[0.6, 0.2, 0.1]])
    assert tempered(chances, 1.0) == pytest.approx(np.array([[0.6, 0.2, 0.1, 0.1]]))
    assert tempered(chances, 0.5) == pytest.approx(np.array([[36, 4, 1, 1]]) / 42)
    with pytest.raises(ValueError, match="choose from sharegpt"):
        Trace.load("gsm8k", 1.0)


def test_targets_share_a_simulated_drafter_evenly_and_each_gets_less_of_it():
    alone, shared = (
        on_the_card.simulate(CARDS, System("auto"), Run.of(Load(16, targets=count), 10**6, 100, 50))
        for count in (1, 4)
    )
    assert 1.2 * 16 / TARGET.forward(16, 1, 400) < shared < 0.97 * alone


def test_shared_noise_gains_no_more_than_it_did_between_the_real_models():
    trace = Trace.load("sharegpt", 1.0)
    greedy, shared = (np.mean(np.array(t.ranks) == 0) for t in (trace.redrawn(), trace.with_shared_noise()))
    assert greedy == pytest.approx(trace.draws[:, 0].mean(), abs=0.015)
    # They went from 0.55 to 0.64. Guessing the one token that stands for all unranked ones would give more.
    assert 0.06 < shared - greedy < 0.1
