"""A forecast for people, and as JSON."""

from dataclasses import asdict
from typing import Any

from rich.console import Console

from spectre.bench.report import Grid, print_grid
from spectre.plan.forecast import Forecast
from spectre.plan.prediction import Prediction
from spectre.plan.server import Server
from spectre.plan.timing import Timings
from spectre.target import tuning

VERSION = 1
WORTHWHILE = 1.15  # A smaller gain is within the error that a prediction may have.
_OVER_LOOKUP = 1.1  # Both sides of that ratio have the same timings, so less of it is error.


def _users(predictions: list[Prediction]) -> str:
    *others, last = (str(each.concurrency) for each in predictions)
    return f"concurrency {', '.join(others)} and {last}" if others else f"concurrency {last}"


def _why_not(forecast: Forecast) -> str:
    acceptance = forecast.pair.acceptance
    if acceptance < tuning.POOR_ACCEPTANCE:
        return f"the drafter guesses only {acceptance:.0%} of the target's tokens"
    if (share := forecast.drafter_timings.rows[1] / forecast.target_timings.rows[1]) > acceptance / 2:
        return f"the drafter's step takes {share:.0%} of the target's time"
    return "at this load the target has too little arithmetic to spare for drafts"


def gaining(forecast: Forecast) -> list[Prediction]:
    """The loads at which the pair gains, and gains more than lookup would alone."""
    return [
        each
        for each in forecast.predictions
        if each.speedup >= max(WORTHWHILE, _OVER_LOOKUP * each.speedup_without_drafter)
    ]


def verdict(forecast: Forecast) -> str:
    if not (gains := gaining(forecast)):
        if (alone := max(each.speedup_without_drafter for each in forecast.predictions)) >= WORTHWHILE:
            return (
                "Do not deploy this drafter: it adds little to the target's own lookup, with which decoding "
                f"would be up to {alone:.2f}× as fast with no drafter."
            )
        best = max(each.speedup for each in forecast.predictions)
        return f"Do not deploy: decoding would be at best {best:.2f}× as fast, since {_why_not(forecast)}."
    speeds = dict.fromkeys(f"{pick(each.speedup for each in gains):.2f}×" for pick in (min, max))
    others = [each for each in forecast.predictions if each not in gains]
    parts = [
        "Deploy once the refused settings are changed" if forecast.refusals else "Deploy",
        " if the drafter's device would otherwise idle" * all(each.speedup_per_device < 1 for each in gains),
        f": decoding would be {' to '.join(speeds)} as fast at {_users(gains)}",
        f", with no clear gain from the drafter at {_users(others)}" if others else "",
    ]
    if (whole := max(each.speedup_with_prefill for each in gains)) < WORTHWHILE:
        parts.append(f", but a request whose prompt is not cached would gain only {whole:.2f}×")
    return "".join(parts) + "."


def _described(server: Server, timings: Timings) -> dict[str, Any]:
    return {
        "url": server.endpoint.url,
        "model": server.name,
        "devices": server.devices,
        "seconds": asdict(timings),
    }


def as_json(forecast: Forecast) -> dict[str, Any]:
    pair = forecast.pair
    return {
        "version": VERSION,
        "acceptance": pair.acceptance,
        "predictions": [asdict(each) for each in forecast.predictions],
        "deploy": bool(gaining(forecast)),
        "verdict": verdict(forecast),
        "warnings": forecast.refusals + forecast.warnings,
        "scored_tokens": sum(len(each.reply) for each in pair.transcripts),
        "target": _described(pair.target, forecast.target_timings),
        "drafter": _described(pair.drafter, forecast.drafter_timings),
    }


def print_forecast(forecast: Forecast, console: Console) -> None:
    def say(text: str) -> None:
        console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)

    pair, tokens = forecast.pair, sum(len(each.reply) for each in forecast.pair.transcripts)
    say(f"Target:  {pair.target.name}, {1000 * forecast.target_timings.contexts[1]:.1f} ms a step")
    say(f"Drafter: {pair.drafter.name}, {1000 * forecast.drafter_timings.contexts[1]:.1f} ms a step")
    say(
        f"The drafter guessed {pair.acceptance:.0%} of {tokens:,} tokens, in {len(pair.transcripts)} replies "
        f"to {forecast.workload} prompts."
    )
    header = ["concurrency", "accepted length", "speed-up", "per device", "with prefill", "no drafter"]
    lines = [
        [
            *(str(each.concurrency), f"{each.accepted_length:.2f}"),
            *(f"{gain:.2f}×" for gain in (each.speedup, each.speedup_per_device, each.speedup_with_prefill)),
            f"{each.speedup_without_drafter:.2f}×",
        ]
        for each in forecast.predictions
    ]
    print_grid(Grid("", header, lines), console)
    for warning in forecast.refusals + forecast.warnings:
        say(f"Warning: {warning}")
    say(verdict(forecast))
