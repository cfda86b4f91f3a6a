"""A forecast for people, and as JSON. The advice rests on the low end of each range."""

from dataclasses import asdict
from typing import Any

from rich.console import Console

from spectre.bench.report import Grid, print_grid
from spectre.plan.forecast import Forecast
from spectre.plan.prediction import Pair, Prediction
from spectre.target import tuning

VERSION = 1
WORTHWHILE = 1.1  # Less does not repay a change to a deployment.
_TO_NARROW = {
    "replies": "raise --num-prompts",
    "head": "give --base-url a server of that model that does not speculate",
    "host": "measure with spectre bench",
}


def gaining(forecast: Forecast) -> list[Prediction]:
    """The loads at which the pair surely gains, and gains more than lookup would alone."""
    return [
        each
        for each in forecast.predictions
        if each.speedup_low >= max(WORTHWHILE, each.speedup_without_drafter)
        and each.speedup >= WORTHWHILE * each.speedup_without_drafter
    ]


def verdict(forecast: Forecast) -> str:
    pair, loads = forecast.pair, forecast.predictions
    as_fast = f"as fast as with {pair.target.algorithm}" if pair.target.algorithm else "as fast"
    if gains := gaining(forecast):
        others = [each for each in loads if each not in gains]
        speeds = [f"{each.speedup_low:.2f}×" for each in gains]
        idle = all(each.speedup_per_device * each.speedup_low < each.speedup for each in gains)
        parts = [
            "Deploy once the refused settings are changed" if forecast.refusals else "Deploy",
            " if the drafter's device would otherwise idle" * idle,
            f": decoding should be at least {_listed(speeds)} {as_fast} at {_users(gains)}",
            f", with no clear gain from the drafter at {_users(others)}" if others else "",
        ]
        if (whole := max(each.speedup_with_prefill for each in gains)) < WORTHWHILE:
            parts.append(f", but a request whose prompt is not cached would gain only {whole:.2f}×")
        return "".join(parts) + "."
    best = max(loads, key=lambda each: each.speedup_without_drafter_low)
    if (alone := best.speedup_without_drafter_low) >= WORTHWHILE:
        return (
            "Do not deploy this drafter, which adds no clear gain. Start the target with --spectre-drafters "
            f"none: lookup alone should be at least {alone:.2f}× {as_fast} at {_users([best])}."
        )
    best = max(loads, key=lambda each: each.speedup_high)
    expected = f"decoding should be {_range(best)} {as_fast} at {_users([best])}"
    if best.speedup >= WORTHWHILE:
        fix = _TO_NARROW.get(
            max(best.doubts, key=best.doubts.__getitem__), "plan when both servers are quiet"
        )
        return f"Do not deploy yet: {expected}, which is no sure gain. To narrow that, {fix}."
    if pair.target.algorithm:
        return f"Do not deploy, and keep {pair.target.algorithm}: at best, {expected}."
    return f"Do not deploy: at best, {expected}, since {_why_not(pair)}."


def as_json(forecast: Forecast) -> dict[str, Any]:
    pair = forecast.pair
    servers = {"target": (pair.target, pair.step_today(1)), "drafter": (pair.drafter, pair.draft_step(1))}
    return {
        "version": VERSION,
        "baseline": pair.target.algorithm or "plain",
        "acceptance": pair.acceptance,
        "predictions": [asdict(each) for each in forecast.predictions],
        "deploy": bool(gaining(forecast)),
        "verdict": verdict(forecast),
        "warnings": forecast.refusals + forecast.warnings,
        "scored_tokens": pair.tokens,
    } | {
        role: {
            "url": server.endpoint.url,
            "model": server.name,
            "devices": server.devices,
            "step_seconds": step,
        }
        for role, (server, step) in servers.items()
    }


def print_forecast(forecast: Forecast, console: Console) -> None:
    def say(text: str) -> None:
        console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)

    pair, algorithm = forecast.pair, forecast.pair.target.algorithm
    today = f" of {pair.accepted_length_today:.2f} tokens with {algorithm}. Speed-ups are against that."
    say(f"Target:  {pair.target.name}, {1000 * pair.step_today(1):.1f} ms a step{today * bool(algorithm)}")
    say(f"Drafter: {pair.drafter.name}, {1000 * pair.draft_step(1):.1f} ms a step")
    say(
        f"The drafter guessed {pair.acceptance:.0%} of {pair.tokens:,} tokens, in {len(pair.recordings)} "
        f"replies to {forecast.workload} prompts."
    )
    header = ["concurrency", "accepted length", "speed-up", "per device", "with prefill", "no drafter"]
    lines = [
        [str(each.concurrency), f"{each.accepted_length:.2f}", _range(each)]
        + [
            f"{x:.2f}×"
            for x in (each.speedup_per_device, each.speedup_with_prefill, each.speedup_without_drafter)
        ]
        for each in forecast.predictions
    ]
    print_grid(Grid("", header, lines), console)
    for warning in forecast.refusals + forecast.warnings:
        say(f"Warning: {warning}")
    say(verdict(forecast))


def _why_not(pair: Pair) -> str:
    if pair.acceptance < tuning.POOR_ACCEPTANCE:
        return f"the drafter guesses only {pair.acceptance:.0%} of the target's tokens"
    if (share := pair.draft_step(1) / pair.step_today(1)) > pair.acceptance / 2:
        return f"the drafter's step takes {share:.0%} of the target's time"
    return "at this load the target has too little arithmetic to spare for drafts"


def _range(prediction: Prediction) -> str:
    return f"{prediction.speedup_low:.2f}–{prediction.speedup_high:.2f}×"


def _users(predictions: list[Prediction]) -> str:
    return f"concurrency {_listed([str(each.concurrency) for each in predictions])}"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
