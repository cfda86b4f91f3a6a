"""Later questions on a document and later turns of a chat: `auto` against plain, and what is prefilled again.

Each request follows from the one before, so this pairs its own trials. The first of each is not timed.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.experiment import Experiment, Inputs
from benchmarks.runner import main
from benchmarks.summary import PROMPT_TOKENS
from spectre.bench.client import Load, Reply
from spectre.bench.compare import Record
from spectre.bench.data import Request, Workload
from spectre.bench.data.workload import Messages, user_message
from spectre.bench.endpoint import BenchError, Endpoint, sum_counters
from spectre.bench.fleet import Fleet
from spectre.bench.meter import Meter, Method, Trial
from spectre.bench.metrics import divide
from spectre.bench.paired_runs import Cell
from spectre.bench.report import DETAIL, SPEED, Column, figure
from spectre.bench.systems import Conditions, System

SYSTEMS = (System("plain"), System("auto"))
DOCUMENT_CHARS, OPENING_CHARS = 6500, 1000  # about 1,500 and 230 tokens
TOKENS = 24
# One to warm up with, and the six trials that an interval needs
QUESTIONS = (
    "Summarize the text in a paragraph.",
    "Describe the people in the text, and what each of them did.",
    "List the main events of the text in order.",
    "Explain why this story matters.",
    "Describe the places that the text mentions.",
    "Retell the beginning of the text in your own words.",
    "Explain what might happen next, and why.",
)
NOTES = [
    "Every system had answered one request on the same text, so each target had it cached.",
    "Prefilled again is the share of a prompt's old tokens for which the drafter reused no KV. A chat's are "
    "the last prompt and reply. For a question the whole prompt counts, so that share is an upper bound.",
]
REUSE: list[Column] = [
    ("prompt tokens", figure("prompt_tokens", ".0f")),
    ("the drafter prefilled", figure("drafter_prefilled_tokens", ".0f")),
    ("the drafter reused", figure("drafter_reused_tokens", ".0f")),
    ("prefilled again", figure("prefilled_again", ".1%")),
]

# From the last prompt, its reply and a question, the next prompt
Follow = Callable[[Messages, str, str], Messages]


@dataclass
class Run:
    """One system's timed trials of one case."""

    trials: list[Trial] = field(default_factory=list)
    drafter: Counter[str] = field(default_factory=Counter)  # how its totals grew in them
    old_tokens: int = 0

    def add(self, trial: Trial, drafter: Counter[str], last: Reply) -> None:
        self.trials.append(trial)
        self.drafter += drafter
        self.old_tokens += min(trial.replies[0].prompt_tokens, last.prompt_tokens + last.tokens)

    def reuse(self) -> dict[str, float | None]:
        again = max(0, self.old_tokens - self.drafter["reused_tokens"])
        counts = {f"drafter_{name}": self.drafter[name] for name in ("prefilled_tokens", "reused_tokens")}
        return {**counts, "prefilled_again": divide(again, self.old_tokens)}


class Case:
    def __init__(self, name: str, text: str, follow: Follow, tokens: int) -> None:
        self.name, self._text, self._follow, self._tokens = name, text, follow, tokens
        self._workload, self._meter = Workload(name, [], {}, 0), Meter(Method(prefix_cache="keep"))

    def __str__(self) -> str:
        return self.name

    def measure(self, fleet: Fleet) -> list[Record]:
        """Every system gets the prompts that plain decoding's replies lead to."""
        fleet.prepare([(system, Conditions()) for system in SYSTEMS], lambda _: None)
        messages, runs = about(self._text, QUESTIONS[0]), {system: Run() for system in SYSTEMS}
        last = {
            s: self._ask(fleet, s, Request("first", messages, self._tokens))[0].replies[0] for s in SYSTEMS
        }
        for number, question in enumerate(QUESTIONS[1:]):
            messages = self._follow(messages, last[SYSTEMS[0]].text, question)
            self._workload.requests.append(request := Request(f"later-{number}", messages, self._tokens))
            for system in SYSTEMS[::-1] if number % 2 else SYSTEMS:
                trial, drafter = self._ask(fleet, system, request)
                runs[system].add(trial, drafter, last[system])
                last[system] = trial.replies[0]
        return [self._record(system, run) for system, run in runs.items()]

    def _ask(self, fleet: Fleet, system: System, request: Request) -> tuple[Trial, Counter[str]]:
        cell = Cell(system, self._workload, Load())
        with fleet.deploy(*cell.need) as deployment:
            before = _totals(deployment.drafter)
            trial = self._meter.run_trial(cell, deployment, [request], 0, lambda: None)
            if error := trial.replies[0].error:
                raise BenchError(f"{cell}: {error}")
            return trial, _totals(deployment.drafter) - before

    def _record(self, system: System, run: Run) -> Record:
        record = self._meter.record(Cell(system, self._workload, Load()), run.trials)
        if system.is_spectre:
            record["metrics"] |= run.reuse()
        return record


def about(text: str, question: str) -> Messages:
    return user_message(f"{text}\n\n{question}")


def next_turn(chat: Messages, reply: str, question: str) -> Messages:
    return [*chat, {"role": "assistant", "content": reply}, *user_message(question)]


def _totals(drafter: Endpoint | None) -> Counter[str]:
    return Counter(sum_counters(drafter.spectre_states(), "totals") if drafter else {})


def series(inputs: Inputs) -> list[Case]:
    (passages,) = inputs.documents(1, DOCUMENT_CHARS + 2 * OPENING_CHARS)
    document, opening = " ".join(passages[:-1])[:DOCUMENT_CHARS], passages[-1][:OPENING_CHARS]
    tokens = inputs.token_count(TOKENS)
    return [
        Case("later questions on a document", document, lambda _, __, ask: about(document, ask), tokens),
        Case("later turns of a chat", opening, next_turn, tokens),
    ]


EXPERIMENT = Experiment(
    "reuse",
    "How much faster is a later question on the same text?",
    lambda inputs: [],
    sections=(SPEED, DETAIL, REUSE),
    summary=[PROMPT_TOKENS, REUSE[-1]],
    series=series,
    notes=NOTES,
    keeps_caches=True,
)


if __name__ == "__main__":
    sys.exit(main([EXPERIMENT]))
