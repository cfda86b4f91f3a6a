"""The table's ratios and the verdict, from trials whose times are given."""

import math
import random

import pytest

from spectre.bench.client import Load, Reply
from spectre.bench.compare import Ratio, group_by_case
from spectre.bench.data import Request, Workload
from spectre.bench.fleet import LaunchedFleet
from spectre.bench.meter import Cell, Meter, Trial
from spectre.bench.report import grids
from spectre.bench.results import Results
from spectre.bench.sweep import pair_cells
from spectre.bench.systems import Setup, System
from spectre.bench.verdict import shortfalls, verdicts


def workload(prompts):
    return Workload("set", [Request(str(n), [], 9) for n in range(prompts)], {}, 0)


def run(system, trials, users=1, rate=None, repeat=0, prefill=1):
    """A trial is each user's tokens after the first and their seconds, or None if its requests failed."""
    cell = Cell(System(system), workload(len(trials) * users), Load(users, rate), repeat)
    replies = [
        Reply("", 0, [prefill, prefill + t[1]], tokens=t[0] + 1) if t else Reply("", 0, error="lost")
        for t in trials
    ]
    return Meter().record(cell, [Trial([reply] * users, [], [], [], 2) for reply in replies])


@pytest.fixture
def results(tmp_path):
    return Results.open(tmp_path / "out.json", "bench", {}, [], resume=False)


def table(results):
    speeds = next(grids(results))
    return {line[0]: dict(zip(speeds.header, line, strict=True)) for line in speeds.lines}


def verdict(results):
    (sentence,) = verdicts(group_by_case(results.cells))
    return sentence


@pytest.mark.parametrize("users", [1, 3])
def test_the_ratio_is_that_of_the_speeds_when_a_few_long_replies_gain_the_most(results, users):
    plain, auto = [(10, 10)] * 5 + [(100, 100)] * 2, [(10, 10)] * 5 + [(100, 25)] * 2
    results.add_paired_run([run("plain", plain, users), run("auto", auto, users)])
    plain, auto = table(results).values()
    assert (float(plain["decode tok/s"]), float(auto["decode tok/s"])) == (users, 2.5 * users)
    assert auto["vs plain"].startswith("2.50×") and auto["vs plain, end to end"].startswith(
        f"{257 / 107:.2f}×"
    )
    assert auto["tok/s per device"] == f"{users * 257 / 107 / 2:.2f}"
    ((plain, auto),) = group_by_case(results.cells)
    assert auto.ratio_to(plain).mean == 1, "the published tables give the median trial"


def test_each_ratio_stands_beside_the_baselines_speed_in_the_same_trials(results):
    results.add_paired_run([run("plain", [(8, 8), (8, 1)]), run("auto", [(8, 4), None])])
    results.add_paired_run([run("plain", [(8, 2), (8, 2)]), run("hybrid", [(8, 1), (8, 1)])])
    names = ("decode tok/s", "baseline's decode tok/s in its trials", "vs plain")
    assert [[row[name][:4] for name in names] for row in table(results).values()] == [
        [f"{32 / 13:.2f}", "", "1.00"],
        ["2.00", "1.00", "2.00"],
        ["8.00", "4.00", "2.00"],
    ]
    assert ["1 of its requests failed" in each for each in verdicts(group_by_case(results.cells))] == [
        True,
        False,
    ]


@pytest.mark.parametrize("count", [6, 30])
def test_the_interval_holds_the_true_ratio_about_19_times_in_20(count):
    draws = random.Random(0)

    def trial():
        tokens, drift = draws.randint(50, 300), draws.uniform(0.6, 1.4)
        return tuple((tokens, tokens * drift * draws.lognormvariate(0, 0.2) / speed) for speed in (1.3, 1))

    found = [Ratio.of_totals([trial() for _ in range(count)]) for _ in range(1000)]
    assert 920 < sum(ratio.low < 1.3 < ratio.high for ratio in found) < 980


def test_one_sentence_says_where_it_is_faster_slower_or_neither(results):
    for users, seconds in ((1, [4] * 6), (2, [9] * 6), (4, [19] * 6), (8, [7, 11] * 3), (16, [4] * 5)):
        auto = [(9, each) for each in seconds]
        results.add_paired_run(
            [run("plain", [(9, 9 + 5 * (users == 2))] * len(auto), users), run("auto", auto, users)]
        )
    assert verdict(results) == (
        "Verdict: on the set prompts, auto is faster than plain decoding "
        "at concurrency 1 (2.00× end to end, 95% CI 2.00–2.00, 2.25× without prefill) and "
        "at concurrency 2 (1.50× end to end, 95% CI 1.50–1.50, 1.56× without prefill), "
        "and is slower than plain decoding "
        "at concurrency 4 (0.50× end to end, 95% CI 0.50–0.50, 0.47× without prefill), "
        "and cannot be told from plain decoding "
        "at concurrency 8 (1.00× end to end, 95% CI 0.79–1.26, 1.00× without prefill) and "
        "at concurrency 16 (2.00× end to end, too few trials, 2.25× without prefill)."
    )


def test_faster_decoding_that_a_slower_prefill_outweighs_is_slower(results):
    results.add_paired_run([run("plain", [(9, 2)] * 6), run("auto", [(9, 1)] * 6, prefill=5)])
    assert "is slower than plain decoding at concurrency 1 (0.50× end to end" in verdict(results)


def test_systems_apart_are_judged_by_their_repeats_and_a_schedule_by_each_user(results):
    for repeat in range(6):
        assert repeat == 0 or "too few trials, measured apart" in verdict(results)
        for system, seconds in (("plain", 6), ("auto", 3)):
            results.add_paired_run([run(system, [(9, seconds)], 2, rate=1, repeat=repeat, prefill=99)])
    assert "faster than plain decoding at concurrency 2, 1 req/s (2.00× for each user" in verdict(results)


def test_without_a_baseline_there_is_no_verdict(results):
    results.add_paired_run([run("auto", [(9, 1)] * 6)])
    assert verdict(results).startswith("No verdict") and "--baseline-url" in verdict(results)


def warnings(folder, prompts, load, repeats=1, gpus=(), systems=("plain", "auto", "hybrid")):
    cells = [Cell(System(s), workload(prompts), load, n) for n in range(repeats) for s in systems]
    return shortfalls(pair_cells(cells, LaunchedFleet(Setup("large", "small", gpus, (0, 1), 1), folder)))


@pytest.mark.parametrize(("users", "repeats"), [(1, 1), (4, 1), (4, 2), (3, 4)])
def test_the_prompts_that_it_asks_for_are_just_enough(tmp_path, users, repeats):
    needed = math.ceil(6 / repeats) * users
    assert warnings(tmp_path, needed, Load(users), repeats) == []
    (warning,) = warnings(tmp_path, needed - 1, Load(users), repeats)
    assert f"concurrency {users}: it has {needed - 1}. It needs {needed}," in warning
    assert warnings(tmp_path, needed - 1, Load(users), int(warning.split()[-1].rstrip("."))) == []


@pytest.mark.parametrize(("load", "gpus"), [(Load(4, rate=1), ()), (Load(1), ("0", "1"))])
def test_whole_passes_need_repeats(tmp_path, load, gpus):
    (warning,) = warnings(tmp_path, 99, load, 5, gpus)
    assert "It needs --repeats 6" in warning
    assert warnings(tmp_path, 99, load, 6, gpus) == []
    assert "no verdict" in warnings(tmp_path, 99, load, 6, gpus, ["auto"])[0]
