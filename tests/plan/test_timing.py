"""What the timer infers of a device whose true costs are known, on a virtual clock."""

import math
import random
import threading
from types import SimpleNamespace

import pytest

from benchmarks.simulation.cards import Cards
from spectre.plan import timing
from spectre.plan.timing import PASSES, Stream, Timer, fit, seconds_of
from spectre.policy.cost import Shape
from tests.plan.rig import described

CONTEXT = 2000
CONTEXTS = [[n] * length for n, length in enumerate([CONTEXT - 500, CONTEXT + 500] * 8)]
CARD = Cards.load("h200", "qwen3-32b").target  # Its costs do not have the cost model's form.


@pytest.fixture
def device(monkeypatch):
    device = SimpleNamespace(sent=[], shared=1, noise=lambda: 1.0)
    threads = threading.active_count()

    def stream(server, body):
        prompts, steps = body["input_ids"], body["sampling_params"]["max_new_tokens"] - 1
        if server.name == "other":
            return [Stream(0.0, 1.0, steps)]
        device.sent.append(prompts)
        tokens = sum(map(len, prompts))
        scale = device.noise() * (device.shared if threading.active_count() > threads else 1)
        first = 0.03 + CARD.prefill(tokens, tokens / len(prompts)) * scale
        step = CARD.forward(len(prompts), server.width, tokens / len(prompts)) * scale
        return [Stream(first, first + steps * step, steps) for _ in prompts]

    monkeypatch.setattr(timing, "stream", stream)
    return device


def timed(**info):
    timer = Timer(described(**{"max_total_num_tokens": 10**6, **info}), 16, CONTEXTS)
    for _ in range(PASSES):
        timer.run_pass(Timer(described("other"), 16, CONTEXTS), lambda doing: None)
    return fit(timer.timings)


@pytest.mark.parametrize("info", [{}, {"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": 4}])
def test_verifies_are_inferred_from_what_a_server_shows(device, info):
    model = timed(**info)
    for batch, width in (1, 1), (1, 8), (8, 4), (16, 1), (16, 8), (32, 8), (64, 8):
        found = seconds_of(model, Shape(batch * width, batch, batch * CONTEXT))
        assert found == pytest.approx(CARD.forward(batch, width, CONTEXT), rel=0.08), (batch, width)
    assert max(map(len, device.sent)) == 16


@pytest.mark.parametrize("noise", [0.03, 0.2])
def test_the_doubt_covers_the_error_that_noise_causes(device, noise):
    verify, plain, draws, errors = (
        Shape(128, 16, 16 * CONTEXT),
        Shape(16, 16, 16 * CONTEXT),
        random.Random(0),
        [],
    )
    true, device.noise = (
        CARD.forward(16, 8, CONTEXT) / CARD.forward(16, 1, CONTEXT),
        lambda: draws.lognormvariate(0, noise),
    )
    for model in (timed() for _ in range(20)):
        errors.append(
            abs(math.log(model.seconds(verify) / model.seconds(plain) / true)) / model.doubt(verify, plain)
        )
    assert sum(error < 2 for error in errors) >= 17 and max(errors) > 0.5


def test_a_timed_batch_fits_the_servers_rows_and_half_its_pool(device):
    timed(max_total_num_tokens=10_000, effective_max_running_requests_per_dp=6)
    assert max(map(len, device.sent)) == 6
    assert 3000 < max(sum(map(len, prompts)) for prompts in device.sent) <= 5000


@pytest.mark.parametrize("shared", [1, 1.5])
def test_a_server_is_timed_again_while_the_other_works(device, shared):
    device.shared, threads = shared, threading.active_count()
    assert math.exp(timed().slowdown) == pytest.approx(shared, rel=0.04)
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    "streams",
    [
        lambda steps: [Stream(0.1, 0.5 + 0.01 * (steps - 2), steps), Stream(0.5, 0.5 + 0.01 * steps, steps)],
        lambda steps: [Stream(0.2 + 0.01 * steps, 0.2 + 0.01 * steps, steps)],
    ],
    ids=["one request ran ahead", "the stream came in one lump"],
)
def test_only_steps_of_the_whole_batch_are_timed(streams, monkeypatch):
    monkeypatch.setattr(
        timing, "stream", lambda _, body: streams(body["sampling_params"]["max_new_tokens"] - 1)
    )
    assert Timer(described(), 2, CONTEXTS).lone_step() == pytest.approx(0.01)
