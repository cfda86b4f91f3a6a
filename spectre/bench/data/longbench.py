"""Turns LongBench and LongBench-v2 rows into requests."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

from spectre.bench.data.files import read_rows, reject_placeholder
from spectre.bench.data.row import Row
from spectre.bench.data.workload import DataError, Messages, Request, Skip, user_message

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

# Each task's official output cap, under our template for it.
_CAPS = {
    _QUESTION: {"2wikimqa": 32, "hotpotqa": 32, "musique": 32, "multifieldqa_en": 64}
    | {"narrativeqa": 128, "qasper": 128, "qmsum": 512},
    _QUESTION_ZH: {"dureader": 128, "multifieldqa_zh": 64},
    _SUMMARY: {"gov_report": 512, "multi_news": 512},
    _SUMMARY_ZH: {"vcsum": 512},
    _EXAMPLES: {"samsum": 128, "trec": 64, "triviaqa": 32},
    _EXAMPLES_ZH: {"lsht": 64},
    _COUNT: {"passage_count": 32},
    _LOCATE: {"passage_retrieval_en": 32},
    _LOCATE_ZH: {"passage_retrieval_zh": 32},
    _CODE: {"lcc": 64},
    _CODE + "{input}": {"repobench-p": 64},
}
_TASKS = {task: (template, cap) for template, caps in _CAPS.items() for task, cap in caps.items()}
_UNLISTED_TASK_TOKENS = 128
_EMPTY = Skip("empty context")

_V2_TEMPLATE = (
    "$DOC$\n\n---\nUsing the material above, pick the best option.\n\n$Q$\n\n"
    "A. $C_A$\nB. $C_B$\nC. $C_C$\nD. $C_D$\n\nStart with the letter of your choice, then say why."
)
_V2_SLOTS = {"$DOC$": "context", "$Q$": "question", **{f"$C_{c}$": f"choice_{c}" for c in "ABCD"}}

# The file that each option takes, and what it must hold for a task.
_TABLES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "templates": ("dataset2prompt.json", lambda text: isinstance(text, str) and "{context}" in text),
    "lengths": ("dataset2maxlen.json", lambda count: type(count) is int and count > 0),
}
Converted = Iterator[tuple[Row, Request | Skip]]


def longbench_requests(path: Path, task: Sequence[str] = (), **tables: Path) -> Converted:
    """Of every task, if none is named."""
    given = {kind: _read_table(file, kind) for kind, file in tables.items()}
    seen: set[str] = set()

    def wants(name: str) -> bool:
        seen.add(name)
        return not task or name in task

    def entry(kind: str, row: Row, name: str, ours: Any) -> Any:
        if kind in given and not (ours := given[kind].get(name) or given[kind].get(_base_task(name))):
            raise row.error(f"the --longbench-{kind} file lacks the task {name!r}", "add it there")
        return ours

    for row in read_rows(path, lambda f: _base_task(_file_task(f)) not in _TASKS or wants(_file_task(f))):
        if not wants(name := _row_task(row)):
            continue
        context = row.text("context")
        ours, cap = _TASKS.get(_base_task(name), (None, _UNLISTED_TASK_TOKENS))
        ours = ours or (_QUESTION if row.text("input").strip() else _SUMMARY)
        template = entry("templates", row, name, ours)
        slots = {"{context}": context, "{input}": row.text("input") if "{input}" in template else ""}
        request = Request(row.identifier("_id"), _fill(template, slots), entry("lengths", row, name, cap))
        yield row, request if context.strip() else _EMPTY
    if missing := set(task) - seen:
        raise DataError(
            f"{path}: no rows of the task {', '.join(sorted(missing))}; "
            f"give --longbench-task one of {', '.join(sorted(seen)) or 'its tasks'}"
        )


def longbench_v2_requests(path: Path, templates: Path | None = None) -> Converted:
    template = _read_text(templates, "templates", "0shot.txt") if templates else _V2_TEMPLATE
    if "$COT$" in template:
        raise DataError(f"{templates}: $COT$ needs an earlier pass; give 0shot.txt or 0shot_cot.txt")
    if "$Q$" not in template:
        raise DataError(f"{templates}: no $Q$ slot; give one of LongBench-v2's prompts, such as 0shot.txt")
    # Only its name marks the official reasoning template.
    cap = 1024 if templates and templates.stem.endswith("_cot") else 128
    for row in read_rows(path):
        slots = {slot: row.text(field).strip() for slot, field in _V2_SLOTS.items()}
        yield row, Request(row.identifier("_id"), _fill(template, slots), cap) if slots["$DOC$"] else _EMPTY


def _fill(template: str, slots: dict[str, str]) -> Messages:
    """Fills all slots in one pass, since a document may itself contain a slot's name."""
    return user_message(re.sub("|".join(map(re.escape, slots)), lambda slot: slots[slot.group()], template))


def _base_task(task: str) -> str:
    return task.removesuffix("_e")


def _file_task(name: str) -> str:
    return PurePath(name).name.split(".")[0]


def _row_task(row: Row) -> str:
    """The `dataset` field, unless the file's name is all there is or marks the `_e` variant."""
    named = _file_task(row.file)
    stated = row.identifier("dataset")
    return named if stated in ("", _base_task(named)) else stated


def _read_table(path: Path, kind: str) -> dict[str, Any]:
    official, is_valid = _TABLES[kind]
    try:
        table = json.loads(_read_text(path, kind, official))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}); give {official}") from None
    if not (isinstance(table, dict) and all(map(is_valid, table.values()))):
        raise DataError(f"{path}: it does not map tasks to {kind}; give {official}")
    return table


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
