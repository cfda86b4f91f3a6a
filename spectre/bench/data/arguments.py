"""The command-line options that choose a workload."""

import argparse
from pathlib import Path

from spectre.bench.data.loading import DATASETS, load
from spectre.bench.data.workload import PromptLimit, Workload


def add_arguments(
    parser: argparse.ArgumentParser, prompts: int = 100, limit: str = "the data set's own"
) -> None:
    group = parser.add_argument_group("data")
    group.add_argument("--dataset", choices=DATASETS, help="default: a small built-in prompt set")
    group.add_argument(
        "--dataset-path",
        type=_path,
        metavar="PATH",
        help="a JSON, JSONL, parquet or zip file, or a folder of them (default: the Hugging Face hub)",
    )
    group.add_argument(
        "--num-prompts",
        type=int,
        default=prompts,
        metavar="N",
        help="how many prompts to draw; openai takes the first (default: %(default)s, or all if fewer)",
    )
    group.add_argument(
        "--max-tokens", type=int, metavar="N", help=f"output limit per request (default: {limit})"
    )
    group.add_argument(
        "--max-prompt-chars",
        type=int,
        metavar="N",
        help="cut longer LongBench prompts in the middle, and skip longer rows of other data sets",
    )
    group.add_argument(
        "--longbench-task",
        action="extend",
        type=_comma_separated,
        metavar="TASK[,TASK]",
        help="use only these LongBench tasks, such as gov_report or qasper_e (default: all)",
    )
    group.add_argument(
        "--longbench-templates",
        type=_path,
        metavar="PATH",
        help="official wording: dataset2prompt.json for longbench, 0shot.txt or the like for longbench-v2",
    )
    group.add_argument(
        "--longbench-lengths", type=_path, metavar="PATH", help="output limits by task: dataset2maxlen.json"
    )


def load_from_arguments(args: argparse.Namespace, *, seed: int, fit: PromptLimit | None = None) -> Workload:
    return load(
        args.dataset,
        args.dataset_path,
        count=args.num_prompts,
        seed=seed,
        max_tokens=args.max_tokens,
        max_prompt_chars=args.max_prompt_chars,
        fit=fit,
        longbench_tasks=args.longbench_task or (),
        longbench_templates=args.longbench_templates,
        longbench_lengths=args.longbench_lengths,
    )


def _path(text: str) -> Path:
    return Path(text).expanduser()  # The shell leaves ~ alone in --option=~/file.


def _comma_separated(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
