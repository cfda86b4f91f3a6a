"""Has the large model answer a workload, and the small one guess each token of those answers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from spectre.bench.client import SILENCE_LIMIT_SECONDS, Load, body_of
from spectre.bench.data import Request
from spectre.bench.endpoint import BenchError, HttpError
from spectre.bench.progress import SweepProgress
from spectre.plan.pairing import Pairing
from spectre.plan.server import Server
from spectre.policy.context import cut_of
from spectre.settings import Settings
from spectre.sim.script import TOP
from spectre.sim.transcripts import Transcript
from spectre.target.placements import DRAFT_HEADROOM

SHORTEST_REPLY = 3  # A target drafts for none that is shorter.
Call = tuple[str, dict[str, Any]]  # a path and a body


class Answer(NamedTuple):
    prompt: list[int]
    reply: list[int]


def draft_room(drafter: Server) -> int:
    """The tokens of one sequence that it would hold for a target."""
    share = int(drafter.pool_tokens * Settings("draft").kv_share)
    return min(drafter.context_tokens, share) - DRAFT_HEADROOM


def answer(
    target: Server, requests: Sequence[Request], load: Load, progress: SweepProgress
) -> tuple[list[Answer], list[BenchError]]:
    """The answers that are long enough to be drafted for, and the server's refusals."""
    calls = [_answering(target, request, load) for request in requests]
    outcomes = _post_all(target, calls, load.concurrency, progress)
    refusals = [outcome for outcome in outcomes if isinstance(outcome, BenchError)]
    if len(refusals) == len(outcomes):
        raise BenchError(f"{refusals[0]}; every request was refused, so mend or shorten them")
    choices = [outcome["choices"][0] for outcome in outcomes if not isinstance(outcome, BenchError)]
    if not all(choice.get("prompt_token_ids") for choice in choices):
        raise target.error(f"SGLang {target.info.get('version')} returned no token ids; use 0.5.23 or later")
    answers = [
        Answer(choice["prompt_token_ids"], choice.get("response_token_ids") or choice.get("token_ids") or [])
        for choice in choices
    ]
    if not (answers := [found for found in answers if len(found.reply) >= SHORTEST_REPLY]):
        raise target.error(
            f"no reply has {SHORTEST_REPLY} tokens, so none would get drafts; use prompts with longer answers"
        )
    return answers, refusals


def score(
    drafter: Server, pairing: Pairing, answers: Sequence[Answer], progress: SweepProgress
) -> list[Transcript]:
    """One at a time, since each holds a whole distribution for every token of its reply."""
    calls = [_scoring(drafter, pairing, found) for found in answers]
    outcomes, transcripts = _post_all(drafter, calls, 1, progress), []
    for (prompt, reply), outcome in zip(answers, outcomes, strict=True):
        if isinstance(outcome, BenchError):
            raise outcome
        tops = outcome["meta_info"]["input_top_logprobs"][-len(reply) :]
        guesses = [pairing.to_target([entry[1] for entry in top]) for top in tops]
        chances = [[0.0 if entry[0] is None else math.exp(entry[0]) for entry in top] for top in tops]
        transcripts.append(Transcript(prompt, reply, guesses, chances))
    return transcripts


def drafters_view(prompt: list[int], reply_tokens: int, room: int) -> list[int]:
    """The prompt, or only its ends, as a target cuts one for a drafter that is too short."""
    if len(prompt) + reply_tokens <= room:
        return prompt
    head, skip = cut_of(len(prompt), len(prompt), 1.0, max(2, room - reply_tokens))
    return prompt[:head] + prompt[head + skip :]


def _post_all(server: Server, calls: Sequence[Call], in_flight: int, progress: SweepProgress) -> list[Any]:
    """Each call's answer, or the error if the server is well but would not take it."""

    def post(call: Call) -> Any:
        try:
            outcome = server.endpoint.call(*call, timeout=SILENCE_LIMIT_SECONDS)
        except BenchError as error:
            outcome = server.error(error)
            if not (isinstance(error, HttpError) and error.code == 400):
                raise outcome from None
        progress.count_reply()
        return outcome

    # Unlike an executor's, its threads end with the process, so Ctrl-C closes the calls and the server stops.
    with ThreadPool(in_flight) as pool:
        outcomes = pool.map_async(post, calls, chunksize=1)
        while not outcomes.ready():
            outcomes.wait(1)
            progress.refresh()
        return outcomes.get()


def _answering(target: Server, request: Request, load: Load) -> Call:
    body = body_of(replace(target.endpoint, opts_out=bool(target.opt_out)), request, load)
    del body["stream_options"]  # A chat's token ids are not streamed.
    return request.path, body | {"stream": False, "n": 1, "return_token_ids": True}


def _scoring(drafter: Server, pairing: Pairing, found: Answer) -> Call:
    prompt = drafters_view(found.prompt, len(found.reply), draft_room(drafter))
    return "/generate", {
        "input_ids": pairing.to_drafter(prompt + found.reply),
        "sampling_params": {"max_new_tokens": 1, "temperature": 0, **drafter.opt_out},
        "return_logprob": True,
        "top_logprobs_num": TOP,
        "logprob_start_len": len(prompt) - 1,
    }
