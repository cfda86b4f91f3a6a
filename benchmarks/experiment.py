"""What an experiment is, and the inputs from which it plans its cells."""

import argparse
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from benchmarks.profiles import Profile
from spectre.bench import data
from spectre.bench.client import Load
from spectre.bench.compare import Record, Row
from spectre.bench.data import DataError, Request, Workload
from spectre.bench.fleet import Fleet
from spectre.bench.paired_runs import Cell
from spectre.bench.plots import plot_throughput
from spectre.bench.prompt_limit import prompt_limit
from spectre.bench.report import SECTIONS, Column
from spectre.bench.systems import Conditions, System

Cases = list[list[Row]]
PASSAGE_CHARS = 1000
ARTICLE_CHARS = 2000  # Spec-Bench's shorter prompts are instructions, not prose.
SHORT_PROMPT_CHARS = 400
LONG_PROMPT_CHARS = 60_000
# Workloads are the first prompts of one sample, so a prompt that is prefilled once serves many cells.
SAMPLE_SIZE = 16


@dataclass(frozen=True)
class Inputs:
    args: argparse.Namespace
    profile: Profile

    def prompt_count(self, count: int) -> int:
        return max(1, round(count * self.args.scale_prompts))

    def token_count(self, count: int) -> int:
        return max(2, round(count * self.args.scale_tokens))

    def path_of(self, dataset: str) -> Path | None:
        return getattr(self.args, dataset.replace("-", "_"))

    def workload(self, dataset: str, prompts: int, tokens: int, at_least: int = 1) -> Workload:
        count = max(at_least, self.prompt_count(prompts))
        workload = data.load(
            dataset,
            self.path_of(dataset),
            count=max(count, SAMPLE_SIZE),
            seed=self.args.seed,
            max_tokens=self.token_count(tokens),
            max_prompt_chars=LONG_PROMPT_CHARS if self.profile.on_gpu else SHORT_PROMPT_CHARS,
        )
        if len(workload.requests) < at_least:
            raise DataError(
                f"{dataset} has {len(workload.requests)} usable prompts, and {at_least} are needed"
            )
        return replace(workload, requests=workload.requests[:count])

    def long_workload(self, dataset: str, prompts: int, tokens: int, context: int) -> Workload:
        """Prompt and reply fit in `context` of the target's tokens, as `spectre bench` would fit them."""
        fit = prompt_limit(self.args.target, context)
        return data.load(
            dataset,
            self.path_of(dataset),
            seed=self.args.seed,
            fit=fit,
            count=self.prompt_count(prompts),
            max_tokens=self.token_count(tokens),
        )

    def documents(self, count: int, chars: int) -> list[list[str]]:
        """Long texts, each a list of passages cut from Spec-Bench's articles."""
        rows = data.load("spec-bench", self.path_of("spec-bench"), count=10_000).requests
        prompts = (row.messages[-1]["content"] for row in rows)
        articles = [prompt.removeprefix("Summarize:") for prompt in prompts if len(prompt) > ARTICLE_CHARS]
        # An article may end with a question, which a model would answer in place of ours.
        passages = [part for article in articles for part in textwrap.wrap(article, PASSAGE_CHARS)[:-1]]
        if not passages:
            raise DataError(f"spec-bench has no prompt of over {ARTICLE_CHARS} characters")
        length = max(1, chars // PASSAGE_CHARS)
        return [[passages[(first + n) % len(passages)] for n in range(length)] for first in range(count)]

    def about_documents(
        self, name: str, documents: list[list[str]], question: Callable[[list[str]], str], tokens: int
    ) -> Workload:
        """The question comes last, so that every question about a document shares its prefill."""
        requests = []
        for index, passages in enumerate(documents):
            text = "\n\n".join(f"Passage {number}: {passage}" for number, passage in enumerate(passages, 1))
            messages = [{"role": "user", "content": f"{text}\n\n{question(passages)}"}]
            requests.append(Request(f"document-{index}", messages, self.token_count(tokens)))
        return Workload(name, requests, {}, 0)

    def peers(self) -> list[str]:
        """Other ways to speculate, as far as this set-up can run them."""
        names = ["standalone"] if self.profile.on_gpu else []
        if self.profile.on_gpu and self.args.eagle3_model:
            names.append("eagle3")
        if self.args.llama_server:
            names += ["llama", "llama-draft"] if self.args.llama_draft else ["llama"]
        return names

    def cells(
        self,
        systems: Iterable[str],
        workload: Workload,
        concurrency: int = 1,
        temperature: float = 0.0,
        conditions: Conditions | None = None,
    ) -> list[Cell]:
        load = Load(concurrency, temperature=temperature, seed=self.args.seed)
        given = conditions or Conditions()
        for_spectre = replace(given, context_keep=given.context_keep or self.profile.context_keep)
        parsed = map(System.parse, systems)
        return [Cell(s, workload, load, for_spectre if s.is_spectre else Conditions()) for s in parsed]


class Series(Protocol):
    """A case whose prompts follow from earlier replies, so that it cannot be planned as cells."""

    name: str

    def measure(self, fleet: Fleet) -> list[Record]: ...


@dataclass(frozen=True)
class Experiment:
    name: str
    question: str
    plan: Callable[[Inputs], list[Cell]]
    plot: Callable[[Cases, Path], None] = plot_throughput
    findings: Callable[[Cases], list[str]] = lambda cases: []
    sections: Sequence[Sequence[Column]] = SECTIONS
    summary: Sequence[Column] = ()  # further columns of its table in the docs
    series: Callable[[Inputs], Sequence[Series]] = lambda inputs: ()
    notes: Sequence[str] = ()
    cpu_trials: int = 1  # the default of --trials
    keeps_caches: bool = False  # on a CPU, where prompts are otherwise cached ahead on the target alone


def find(rows: Sequence[Row], system: str, **conditions: object) -> Row | None:
    """The first row of a system whose conditions include those given."""
    matching = (row for row in rows if conditions.items() <= row["conditions"].items())
    return next((row for row in matching if row["system"] == system), None)


def toughest(row: Row | None, rivals: Iterable[Row]) -> Row | None:
    """The rival that `row` does worst against. Ratios pair trials, so they drift less than mean speeds."""
    ratios = [(ratio.mean, rival) for rival in rivals if row and (ratio := row.ratio_to(rival))]
    return min(ratios, key=lambda pair: pair[0])[1] if ratios else None


def fixed_settings(rows: Sequence[Row]) -> list[Row]:
    """SPECTRE's rows at every mode and width that `auto` has to beat."""
    return [
        row for row in rows if (system := System.parse(row["system"])).is_spectre and system.kind != "auto"
    ]


def compared(name: str, row: Row | None, other: Row | None) -> list[str]:
    """A finding, or none while either row is still unmeasured."""
    ratio = row.ratio_to(other) if row else None
    return [f"{name}: {ratio}"] if ratio else []
