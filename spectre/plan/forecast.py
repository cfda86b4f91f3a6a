"""The steps of a plan, from two URLs to the figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rich.console import Console

from spectre.bench.client import Load
from spectre.bench.data import PromptLimit, Request, Workload
from spectre.bench.endpoint import BenchError
from spectre.bench.progress import SweepProgress
from spectre.bench.prompt_limit import prompt_limit
from spectre.plan import cautions, recording
from spectre.plan.pairing import Pairing, pair_up
from spectre.plan.prediction import Pair, Prediction, predict
from spectre.plan.server import Server
from spectre.plan.timing import MOST_STEPS, PASSES, Timer, Timings

LEAST_IN_FLIGHT = 16  # One user's verify has up to eight rows, and a drafter's branches more.
_SHORTEST_CONTEXT = 128  # Room for the timed steps, and for three sizes of prefill.


@dataclass(frozen=True)
class Forecast:
    pair: Pair
    workload: str
    target_timings: Timings
    drafter_timings: Timings
    predictions: list[Prediction]
    refusals: list[str]  # what must change before the pair can start
    warnings: list[str]


def connect(base_url: str, draft_url: str) -> tuple[Server, Server]:
    target, drafter = Server.discover("--base-url", base_url), Server.discover("--draft-url", draft_url)
    if target.endpoint.url == drafter.endpoint.url:
        raise BenchError(f"both URLs name {target.endpoint.url}; give --draft-url the small model's server")
    if drafter.looks_larger_than(target) and _is_slower(drafter, target):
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
    target, drafter = servers
    pairing = pair_up(target, drafter)
    workload = load_workload(prompt_limit(target.tokenizer, target.context_tokens))
    longest = _longest_reply(drafter, workload.requests)
    in_flight = max(LEAST_IN_FLIGHT, *concurrencies)
    console.print(
        f"Load: at most {in_flight} requests at once on each server. "
        f"{len(workload.requests)} prompts get replies of up to {longest} tokens, and then {PASSES} passes "
        f"time batches of up to {MOST_STEPS} tokens a request.",
        markup=False,
    )
    refusals, warnings = list(cautions.refusals(*servers)), list(cautions.about_settings(*servers, pairing))
    with SweepProgress(console, len(workload.requests)) as progress:
        progress.show(f"{target.name} answers")
        answers, refused = recording.answer(
            target, workload.requests, replace(load, concurrency=in_flight), progress
        )
    if refused:
        warnings.append(f"{len(refused)} of {len(workload.requests)} requests were left out. {refused[0]}")
    with SweepProgress(console, len(answers)) as progress:
        progress.show(f"{drafter.name} guesses the replies")
        pair = Pair(target, drafter, recording.score(drafter, pairing, answers, progress))
    warnings += cautions.about_load(pair, concurrencies)
    timings = _time(pair, pairing, concurrencies, in_flight, console)
    warnings += [*cautions.about_timings(target, timings[0]), *cautions.about_timings(drafter, timings[1])]
    predictions = []
    with SweepProgress(console, len(concurrencies), "loads") as progress:
        for users in concurrencies:
            progress.show(f"simulating concurrency {users}")
            predictions.append(predict(pair, *timings, users, progress.refresh))
            progress.count_reply()
    return Forecast(pair, workload.name, *timings, predictions, refusals, warnings)


def _is_slower(server: Server, other: Server) -> bool:
    mine, theirs = (Timer(each, 1, lambda doing: None).lone_step() for each in (server, other))
    return mine > theirs


def _longest_reply(drafter: Server, requests: Sequence[Request]) -> int:
    longest, room = max(request.max_tokens or 0 for request in requests), recording.draft_room(drafter)
    if longest < recording.SHORTEST_REPLY:
        raise BenchError(f"replies of {longest} tokens get no drafts; raise --max-tokens")
    if longest > room - 2:
        raise drafter.error(
            f"the drafter's context would hold {room} tokens of a request, too few for a reply of {longest}; "
            "lower --max-tokens, or raise its --context-length and --max-total-tokens"
        )
    return longest


def _time(
    pair: Pair, pairing: Pairing, concurrencies: Sequence[int], in_flight: int, console: Console
) -> tuple[Timings, Timings]:
    """At the middle of each reply, which both servers have in their prefix caches by now."""
    batches = [pair.batch_at(users) for users in concurrencies]
    halves = [(each, each.reply[: len(each.reply) // 2]) for each in pair.transcripts]
    whole = [each.prompt + half for each, half in halves]
    seen = [pairing.to_drafter(pair.view(each) + half) for each, half in halves]
    most_tokens = max(batch * max(*pair.widths, *pair.tree_widths(batch)) for batch in batches)
    timings = []
    with SweepProgress(console, 2, "servers") as progress:
        target, drafter = (Timer(server, in_flight, progress.show) for server in (pair.target, pair.drafter))
        for timer, contexts in ((target, whole), (drafter, seen)):
            timings.append(timer.measure(contexts, batches, most_tokens))
            progress.count_reply()
        slowdowns = target.slowdown_beside(drafter), drafter.slowdown_beside(target)
    return replace(timings[0], slowdown=slowdowns[0]), replace(timings[1], slowdown=slowdowns[1])
