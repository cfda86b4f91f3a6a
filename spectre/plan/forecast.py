"""The steps of a plan, from two URLs to the figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rich.console import Console

from spectre.bench.client import Load
from spectre.bench.data import PromptLimit, Workload
from spectre.bench.endpoint import BenchError
from spectre.bench.progress import SweepProgress
from spectre.bench.prompt_limit import prompt_limit
from spectre.plan import cautions, recording
from spectre.plan.pairing import pair_up
from spectre.plan.prediction import Pair, Prediction, predict
from spectre.plan.server import Server
from spectre.plan.timing import MOST_STEPS, PASSES, Timer, fit

LEAST_IN_FLIGHT = 16  # One user's verify has up to eight rows, and a drafter's branches more.
_SHORTEST_CONTEXT = 128  # Room for the timed steps, and for a prefill larger than a batch.


@dataclass(frozen=True)
class Forecast:
    pair: Pair
    workload: str
    predictions: list[Prediction]
    refusals: list[str]  # what must change before the pair can start
    warnings: list[str]


def connect(base_url: str, draft_url: str) -> tuple[Server, Server]:
    target, drafter = Server.discover("--base-url", base_url), Server.discover("--draft-url", draft_url)
    if target.endpoint.url == drafter.endpoint.url:
        raise BenchError(f"both URLs name {target.endpoint.url}; give --draft-url the small model's server")
    if drafter.algorithm:
        raise drafter.error(f"{drafter.name} speculates with {drafter.algorithm}; name a plain server")
    if drafter.looks_larger_than(target) and _lone_step(drafter) > _lone_step(target):
        raise BenchError(
            f"the drafter, {drafter.name}, is larger and slower than the target, {target.name}; "
            "swap --base-url and --draft-url"
        )
    for server in (target, drafter):
        if server.context_tokens < _SHORTEST_CONTEXT:
            raise server.error(
                f"a context of {server.context_tokens} tokens is too short to time; raise the server's "
                f"--context-length and --max-total-tokens to {_SHORTEST_CONTEXT} or more"
            )
    return target, drafter


def forecast(
    servers: tuple[Server, Server],
    load_workload: Callable[[PromptLimit | None], Workload],
    load: Load,
    concurrencies: Sequence[int],
    console: Console,
) -> Forecast:
    """`load` gives the sampling. Progress goes to `console`."""
    (target, drafter), pairing, in_flight = servers, pair_up(*servers), max(LEAST_IN_FLIGHT, *concurrencies)
    workload = load_workload(prompt_limit(target.tokenizer, target.context_tokens))
    requests, predictions = workload.requests, []
    if (longest := max(request.max_tokens or 0 for request in requests)) < recording.SHORTEST_REPLY:
        raise BenchError(f"replies of {longest} tokens get no drafts; raise --max-tokens")
    if longest > drafter.draft_room - 2:
        raise drafter.error(recording.too_short(drafter, longest))
    console.print(
        f"Load: at most {in_flight} requests at once on each server. {len(requests)} prompts get replies "
        f"of up to {longest} tokens, and then {PASSES} passes time batches of up to {MOST_STEPS} steps."
    )
    with SweepProgress(console, len(requests)) as progress:
        progress.show(f"{target.name} answers")
        answers, refused = recording.answer(target, requests, replace(load, concurrency=in_flight), progress)
    with SweepProgress(console, len(answers)) as progress:
        progress.show(f"{drafter.name} guesses the replies")
        recordings = recording.score(drafter, pairing, answers, progress)
    # At the middle of each reply, which both servers have in their prefix caches by now
    large = Timer(target, in_flight, [r.prompt + r.reply[: len(r.reply) // 2] for r in recordings])
    small = Timer(drafter, in_flight, [r.seen[: -(len(r.reply) // 2)] for r in recordings])
    with SweepProgress(console, 2 * PASSES, "passes") as progress:
        for timer, other in [(large, small), (small, large)] * PASSES:
            timer.run_pass(other, progress.show)
            progress.count_reply()
    pair = Pair(target, drafter, recordings, fit(large.timings), fit(small.timings))
    with SweepProgress(console, len(concurrencies), "loads") as progress:
        for users in concurrencies:
            progress.show(f"simulating concurrency {users}")
            predictions.append(predict(pair, users, progress.refresh))
            progress.count_reply()
    warnings = [f"{len(refused)} of {len(requests)} requests were left out. {first}" for first in refused[:1]]
    warnings += cautions.warnings(pair, max(concurrencies))
    return Forecast(pair, workload.name, predictions, list(cautions.refusals(*servers)), warnings)


def _lone_step(server: Server) -> float:
    return Timer(server, 1, [[1, 2]]).lone_step()
