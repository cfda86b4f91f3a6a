"""Has the large model answer a workload, and the small one guess each token of those answers."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from spectre.bench.client import SILENCE_LIMIT_SECONDS, Load, body_of
from spectre.bench.data import Request
from spectre.bench.endpoint import BenchError, HttpError
from spectre.bench.progress import SweepProgress
from spectre.plan.pairing import Pairing
from spectre.plan.server import Server
from spectre.policy.context import FIRST_BUDGET, cut_of
from spectre.sim.script import TOP
from spectre.sim.transcripts import Transcript

SHORTEST_REPLY = 3  # A target drafts for none that is shorter.
Call = tuple[str, dict[str, Any]]  # a path and a body


class Answer(NamedTuple):
    prompt: list[int]
    reply: list[int]
    steps: int  # that the target took to decode it


@dataclass(frozen=True)
class Recording(Transcript):
    steps: int
    seen: list[int]  # the text as the drafter saw it, in its own ids


def answer(
    target: Server, requests: Sequence[Request], load: Load, progress: SweepProgress
) -> tuple[list[Answer], list[BenchError]]:
    """The answers that are long enough to be drafted for, and the server's refusals."""
    calls = [_answering(target, request, load) for request in requests]
    outcomes, answers = _post_all(target, calls, load.concurrency, progress), []
    refusals = [outcome for outcome in outcomes if isinstance(outcome, BenchError)]
    if len(refusals) == len(outcomes):
        raise BenchError(f"{refusals[0]}; every request was refused, so mend or shorten them")
    for outcome in (outcome for outcome in outcomes if not isinstance(outcome, BenchError)):
        choice, drafts = outcome["choices"][0], (outcome.get("sglext") or {}).get("spec_tokens_details") or {}
        if not choice.get("prompt_token_ids"):
            raise target.error(
                f"SGLang {target.info.get('version')} returned no token ids; use 0.5.23 or later"
            )
        if len(reply := choice.get("response_token_ids") or choice.get("token_ids") or []) >= SHORTEST_REPLY:
            if target.algorithm and not drafts.get("spec_verify_ct"):
                raise target.error(f"{target.algorithm} reports no count of its steps; name a plain server")
            answers.append(Answer(choice["prompt_token_ids"], reply, target.steps_of(drafts, len(reply))))
    if not answers:
        raise target.error(
            f"no reply has {SHORTEST_REPLY} tokens, so none would get drafts; use prompts with longer answers"
        )
    return answers, refusals


def score(
    drafter: Server, pairing: Pairing, answers: Sequence[Answer], progress: SweepProgress
) -> list[Recording]:
    """One at a time, since each holds a whole distribution for every token of its reply."""
    recordings = []
    for prompt, reply, steps in answers:
        pieces, ends = pairing.to_drafter(prompt + reply)
        start, *ends = ends[len(prompt) - 1 :]
        if (room := drafter.draft_room - (len(pieces) - start)) < 2:
            raise drafter.error(too_short(drafter, len(pieces) - start))
        # A target shows its drafter only the ends of a long prompt.
        head, skip = cut_of(start, start, 1.0, min(room, FIRST_BUDGET))
        body = {
            "input_ids": (seen := pieces[:head] + pieces[head + skip :]),
            "sampling_params": {"max_new_tokens": 1, "temperature": 0, **drafter.opt_out},
            "return_logprob": True,
            "top_logprobs_num": 4 * TOP if pairing.translation else TOP,
            "logprob_start_len": start - skip - 1,
        }
        if isinstance(outcome := _post_all(drafter, [("/generate", body)], 1, progress)[0], BenchError):
            raise outcome
        tops = outcome["meta_info"]["input_top_logprobs"]
        ranked = [_ranked(pairing, tops[end - len(pieces)]) for end in (start, *ends[:-1])]
        guesses, chances = ([list(each) for each in part] for part in zip(*ranked, strict=True))
        recordings.append(Recording(prompt, reply, guesses, chances, steps, seen))
    return recordings


def too_short(drafter: Server, reply: int) -> str:
    return (
        f"the drafter's context would hold {drafter.draft_room} tokens of a request, too few for a reply of "
        f"{reply}; lower --max-tokens, or raise its --context-length and --max-total-tokens"
    )


def _ranked(pairing: Pairing, top: list[Any]) -> tuple[Any, ...]:
    """The guesses and their chances. Several tokens may be one guess, so ids below 0 fill the list."""
    chances = defaultdict(float, {-place: 0.0 for place in range(1, TOP)})
    for (logprob, *_), token in zip(top, pairing.to_target([entry[1] for entry in top]), strict=True):
        chances[token] += 0.0 if logprob is None else math.exp(logprob)
    return tuple(zip(*sorted(chances.items(), key=lambda guess: -guess[1])[:TOP], strict=True))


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
    wanted = {"return_token_ids": True, "return_spec_tokens_details": bool(target.algorithm)}
    return request.path, body | {"stream": False, "n": 1} | wanted
