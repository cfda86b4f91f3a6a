"""What the timer infers of a device whose true costs are known, on a virtual clock."""

import itertools
import math
import threading
from collections import defaultdict

import pytest

from spectre.plan import cautions, timing
from spectre.plan.timing import Timer, Timings, step_seconds
from spectre.sim.machine import verify_cost
from tests.plan.rig import described

CONTEXT = 2000
CONTEXTS = [[n] * length for n, length in enumerate([CONTEXT - 500, CONTEXT + 500] * 4)]


def forward(rows, kv_tokens):
    """A card that computes 160 rows while it reads its weights."""
    return math.hypot(0.018, 0.00011 * rows) + 6e-8 * kv_tokens


@pytest.fixture
def sent(monkeypatch):
    batches = []

    def stream_times(server, body):
        prompts, count = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        batches.append(prompts)
        first = 0.03 + forward(sum(map(len, prompts)), 0)
        # One slow spell, as a busy server has.
        step = forward(len(prompts), sum(map(len, prompts))) * (3 if len(batches) in (4, 5) else 1)
        return [{1 + done: first + done * step for done in range(count)} for _ in prompts]

    monkeypatch.setattr(timing, "stream_times", stream_times)
    return batches


@pytest.mark.parametrize(("batch", "width"), [(1, 1), (1, 8), (8, 4), (32, 1), (32, 8), (64, 8)])
def test_a_verify_is_inferred_from_what_a_plain_server_shows(sent, batch, width):
    server = described(max_total_num_tokens=10**6)
    found = Timer(server, 16, lambda doing: None).measure(CONTEXTS, [1, 8, 32], 512)
    verify = verify_cost(found.row_curve(), found.context_curve())
    assert verify(batch, width) == pytest.approx(forward(batch * width, batch * CONTEXT), rel=0.03)
    assert max(map(len, sent)) == 16


def test_a_timed_batch_fits_the_servers_rows_and_half_its_pool(sent):
    server = described(max_total_num_tokens=10_000, effective_max_running_requests_per_dp=6)
    found = Timer(server, 16, lambda doing: None).measure(CONTEXTS, [6], 48)
    assert (max(found.rows), max(found.contexts)) == (6, 2)
    assert max(sum(map(len, prompts)) for prompts in sent) <= 5000


@pytest.mark.parametrize("shared", [1, 1.5])
def test_a_server_is_timed_again_while_the_other_works(shared, monkeypatch):
    is_working = threading.Event()

    def stream_times(server, body):
        prompts, count = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        if server.name == "other":
            is_working.set()
        elif threading.active_count() > threads:
            assert is_working.wait(10)
        step = 0.02 * (shared if threading.active_count() > threads else 1)
        return [{done: done * step for done in range(1, count + 1)} for _ in prompts]

    monkeypatch.setattr(timing, "stream_times", stream_times)
    threads, timers = threading.active_count(), [Timer(described(n), 16, len) for n in ("mine", "other")]
    for timer in timers:
        timer.measure(CONTEXTS, [1], 8)
    is_working.clear()
    assert timers[0].slowdown_beside(timers[1]) == pytest.approx(shared)
    assert is_working.is_set() and threading.active_count() == threads


def test_only_steps_of_the_whole_batch_are_timed():
    early = {1: 0.0, 2: 0.1, 3: 0.2, 4: 1.2, 5: 1.5, 6: 1.8, 7: 2.1, 8: 2.4}
    late = {1: 0.9, 2: 1.2, 3: 1.5, 4: 1.8, 5: 2.1, 6: 2.4, 7: 2.5, 8: 2.6}
    assert step_seconds([early, late]) == pytest.approx(0.3)


def test_a_stream_that_comes_in_one_lump_is_timed_whole(monkeypatch):
    def stream_times(server, body):
        count = body["sampling_params"]["max_new_tokens"]
        return [{count: 0.5 + 0.01 * count}]

    monkeypatch.setattr(timing, "stream_times", stream_times)
    assert Timer(described(), 1, print).lone_step() == pytest.approx(0.01)


def test_more_rows_never_cost_less():
    rows = Timings({1: 0.24, 2: 0.2, 4: 0.22, 8: 0.3}, {}, {4: 0.2, 8: 0.3}).row_curve()
    assert [rows(count) for count in (1, 2, 4, 8, 16)] == pytest.approx([0.22, 0.22, 0.22, 0.3, 0.6])


@pytest.mark.parametrize(
    ("passes", "warnings"), [((1, 1.1, 1.05), 0), ((1.8, 1.9, 1), 1), ((1, 0.01, 1.1), 1)]
)
def test_slowed_passes_and_held_up_streams_are_left_out_and_warned_of(passes, warnings, monkeypatch):
    speeds = defaultdict(lambda: itertools.cycle(passes))

    def stream_times(server, body):
        prompts, count = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        step = 0.02 * next(speeds[len(prompts), len(prompts[0])])
        return [{done: done * step for done in range(1, count + 1)} for _ in prompts]

    monkeypatch.setattr(timing, "stream_times", stream_times)
    found = Timer(described(), 16, lambda doing: None).measure(CONTEXTS, [1], 8)
    assert list(found.rows.values()) == pytest.approx([0.02] * 7)
    assert len(list(cautions.about_timings(described(), found))) == warnings
