"""Turns LongBench and LongBench-v2 rows into requests."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

from spectre.bench.data.files import read_rows, reject_placeholder
from spectre.bench.data.row import Row
from spectre.bench.data.workload import DataError, Request, Skip, user_message

_QUESTION = "{context}\n\n---\nUsing the material above, reply briefly to this.\n{input}"
_QUESTION_ZH = "{context}\n\n---\n请依据上面的材料，简要作答。\n{input}"
_SUMMARY = "{context}\n\n---\nCondense the material above into about a page."
_SUMMARY_ZH = "{context}\n\n---\n请把上面的材料归纳成一段摘要。"
_EXAMPLES = "Finish the last item in the manner of the ones before it.\n\n{context}\n\n{input}"
_EXAMPLES_ZH = "请仿照前面的条目，补全最后一条。\n\n{context}\n\n{input}"
_COUNT = "{context}\n\n---\nSome passages above are repeats. Reply with the number of distinct ones."
_LOCATE = "{context}\n\n---\nName the numbered paragraph above that this text describes.\n{input}"
_LOCATE_ZH = "{context}\n\n---\n下面这段话概括了上文的哪一段？请写出段落编号。\n{input}"
_CODE = "Write the line that comes next in this code.\n\n{context}"

# Our template and the official output cap of each task.
_TASKS = {
    "2wikimqa": (_QUESTION, 32),
    "dureader": (_QUESTION_ZH, 128),
    "gov_report": (_SUMMARY, 512),
    "hotpotqa": (_QUESTION, 32),
    "lcc": (_CODE, 64),
    "lsht": (_EXAMPLES_ZH, 64),
    "multi_news": (_SUMMARY, 512),
    "multifieldqa_en": (_QUESTION, 64),
    "multifieldqa_zh": (_QUESTION_ZH, 64),
    "musique": (_QUESTION, 32),
    "narrativeqa": (_QUESTION, 128),
    "passage_count": (_COUNT, 32),
    "passage_retrieval_en": (_LOCATE, 32),
    "passage_retrieval_zh": (_LOCATE_ZH, 32),
    "qasper": (_QUESTION, 128),
    "qmsum": (_QUESTION, 512),
    "repobench-p": (_CODE + "{input}", 64),
    "samsum": (_EXAMPLES, 128),
    "trec": (_EXAMPLES, 64),
    "triviaqa": (_EXAMPLES, 32),
    "vcsum": (_SUMMARY_ZH, 512),
}
_UNLISTED_TASK_TOKENS = 128
_EMPTY = Skip("empty context")

_V2_TEMPLATE = (
    "$DOC$\n\n---\nUsing the material above, pick the best option.\n\n$Q$\n\n"
    "A. $C_A$\nB. $C_B$\nC. $C_C$\nD. $C_D$\n\nStart with the letter of your choice, then say why."
)
_V2_SLOTS = {"$DOC$": "context", "$Q$": "question", **{f"$C_{c}$": f"choice_{c}" for c in "ABCD"}}
_V2_TOKENS = 128
_V2_REASONING_TOKENS = 1024


def longbench_requests(
    path: Path, tasks: Sequence[str], templates: Path | None, lengths: Path | None
) -> Iterator[Request | Skip]:
    """Of every task, if none is named."""
    template_of = templates and _read_table(
        templates,
        "templates",
        "dataset2prompt.json",
        lambda text: isinstance(text, str) and "{context}" in text,
    )
    length_of = lengths and _read_table(
        lengths, "lengths", "dataset2maxlen.json", lambda count: type(count) is int and count > 0
    )
    seen: set[str] = set()

    def wants(task: str) -> bool:
        seen.add(task)
        return not tasks or task in tasks

    def wants_file(name: str) -> bool:
        return _base_task(task := _file_task(name)) not in _TASKS or wants(task)

    for row in read_rows(path, wants_file):
        if not wants(task := _row_task(row)):
            continue
        context = row.text("context")
        template, max_tokens = _TASKS.get(_base_task(task), (None, _UNLISTED_TASK_TOKENS))
        template = template or (_QUESTION if row.text("input").strip() else _SUMMARY)
        template = template_of(row, task) if template_of else template
        max_tokens = length_of(row, task) if length_of else max_tokens
        prompt = _fill(
            template, {"{context}": context, "{input}": row.text("input") if "{input}" in template else ""}
        )
        yield Request(row.identifier("_id"), user_message(prompt), max_tokens) if context.strip() else _EMPTY
    if missing := set(tasks) - seen:
        raise DataError(
            f"{path}: no rows of the task {', '.join(sorted(missing))}; "
            f"give --longbench-task one of {', '.join(sorted(seen)) or 'its tasks'}"
        )


def longbench_v2_requests(path: Path, official: Path | None) -> Iterator[Request | Skip]:
    template = _read_text(official, "templates", "0shot.txt") if official else _V2_TEMPLATE
    if "$COT$" in template:
        raise DataError(
            f"{official}: $COT$ needs the reply of an earlier pass; give 0shot.txt or 0shot_cot.txt"
        )
    if "$Q$" not in template:
        raise DataError(f"{official}: no $Q$ slot; give one of LongBench-v2's prompts, such as 0shot.txt")
    # Only its name marks the official reasoning template.
    max_tokens = _V2_REASONING_TOKENS if official and official.stem.endswith("_cot") else _V2_TOKENS
    for row in read_rows(path):
        slots = {slot: row.text(field).strip() for slot, field in _V2_SLOTS.items()}
        request = Request(row.identifier("_id"), user_message(_fill(template, slots)), max_tokens)
        yield request if slots["$DOC$"] else _EMPTY


def _fill(template: str, slots: dict[str, str]) -> str:
    """Fills all slots in one pass, since a document may itself contain a slot's name."""
    return re.sub("|".join(map(re.escape, slots)), lambda slot: slots[slot.group()], template)


def _base_task(task: str) -> str:
    return task.removesuffix("_e")


def _file_task(name: str) -> str:
    return PurePath(name).name.split(".")[0]


def _row_task(row: Row) -> str:
    """The `dataset` field, unless the file's name is all there is or marks the `_e` variant."""
    named = _file_task(row.file)
    stated = row.identifier("dataset")
    return named if stated in ("", _base_task(named)) else stated


def _read_table(
    path: Path, kind: str, official_name: str, is_valid: Callable[[Any], bool]
) -> Callable[[Row, str], Any]:
    """From a row and its task, the file's entry."""
    try:
        table = json.loads(_read_text(path, kind, official_name))
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {error.lineno}: invalid JSON ({error.msg}); give {official_name}"
        ) from None
    if not (isinstance(table, dict) and all(map(is_valid, table.values()))):
        raise DataError(f"{path}: it does not map tasks to {kind}; give {official_name}")

    def entry(row: Row, task: str) -> Any:
        if not (found := table.get(task) or table.get(_base_task(task))):
            raise row.error(f"the --longbench-{kind} file lacks the task {task!r}", "add it there")
        return found

    return entry


def _read_text(path: Path, kind: str, official_name: str) -> str:
    file = path / official_name if path.is_dir() else path
    try:
        content = file.read_bytes()
        reject_placeholder(content, str(file))
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except OSError as error:
        raise DataError(f"{file}: {error.strerror}; check --longbench-{kind}") from None
    except UnicodeError:
        raise DataError(f"{file}: not valid UTF-8 text; save it as UTF-8") from None
