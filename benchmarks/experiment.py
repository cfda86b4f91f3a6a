"""The prompts that the experiments draw on."""

import argparse
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from spectre.bench import data
from spectre.bench.data import DataError, Workload

PASSAGE_CHARS = 1000
ARTICLE_CHARS = 2000  # Spec-Bench's shorter prompts are instructions, not prose.
SHORT_PROMPT_CHARS = 400
SAMPLE_SIZE = 16  # Every workload is the start of one sample, which the simulator's traces also record.


@dataclass(frozen=True)
class Inputs:
    args: argparse.Namespace

    def token_count(self, count: int) -> int:
        return max(2, round(count * self.args.scale_tokens))

    def path_of(self, dataset: str) -> Path | None:
        return getattr(self.args, dataset.replace("-", "_"))

    def workload(self, dataset: str, prompts: int, tokens: int) -> Workload:
        workload = data.load(
            dataset,
            self.path_of(dataset),
            count=max(prompts, SAMPLE_SIZE),
            seed=self.args.seed,
            max_tokens=self.token_count(tokens),
            max_prompt_chars=SHORT_PROMPT_CHARS,
        )
        if len(workload.requests) < prompts:
            raise DataError(
                f"{dataset} has {len(workload.requests)} usable prompts, and {prompts} are needed"
            )
        return replace(workload, requests=workload.requests[:prompts])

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
