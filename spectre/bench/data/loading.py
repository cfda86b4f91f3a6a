"""Loads a named data set into a workload, and the command-line options that choose one."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from spectre.bench.data import converters, hub
from spectre.bench.data.builtin import builtin_requests
from spectre.bench.data.files import read_rows
from spectre.bench.data.longbench import longbench_requests, longbench_v2_requests
from spectre.bench.data.row import Row
from spectre.bench.data.selection import Selection
from spectre.bench.data.workload import DataError, PromptLimit, Request, Skip, Workload

DATASETS = ("sharegpt", "longbench", "longbench-v2", "mrcr", "gsm8k", "math500", "spec-bench", "openai")

_CONVERTERS: dict[str, Callable[[Row], Request | Skip]] = {
    "sharegpt": converters.sharegpt_request,
    "mrcr": converters.mrcr_request,
    "gsm8k": converters.gsm8k_request,
    "math500": converters.math500_request,
    "spec-bench": converters.spec_bench_request,
    "openai": converters.openai_request,
}
_LONGBENCHES = ("longbench", "longbench-v2")


def load(
    dataset: str | None,
    path: Path | None = None,
    *,
    count: int,
    seed: int = 0,
    max_tokens: int | None = None,
    max_prompt_chars: int | None = None,
    fit: PromptLimit | None = None,
    longbench_tasks: Sequence[str] = (),
    longbench_templates: Path | None = None,
    longbench_lengths: Path | None = None,
) -> Workload:
    """Up to `count` requests: a seeded sample, or every usable row in file order if there are no more.

    Without a path the files come from the Hugging Face hub. Without a data set, built-in prompts are used.
    """
    sizes = {"--num-prompts": count, "--max-tokens": max_tokens, "--max-prompt-chars": max_prompt_chars}
    for option, size in sizes.items():
        if size is not None and size < 1:
            raise DataError(f"{option} is {size}; give 1 or more")
    if dataset is None and path is not None:
        raise DataError(f"{path}: no data set is named; add --dataset with one of {', '.join(DATASETS)}")
    for option, value, datasets in (
        ("task", longbench_tasks, ["longbench"]),
        ("templates", longbench_templates, _LONGBENCHES),
        ("lengths", longbench_lengths, ["longbench"]),
    ):
        if value and dataset not in datasets:
            raise DataError(
                f"--longbench-{option} applies only to --dataset {' and '.join(datasets)}; remove it"
            )

    name = dataset or "built-in"

    def requests_in(file: Path) -> Iterable[Request | Skip]:
        if name == "longbench":
            return longbench_requests(file, longbench_tasks, longbench_templates, longbench_lengths)
        if name == "longbench-v2":
            return longbench_v2_requests(file, longbench_templates)
        return map(_CONVERTERS[name], read_rows(file))

    rows: Iterable[Request | Skip] = builtin_requests()
    if dataset is not None:
        files = hub.fetch(dataset) if path is None else [Path(path).expanduser()]
        rows = (row for file in files for row in requests_in(file))
    # In a replay, order decides what the prefix cache holds, and only the server knows what tools take.
    replays, shortens = dataset == "openai", dataset in _LONGBENCHES
    selection = Selection(
        count, seed, max_tokens, max_prompt_chars, None if replays else fit, shortens, replays
    )
    workload = selection.choose(name, rows)
    if workload.requests:
        return workload
    if not workload.skipped:
        raise DataError(f"{path or name}: holds no rows; check --dataset-path, or download the file again")
    reasons = ", ".join(f"{reason}: {number}" for reason, number in workload.skipped.items())
    raise DataError(
        f"{path or name}: every row was skipped ({reasons}); use other data or, if they are too long, "
        "a higher --max-prompt-chars, a lower --max-tokens or a longer context"
    )


def add_arguments(
    parser: argparse.ArgumentParser, prompts: int = 100, limit: str = "the data set's own"
) -> None:
    add = parser.add_argument_group("data").add_argument
    add_count, add_path = partial(add, type=int, metavar="N"), partial(add, type=_path, metavar="PATH")
    add("--dataset", choices=DATASETS, help="default: a small built-in prompt set")
    add_path("--dataset-path", help="a JSON, JSONL, parquet or zip file, or a folder (default: the hub)")
    add_count("--num-prompts", default=prompts, help=f"to draw; openai takes the first (default: {prompts})")
    add_count("--max-tokens", help=f"output limit per request (default: {limit})")
    add_count("--max-prompt-chars", help="cut longer LongBench prompts in the middle, and skip longer others")
    add(
        "--longbench-task",
        action="extend",
        type=lambda text: text.replace(",", " ").split(),
        metavar="TASK[,TASK]",
        help="use only these LongBench tasks, such as gov_report or qasper_e (default: all)",
    )
    add_path("--longbench-templates", help="official wording: dataset2prompt.json, or 0shot.txt for v2")
    add_path("--longbench-lengths", help="output limits by task: dataset2maxlen.json")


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
