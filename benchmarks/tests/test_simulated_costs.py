"""Costs that follow the context, and what the check against the paper may be fitted to."""

import json
from dataclasses import astuple, replace
from functools import partial

import pytest

from benchmarks.costs import PAIRS
from benchmarks.simulation import paper
from benchmarks.simulation.data_sheet import H200, Model, machine_at
from benchmarks.simulation.machines import COSTS_VERSION, measured_card, measured_host_time
from benchmarks.simulation.replay import build_pair, steady_rate
from benchmarks.simulation.traces import Trace
from spectre.bench.systems import System
from spectre.plan.prediction import HOST_TIME
from spectre.sim.machine import HostTime, Machine

TARGET, DRAFTER = (Model.of(config, H200) for config in PAIRS["qwen3-32b"])
TRACE = Trace.load("gsm8k")


def test_a_models_size_follows_from_its_shape():
    assert TARGET.weights + TARGET.embeddings == pytest.approx(32.8e9, rel=0.005)
    assert TARGET.kv_bytes == 256 * 1024


def test_a_wide_verify_costs_relatively_less_at_a_long_context():
    short, long = (TARGET.forward(64, 8, context) / TARGET.forward(64, 1, context) for context in (100, 8000))
    assert 1 < long < 0.6 * short


@pytest.mark.parametrize(("system", "growth"), [("plain", 0.022), ("serial", 0.052)])
def test_a_round_pays_for_its_requests_contexts_on_each_server(system, growth):
    def round_seconds(context):
        target = build_pair(System(system), partial(machine_at, TARGET, DRAFTER, HostTime()), TRACE, 0.0)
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

    assert rate(HostTime()) / rate(HostTime(target=0.001)) == pytest.approx(slowdown, rel=0.05)


def test_a_measured_card_is_interpolated_between_its_contexts(tmp_path):
    def cells(size):
        return [
            {"context": context, "width": 1, size: count, "milliseconds": count * context / 100}
            for context in (1000, 3000)
            for count in (1, 2)
        ]

    draft = {"forwards": cells("batch"), "prefills": cells("tokens")}
    document = {"format_version": COSTS_VERSION, "target": {"forwards": cells("batch")}, "draft": draft}
    (path := tmp_path / "card.json").write_text(json.dumps(document))
    card = measured_card(path, 2000)
    assert (card.verify(2, 1), card.step(1), card.prefill(2)) == pytest.approx((0.04, 0.02, 0.04))
    with pytest.raises(ValueError, match="no context of 3001"):
        measured_card(path, 3001)


@pytest.mark.parametrize("published", paper.LONGBENCH, ids=lambda published: published.pair)
def test_the_fit_reaches_plain_throughput_and_ignores_the_published_gain(published):
    serving = paper.serving_of(published, paper.Guesses())
    assert serving == paper.serving_of(replace(published, hybrid=1.0), paper.Guesses())
    throughput, accepted_length = serving.simulate(System("plain"), TRACE, 200)
    assert (throughput, accepted_length) == pytest.approx((published.plain, 1), rel=0.02)


def test_a_throughput_that_no_prompt_gives_is_refused():
    with pytest.raises(ValueError, match="no length of prompt"):
        paper.serving_of(replace(paper.LONGBENCH[0], plain=1e6), paper.Guesses())


def test_an_improved_trace_is_accepted_as_far_as_was_asked():
    assert TRACE.serial_length(4) < 3.3
    serving = paper.serving_of(paper.KNOWN_LENGTHS, paper.Guesses())
    _, accepted_length = serving.simulate(System("serial"), TRACE.improved_to(3.6, 4), 100)
    assert accepted_length == pytest.approx(3.6, rel=0.05)


def test_a_plan_assumes_the_measured_host_time():
    assert astuple(HOST_TIME) == pytest.approx(astuple(measured_host_time()), rel=0.1)
