"""Loads a named data set into a workload, and the command-line options that choose one."""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from spectre.bench.data import hub, traces
from spectre.bench.data.builtin import BUILT_IN
from spectre.bench.data.converters import CONVERTERS
from spectre.bench.data.files import read_rows
from spectre.bench.data.longbench import longbench_requests, longbench_v2_requests
from spectre.bench.data.selection import Selection
from spectre.bench.data.workload import RESPONSES, DataError, PromptLimit, Request, Skip, Workload

_LONGBENCHES: dict[str, Any] = {"longbench": longbench_requests, "longbench-v2": longbench_v2_requests}
DATASETS = (*_LONGBENCHES, *CONVERTERS)
REPLAYS = ("openai", traces.TRACE)  # Their order decides what the prefix cache holds.
_LONGBENCH_OPTIONS = {"task": ["longbench"], "templates": [*_LONGBENCHES], "lengths": ["longbench"]}


def load(
    dataset: str | None,
    path: Path | None = None,
    *,
    count: int,
    seed: int = 0,
    max_tokens: int | None = None,
    max_prompt_chars: int | None = None,
    fit: PromptLimit | None = None,
    only_timed: bool = True,
    **longbench: Any,
) -> Workload:
    """Up to `count` requests. Unless they are `only_timed`, their text matters, and their replies' tokens."""
    sizes = {"--num-prompts": count, "--max-tokens": max_tokens, "--max-prompt-chars": max_prompt_chars}
    for option, size in sizes.items():
        if size is not None and size < 1:
            raise DataError(f"{option} is {size}; give 1 or more")
    if dataset is None and path is not None:
        raise DataError(f"{path}: no data set is named; add --dataset with one of {', '.join(DATASETS)}")
    for option in longbench:
        if dataset not in (datasets := _LONGBENCH_OPTIONS[option]):
            raise DataError(f"--longbench-{option} applies only to --dataset {' and '.join(datasets)}")
    if dataset == traces.TRACE and not only_timed:
        raise DataError("a trace has no text to predict from; give real requests, with --dataset openai")

    def requests_in(name: str, file: Path) -> Iterator[Request | Skip]:
        converted = ((row, CONVERTERS[name](row)) for row in read_rows(file))
        for row, request in _LONGBENCHES[name](file, **longbench) if name in _LONGBENCHES else converted:
            if isinstance(request, Skip):
                yield request
            elif request.path == RESPONSES and not only_timed:
                yield Skip(f"{RESPONSES} returns no token ids")
            else:
                limit = row.limit("output_tokens", default=request.max_tokens)
                yield Skip("no tokens") if limit == 0 else replace(request, max_tokens=limit)

    rows: Iterable[Request | Skip] = BUILT_IN
    if dataset is not None:
        files = hub.fetch(dataset) if path is None else [Path(path).expanduser()]
        rows = (row for file in files for row in requests_in(dataset, file))
    if fit and dataset in REPLAYS:  # Only the server knows what tools take.
        fit = replace(fit, count_tokens=traces.count_tokens) if dataset == traces.TRACE else None
    name, cuts, in_order = dataset or "built-in", dataset in _LONGBENCHES, dataset in REPLAYS
    workload = Selection(count, seed, max_tokens, max_prompt_chars, fit, cuts, in_order).choose(name, rows)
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
    # The shell leaves ~ alone in --option=~/file.
    add_path = partial(add, type=lambda text: Path(text).expanduser(), metavar="PATH")
    add_count = partial(add, type=int, metavar="N")
    add_words = partial(add, action="extend", type=lambda text: text.replace(",", " ").split())
    add("--dataset", choices=DATASETS, help="default: a small built-in prompt set")
    add_path("--dataset-path", help="a JSON, JSONL, parquet or zip file, or a folder (default: the hub)")
    add_count("--num-prompts", default=prompts, help=f"drawn, or a replay's first (default: {prompts})")
    add_count("--max-tokens", help=f"output limit per request (default: {limit})")
    add_count("--max-prompt-chars", help="cut longer LongBench prompts in the middle, and skip longer others")
    add_words("--longbench-task", metavar="TASK[,TASK]", help="such as gov_report or qasper_e (default: all)")
    add_path("--longbench-templates", help="official wording: dataset2prompt.json, or 0shot.txt for v2")
    add_path("--longbench-lengths", help="output limits by task: dataset2maxlen.json")


def load_from_arguments(
    args: argparse.Namespace, *, seed: int, fit: PromptLimit | None = None, only_timed: bool = False
) -> Workload:
    given = {name: value for name in _LONGBENCH_OPTIONS if (value := getattr(args, f"longbench_{name}"))}
    given |= {
        "count": args.num_prompts,
        "max_tokens": args.max_tokens,
        "max_prompt_chars": args.max_prompt_chars,
    }
    return load(args.dataset, args.dataset_path, seed=seed, fit=fit, only_timed=only_timed, **given)
