"""Loads a named data set into a workload."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from spectre.bench.data import bodies, chats, hub, questions
from spectre.bench.data.builtin import builtin_requests
from spectre.bench.data.containers import read_rows
from spectre.bench.data.longbench import LongBench, LongBenchV2
from spectre.bench.data.row import Row
from spectre.bench.data.selection import Selection
from spectre.bench.data.workload import DataError, PromptLimit, Request, Skip, Workload

DATASETS = ("sharegpt", "longbench", "longbench-v2", "mrcr", "gsm8k", "math500", "spec-bench", "openai")

_CONVERTERS: dict[str, Callable[[Row], Request | Skip]] = {
    "sharegpt": chats.sharegpt_request,
    "mrcr": chats.mrcr_request,
    "gsm8k": questions.gsm8k_request,
    "math500": questions.math500_request,
    "spec-bench": questions.spec_bench_request,
    "openai": bodies.openai_request,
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
    _check_dataset(dataset, path)
    _check_longbench_options(dataset, longbench_tasks, longbench_templates, longbench_lengths)

    name = dataset or "built-in"
    source = name if path is None else str(path)
    rows: Iterator[Request | Skip]
    if dataset is None:
        rows = iter(builtin_requests())
    elif dataset == "longbench":
        longbench = LongBench(longbench_tasks, longbench_templates, longbench_lengths)
        rows = _longbench_requests(longbench, _files(dataset, path), source)
    else:
        convert = _CONVERTERS.get(dataset) or LongBenchV2(longbench_templates).request
        rows = (convert(row) for file in _files(dataset, path) for row in read_rows(file))

    selection = Selection(count, seed, max_tokens, max_prompt_chars, fit, shortens=dataset in _LONGBENCHES)
    if dataset == "openai":
        # Order decides what the prefix cache holds, and only the server knows what tools and images take.
        selection = replace(selection, fit=None, takes_first=True)
    workload = selection.choose(name, rows)
    if not workload.requests:
        raise _nothing_to_send(source, workload.skipped)
    return workload


def _files(dataset: str, path: Path | None) -> list[Path]:
    return hub.fetch(dataset) if path is None else [Path(path).expanduser()]


def _longbench_requests(longbench: LongBench, files: list[Path], source: str) -> Iterator[Request | Skip]:
    for file in files:
        yield from map(longbench.request, filter(longbench.wants_row, read_rows(file, longbench.wants_file)))
    longbench.check_tasks_found(source)


def _check_dataset(dataset: str | None, path: Path | None) -> None:
    if dataset is None and path is not None:
        raise DataError(f"{path}: no data set is named; add --dataset with one of {', '.join(DATASETS)}")
    if dataset is not None and dataset not in DATASETS:
        raise DataError(f"unknown data set {dataset!r}; give --dataset one of {', '.join(DATASETS)}")


def _check_longbench_options(
    dataset: str | None, tasks: Sequence[str], templates: Path | None, lengths: Path | None
) -> None:
    if tasks and dataset != "longbench":
        raise DataError("--longbench-task applies only to --dataset longbench; remove it")
    if templates is not None and dataset not in _LONGBENCHES:
        raise DataError(
            "--longbench-templates applies only to --dataset longbench and longbench-v2; remove it"
        )
    if lengths is not None and dataset != "longbench":
        raise DataError("--longbench-lengths applies only to --dataset longbench; use --max-tokens instead")


def _nothing_to_send(source: str, skipped: dict[str, int]) -> DataError:
    if not skipped:
        return DataError(f"{source}: holds no rows; check --dataset-path, or download the file again")
    reasons = ", ".join(f"{reason}: {rows}" for reason, rows in skipped.items())
    return DataError(
        f"{source}: every row was skipped ({reasons}); use other data or, if they are too long, "
        "a higher --max-prompt-chars, a lower --max-tokens or a longer context"
    )
