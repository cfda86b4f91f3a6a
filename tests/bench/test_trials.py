import io
import json
import math
import random
from pathlib import Path

import pytest
from rich.console import Console
from scipy.stats import quantile_test

from spectre.bench import client
from spectre.bench.client import Load, LocalTraffic, send_all
from spectre.bench.compare import FEWEST_TRIALS, Ratio, group_by_case
from spectre.bench.data import Request, Workload
from spectre.bench.endpoint import Endpoint
from spectre.bench.fleet import Deployment, LaunchedFleet, RunningFleet
from spectre.bench.meter import Cell, Meter
from spectre.bench.report import APART, METHOD, TRIALS, footnotes, grids
from spectre.bench.results import Results
from spectre.bench.sweep import pair_cells, run_sweep
from spectre.bench.systems import Setup, System
from tests.doubles.mock_server import Handler, MockServer


class Machine:
    """The client's clock. Each chunk takes one step, which drifts by 40% with the number of requests."""

    def __init__(self, drift=0.4, noise=0.02):
        self.now, self.step, self.served = 0.0, 1.0, []
        self.drift, self.noise, self.random = drift, noise, random.Random(0)

    def serve(self, server, body):
        self.served.append((server.name, body["messages"][-1]["content"], body["max_tokens"]))
        slowness = 1 + self.drift * math.sin(len(self.served) / 8)
        self.step = slowness * self.random.gauss(1, self.noise) / server.speed

    def perf_counter(self):
        self.now += self.step
        return self.now


class DriftingHandler(Handler):
    def stream(self, body):
        self.server.machine.serve(self.server, body)
        super().stream(body)


class DriftingServer(MockServer):
    def __init__(self, machine, name, speed):
        super().__init__(step_seconds=0)
        self.RequestHandlerClass, self.machine, self.name, self.speed = DriftingHandler, machine, name, speed


def workload(*texts):
    return Workload("set", [Request(text, [{"role": "user", "content": text}], 5) for text in texts], {}, 0)


def open_results(folder):
    return Results.open(folder / "out.json", "bench", {}, [], resume=True)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    def measure(machine, texts, systems=("plain", "server"), speed=1.0, repeats=1, prefix_cache="keep"):
        monkeypatch.setattr(client, "time", machine)
        results = open_results(tmp_path)
        cells = [Cell(System(s), workload(*texts), Load(), repeat=n) for n in range(repeats) for s in systems]
        with DriftingServer(machine, "plain", 1) as plain, DriftingServer(machine, "server", speed) as server:
            fleet = RunningFleet({s.name: Deployment(Endpoint(s.url), None, 1) for s in (plain, server)})
            runs, meter = pair_cells(cells, fleet), Meter(prefix_cache, warmup_tokens=2)
            assert run_sweep(runs, fleet, meter, results, Console(file=io.StringIO())) == 0
        measure.paths = [path.partition("?")[0] for path, _ in server.requests]
        (rows,) = group_by_case(open_results(tmp_path).cells)
        return {row["system"]: row for row in rows}

    return measure


PROMPTS = [f"prompt {number}" for number in range(24)]


@pytest.mark.parametrize("speed", [1.0, 1.1])
def test_the_true_ratio_is_found_on_a_drifting_machine(measure, speed):
    rows = measure(Machine(), PROMPTS, speed=speed)
    for metric in ("decode_tokens_per_second", "tokens_per_second"):
        ratio = rows["server"].ratio_to(rows["plain"], metric)
        assert ratio.mean == pytest.approx(speed, rel=0.03)
        assert speed - 0.07 < ratio.low < speed < ratio.high < speed + 0.07
        assert str(ratio).endswith(f"(95% CI {ratio.low:.2f}–{ratio.high:.2f}, 24 trials)")
    assert rows["server"].matching_outputs() == (24, 24)


def test_whole_runs_in_turn_are_fooled_by_the_same_drift_and_say_so(measure, tmp_path):
    machine = Machine()
    measure(machine, PROMPTS, ["plain"])
    rows = measure(machine, PROMPTS, ["server"])
    ratio = rows["server"].ratio_to(rows["plain"])
    assert ratio.mean > 1.3
    assert "measured apart" in str(ratio)
    assert {APART, TRIALS} & set(footnotes(open_results(tmp_path))) == {APART}


def test_the_order_alternates_across_repeats_and_warm_up_happens_once(measure):
    machine = Machine()
    rows = measure(machine, "abc", repeats=2)
    assert [(name, tokens) for name, _, tokens in machine.served[:2]] == [("plain", 2), ("server", 2)]
    assert "".join(name[0] for name, _, _ in machine.served[2:]) == "pssp" * 3
    assert "".join(text for _, text, _ in machine.served[2:]) == "aabbcc" * 2
    assert rows["server"].ratio_to(rows["plain"]).trials == 6


def test_the_other_systems_turns_are_not_counted_as_time(measure):
    rows = measure(Machine(drift=0, noise=0), "abcd")
    # A reply is eight events, and its last token comes with the seventh.
    assert (rows["server"].mean("seconds"), rows["server"].mean("tokens")) == (4 * 7, 4 * 5)


def test_every_trial_starts_from_a_flushed_cache(measure):
    measure(Machine(), "ab", prefix_cache="flush")
    assert measure.paths[1:] == ["/flush_cache", "/v1/chat/completions"] * 2


def test_all_prompts_are_primed_before_any_trial_and_each_again_before_its_own(measure):
    machine = Machine()
    measure(machine, "ab", prefix_cache="prime")
    served = [f"{name[0]}{text}{tokens}" for name, text, tokens in machine.served]
    assert " ".join(served) == "pa1 pb1 pa2 sa1 sb1 sa2 pa1 pa5 sa1 sa5 sb1 sb5 pb1 pb5"


@pytest.mark.parametrize("prefix_cache", ["prime", "flush"])
@pytest.mark.parametrize("is_launched", [True, False])
def test_a_launched_drafter_has_nothing_to_reuse_and_anothers_is_never_flushed(is_launched, prefix_cache):
    cell = Cell(System("auto"), workload("a"), Load())
    with MockServer(step_seconds=0) as target, MockServer(step_seconds=0) as drafter:
        deployment = Deployment(Endpoint(target.url), Endpoint(drafter.url), 2, is_launched=is_launched)
        Meter(prefix_cache).run_trial(cell, deployment, cell.workload.requests, 0, lambda: None)
    assert [path.partition("?")[0] for path, _ in drafter.requests] == ["/flush_cache"] * is_launched


def test_a_failed_request_costs_only_its_trial(measure):
    rows = measure(Machine(), ["a", "fail", "b"])
    assert str(rows["server"].ratio_to(rows["plain"])).endswith("(2 trials, too few for a CI)")
    assert (rows["server"].mean("failed"), rows["server"].matching_outputs()) == (1, (2, 3))


def test_a_system_added_on_resume_gets_a_fresh_baseline(measure):
    machine = Machine()
    measure(machine, PROMPTS, ["plain"])
    rows = measure(machine, PROMPTS)
    assert rows["server"].ratio_to(rows["plain"]).mean == pytest.approx(1, abs=0.03)
    assert (len(rows["plain"].runs), rows["server"].matching_outputs()) == (2, (24, 24))
    served = len(machine.served)
    measure(machine, PROMPTS)
    assert len(machine.served) == served


@pytest.mark.parametrize("count", [*range(1, 30), 100, 1001])
def test_the_interval_is_the_sign_tests(count):
    ratios = random.Random(count).sample(range(1, 5000), count)
    ratio, expected = Ratio.of_trials(ratios), quantile_test(ratios).confidence_interval(0.95)
    assert math.isnan(expected.low) == (count < FEWEST_TRIALS) == ("too few" in str(ratio))
    assert count < FEWEST_TRIALS or (ratio.low, ratio.high) == (expected.low, expected.high)


def test_systems_of_two_paired_runs_are_compared_through_their_baselines(tmp_path):
    def run(system, *rates):
        trials = [{"decode_tokens_per_second": rate} for rate in rates]
        return Cell(System(system), workload("a", "b"), Load()).identity | {"trials": trials}

    results = open_results(tmp_path)
    results.add_paired_run([run("plain", 1, 2), run("auto", 3, 6)])
    results.add_paired_run([run("plain", 5, 4), run("hybrid", 10, 8)])
    ((plain, auto, hybrid),) = group_by_case(results.cells)
    assert [a.ratio_to(b).mean for a, b in ((auto, plain), (hybrid, plain), (auto, hybrid))] == [3, 2, 1.5]


@pytest.mark.parametrize(
    ("load", "sizes"), [(Load(1), [1] * 7), (Load(3), [3, 4]), (Load(7), [7]), (Load(2, rate=1), [7])]
)
def test_no_batch_is_short_of_the_concurrency(load, sizes):
    cell = Cell(System("plain"), workload(*"abcdefg"), load)
    assert [len(batch) for batch in cell.batches()] == sizes
    assert [request for batch in cell.batches() for request in batch] == cell.workload.requests


def planned(folder, gpus, *systems):
    fleet = LaunchedFleet(Setup("large", "small", gpus, (0, 1), 1), folder)
    cells = [Cell(System(s), workload("a", "b"), Load(), n) for n in range(2) for s in systems]
    return [
        ([str(cell.system) for cell in run], len(run[0].batches()) > 1) for run in pair_cells(cells, fleet)
    ]


def test_auto_shares_its_paired_run_only_with_plain(tmp_path):
    assert planned(tmp_path, (), "plain", "hybrid", "auto", "serial", "plain-twin") == [
        *[(["plain", "hybrid", "serial"], True)] * 2,
        *[(["plain", "auto"], True)] * 2,
        *[(["plain", "plain-twin"], True)] * 2,
    ]


def test_systems_that_need_the_same_gpu_run_whole(tmp_path):
    order = ["plain", "plain", "hybrid", "auto", "hybrid", "auto"]
    assert planned(tmp_path, ("0", "1"), "plain", "hybrid", "auto") == [([name], False) for name in order]


def test_only_the_first_trial_opens_with_a_local_request():
    with MockServer() as target, MockServer() as drafter:
        rare = [LocalTraffic(Endpoint(drafter.url), 1e-9, trial) for trial in range(3)]
        local = [send_all(Endpoint(target.url), workload("a").requests, Load(), n)[1] for n in rare]
    assert list(map(len, local)) == [1, 0, 0]


def test_results_without_trials_print_ranges_over_repeats(tmp_path):
    def run(system, repeat, rate):
        identity = Cell(System(system), workload("a"), Load(), repeat=repeat).identity
        figures = {
            "metrics": {"decode_tokens_per_second": rate},
            "requests": [{"text_digest": "x", "tokens": 13}],
        }
        return identity | figures | {"skipped_rows": {}, "shortened_rows": 0}

    cells = [run("plain", 0, 2), run("auto", 0, 5), run("plain", 1, 4), run("auto", 1, 6)]
    path = Path(tmp_path, "old.json")
    path.write_text(json.dumps(open_results(tmp_path).document | {"format_version": 1, "cells": cells}))
    (table,) = grids(Results.load(path))
    assert table.lines[1] == ["auto", "5.45", "2.05× (1.50–2.50)", "2/2"]
    assert footnotes(Results.load(path))[:-1] == [METHOD]
