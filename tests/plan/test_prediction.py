"""Predictions from made-up costs, on the virtual clock, and what is said of them."""

import io
import random
from dataclasses import replace

import pytest
from rich.console import Console

from spectre.draft.tuning import STATE_COPIES
from spectre.plan import cautions, report
from spectre.plan.forecast import Forecast
from spectre.plan.prediction import Prediction, machine_of, predict
from spectre.sim.script import TOP
from spectre.sim.transcripts import Transcripts
from tests.plan.rig import LARGE, SMALL, costs, described, pair_of, recordings

EAGLE = {"speculative_algorithm": "EAGLE3", "speculative_num_draft_tokens": 4, "speculative_num_steps": 3}


def predicted(pair, users=1):
    return predict(pair, users, lambda: None)


def spread(found):
    assert found.speedup_low < found.speedup < found.speedup_high
    return found.speedup_high / found.speedup_low


def test_a_script_gives_each_transcript_its_own_tokens_and_guesses():
    originals = recordings(0.5)
    script = Transcripts(originals)
    for original, renamed in zip(originals, script.renamed, strict=True):
        text, start = renamed.prompt + renamed.reply, len(renamed.prompt) - 1
        places = range(start, len(text) - 1)
        assert [script.next_token(text[at], at) for at in places] == renamed.reply
        hits = [script.guesses(text[at], at, 1)[0] == [text[at + 1]] for at in places]
        assert hits == [rank == 0 for rank in original.ranks]
        astray, _ = script.guesses(text[0], start + 1, TOP)
        assert set(astray).isdisjoint(text) and max(astray) < script.vocab_size


def test_the_gain_is_that_of_the_accepted_length_while_rows_are_free_and_ends_with_them():
    alone, crowded = (predicted(pair_of(0.8), users) for users in (1, 16))
    # Eight rows accept 4.2 tokens of endless replies, and a round waits for at most eight draft steps.
    assert 3.3 < alone.accepted_length < 4.5
    assert alone.accepted_length * 0.2 / (0.2 + 8 * 0.01) < alone.speedup < alone.accepted_length
    assert alone.speedup_per_device == pytest.approx(alone.speedup / 2)
    assert 1 < alone.speedup_with_prefill < alone.speedup
    assert alone.speedup_without_drafter == pytest.approx(1, abs=0.02)
    assert crowded.speedup == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("acceptance", "drafter"), [(0.0, SMALL), (1.0, LARGE)], ids=["wrong", "slow"])
def test_a_useless_drafter_gains_nothing(acceptance, drafter):
    assert predicted(pair_of(acceptance, drafts=drafter)).speedup == pytest.approx(1, abs=0.1)


def test_a_batch_that_drains_waits_for_its_slowest_request(monkeypatch):
    monkeypatch.setattr("spectre.sim.pair._NOISE", 0)  # or luck could take it just past plain decoding
    pair = pair_of(0.9, verifies=costs(0.2, free_rows=128))
    found = predicted(replace(pair, recordings=[*pair.recordings[:3], recordings(0.0)[0]]), 4)
    assert found.speedup > 1.8 and 0.7 < found.speedup_in_trials <= 1


def test_servers_that_slow_each_other_gain_less():
    drafts = costs(0.03)
    apart = predicted(pair_of(drafts=drafts)).speedup
    assert predicted(pair_of(drafts=costs(0.03, slowdown=2))).speedup < 0.9 * apart
    assert (
        apart / 2 < predicted(pair_of(verifies=costs(0.2, slowdown=2), drafts=drafts)).speedup < 0.9 * apart
    )


@pytest.fixture
def briefly(monkeypatch):
    for name, value in {"_REPLAYS": 1, "_FEWEST_ROUNDS": 100, "_WARM_UP_ROUNDS": 40}.items():
        monkeypatch.setattr(f"spectre.plan.replay.{name}", value)


def test_the_range_widens_with_few_replies_unlike_replies_and_noisy_timings(briefly):
    pair = pair_of(count=32)
    narrow = spread(predicted(pair))
    assert narrow < 1.25
    mixed = [*recordings(1.0, count=16), *recordings(0.3, count=16)]
    others = pair_of(count=1), replace(pair, recordings=mixed), replace(pair, verifies=costs(0.2, noise=0.3))
    assert all(spread(predicted(other)) > 1.15 * narrow for other in others)


def test_the_range_from_a_sample_of_replies_holds_the_gain_of_them_all(briefly):
    every = [each for acceptance in (0.5, 0.7, 0.8, 0.95) for each in recordings(acceptance, count=8)]
    whole, draws = predicted(pair := replace(pair_of(), recordings=every)).speedup, random.Random(0)
    samples = [predicted(replace(pair, recordings=draws.choices(every, k=8))) for _ in range(10)]
    assert sum(each.speedup_low < whole < each.speedup_high for each in samples) >= 9
    assert min(each.speedup_low for each in samples) > whole / 2


@pytest.mark.parametrize(("steps", "deploys"), [(40, True), (12, False)])
def test_a_target_that_speculates_is_what_the_pair_must_beat(steps, deploys, briefly):
    plain = predicted(pair_of(count=16))
    pair = pair_of(target=described(**EAGLE), verifies=costs(0.2, width=4), count=16, steps=steps)
    found = predicted(pair)
    # Its head may take anything from no time to that of three steps of the drafter.
    free, dear = (plain.speedup * steps / 59 / share for share in (1, 0.85))
    assert found.speedup_low < free < found.speedup < dear < found.speedup_high
    document = report.as_json(Forecast(pair, "made-up", [found], [], []))
    assert (document["baseline"], document["deploy"]) == ("EAGLE3", deploys)
    assert (
        "as fast as with EAGLE3" in document["verdict"] and ("keep EAGLE3" in document["verdict"]) != deploys
    )


def test_a_drafters_replicas_share_its_work_and_count_as_devices():
    slow = {"verifies": costs(0.2, free_rows=128), "drafts": costs(0.04, free_rows=1)}
    one, four = (predicted(pair_of(drafter=described(dp_size=n), **slow), 4) for n in (1, 4))
    assert four.speedup > 1.3 * one.speedup and four.speedup_per_device == pytest.approx(four.speedup / 5)


def test_lookup_finds_the_copies_in_the_text():
    found = predicted(pair_of(0.0, copies=True))
    assert found.speedup > 4 and found.speedup_without_drafter > 4


def test_a_recurrent_drafter_drafts_for_as_many_as_it_has_states_for():
    pair = pair_of(drafter=described(uses_mamba_radix_cache=True, max_mamba_cache_size=4 * STATE_COPIES))
    assert pair.drafter.draft_sequences == 2 and predicted(pair).speedup > 2


def test_a_drafter_with_too_few_rows_gains_less():
    cramped = pair_of(drafter=described(effective_max_running_requests_per_dp=2))
    assert predicted(cramped, 4).speedup < 0.9 * predicted(pair_of(), 4).speedup


@pytest.mark.parametrize(
    ("target", "widths", "is_ragged"),
    [
        (described(), (1, 2, 3, 4, 5, 6, 8), True),
        (described(device="cuda", attention_backend="flashinfer"), (1, 4, 8), False),
        (described(device="cuda", attention_backend="fa3"), (1, 2, 3, 4, 5, 6, 8), True),
        (described(device="cuda", uses_mamba_radix_cache=True), (1, 2, 4), False),
        (described(device="cuda", attention_backend="fa3", attn_dp_size=2), (1, 4, 8), False),
        (described(enable_lora=True), (1, 2, 3, 4, 5, 6, 8), False),
        (described(uses_mamba_radix_cache=True), (1, 2, 3, 4), False),
        (
            described(model={"model_type": "qwen3_vl", "has_image_understanding": True}),
            (1, 2, 3, 4, 5, 6, 8),
            False,
        ),
    ],
)
def test_the_platform_and_the_model_decide_how_a_verify_runs(target, widths, is_ragged):
    machine = machine_of(pair_of(target=target), 1)
    assert (machine.widths, machine.is_ragged) == (widths, is_ragged)


DENSE = {"num_hidden_layers": 64, "sliding_window": 4096, "use_sliding_window": False}


@pytest.mark.parametrize(
    ("target", "widest"),
    [
        (described(config=DENSE), [16, 16, 0, 0]),
        (described(config=DENSE, device="cuda", attention_backend="fa3"), [64, 32, 16, 0]),
        (described(config=DENSE, device="cuda", attention_backend="trtllm_mha"), [0] * 4),
        (described(config=DENSE, enable_lora=True), [0] * 4),
        (described(config=DENSE | {"num_experts": 128}), [0] * 4),
        (described(config={"sliding_window": 512}), [0] * 4),
        (described(), [0] * 4),
    ],
)
def test_trees_are_offered_as_a_target_would(target, widest):
    machine = machine_of(pair_of(target=target), 1)
    assert [max(machine.trees(batch), default=0) for batch in (1, 4, 8, 16)] == widest


def test_trees_gain_where_the_drafters_second_choice_is_often_right():
    def second_on_a_miss(each):
        guesses = [
            [a, token if a != token else b, *rest]
            for token, (a, b, *rest) in zip(each.reply, each.guesses, strict=True)
        ]
        return replace(each, guesses=guesses, chances=[[0.5, 0.45, *[0.001] * (TOP - 2)]] * len(guesses))

    texts = list(map(second_on_a_miss, recordings(0.5)))
    pairs = (replace(pair_of(target=described(config=config)), recordings=texts) for config in ({}, DENSE))
    chains, trees = (predicted(pair).speedup for pair in pairs)
    assert trees > 1.2 * chains


def test_replicas_share_the_users_and_every_rank_is_a_device():
    found = predicted(pair_of(target=described(device="cuda", tp_size=4, dp_size=2)), 4)
    assert (found.batch, found.speedup_per_device) == (2, pytest.approx(found.speedup * 4 / 5))


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        (pair_of(target=described(effective_max_running_requests_per_dp=8)), "runs 8 of 16 requests"),
        (
            pair_of(target=described(max_total_num_tokens=500)),
            "4 of 16 requests at once; raise its --max-total",
        ),
        (
            pair_of(drafter=described(effective_max_running_requests_per_dp=16)),
            "--max-running-requests to 22",
        ),
        (pair_of(drafter=described(max_total_num_tokens=2048)), "need 1,984 tokens of the drafter's KV"),
        (pair_of(drafter=described(context=256), prompt_tokens=400), "only the ends of 4 of 4 prompts"),
    ],
)
def test_each_limit_that_would_cost_drafts_is_named(pair, expected):
    (warning,) = cautions.warnings(pair, 16)
    assert expected in warning


def forecast_of(
    speedups, acceptance=0.8, drafter=SMALL, refusals=(), name="large", whole=None, alone=1, doubt=1
):
    doubts, predictions = {"replies": 0.2, "verifies": 0.1}, []
    for n, gain in enumerate(speedups):
        gains = gain, gain / doubt, gain * doubt, gain / 2, whole or gain, alone, alone / doubt, gain
        predictions.append(Prediction(4**n, 4**n, 2, *gains, 5, doubts))
    return Forecast(
        pair_of(acceptance, described(name), drafts=drafter), "made-up", predictions, [*refusals], []
    )


@pytest.mark.parametrize(
    ("forecast", "expected"),
    [
        (
            forecast_of([3, 1.5, 1.2], doubt=1.2),
            "Deploy: decoding should be at least 2.50× and 1.25× as fast at concurrency 1 and 4, with no",
        ),
        (forecast_of([2.2], doubt=1.2), "Deploy if the drafter's device would otherwise idle: decoding"),
        (forecast_of([3], refusals=["no"]), "Deploy once the refused settings are changed:"),
        (forecast_of([1.4], doubt=1.4), "Do not deploy yet: decoding should be 1.00–1.96× as fast at conc"),
        (forecast_of([1.4], doubt=1.4), "To narrow that, raise --num-prompts."),
        (
            forecast_of([1.05, 1], 0.0),
            "1.05–1.05× as fast at concurrency 1, since the drafter guesses only 0%",
        ),
        (forecast_of([1], drafter=LARGE), "step takes 100% of the target's time"),
        (forecast_of([3], whole=1.02), "whose prompt is not cached would gain only 1.02×."),
        (
            forecast_of([1.6], alone=1.55),
            "Start the target with --spectre-drafters none: lookup alone should",
        ),
        (forecast_of([1.2], alone=1.2, doubt=1.2), "Do not deploy yet"),
        (forecast_of([1]), "too little arithmetic"),
    ],
)
def test_the_verdict(forecast, expected):
    document = report.as_json(forecast)
    assert expected in document["verdict"]
    assert document["deploy"] == document["verdict"].startswith("Deploy")


def test_a_models_name_stays_text():
    console = Console(file=io.StringIO())
    report.print_forecast(forecast_of([3], name="[/bold]:smile:"), console)
    assert "Target:  [/bold]:smile:, " in console.file.getvalue()
