"""The same rows read the same from every container, and broken files say where and why."""

import gzip
import io
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from spectre.bench.data import DataError, files, load

ROWS = [
    {"question": f'Сколько будет {n}+{n}? 两倍 🙂\u2028"a\\b" ]}},\r\n', "weight": -1.5e-7, "seen": False}
    for n in range(30)
]


def jsonl(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink, row_group_size=7)
    return sink.getvalue()


def zipped(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


CONTAINERS = {
    "array": json.dumps(ROWS),
    "indented array, BOM, CRLF": "\ufeff\r\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "JSONL, BOM, CRLF, blank lines": "\ufeff" + jsonl(ROWS, "\r\n \r\n"),
    "no final newline": jsonl(ROWS).rstrip(),
    "joined files with BOMs": "\ufeff" + jsonl(ROWS[:9]) + "\ufeff" + jsonl(ROWS[9:]),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined arrays": json.dumps(ROWS[:9]) + json.dumps(ROWS[9:]),
    "UTF-16": jsonl(ROWS).encode("utf-16"),
    "gzip": gzip.compress(jsonl(ROWS).encode()),
    "parquet": parquet(ROWS),
    "zip": zipped(
        {
            "data/b.parquet": parquet(ROWS[9:]),
            "data/a.jsonl": jsonl(ROWS[:9]),
            "__MACOSX/data/._a.jsonl": b"\x00\x05",
            "README.md": "words",
        }
    ),
}


@pytest.mark.parametrize("count", [5, 30])
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_workload(tmp_path, container, count):
    expected = load("gsm8k", write(tmp_path / "plain.jsonl", jsonl(ROWS)), count=count, seed=3)
    assert len(expected.requests) == count
    misnamed = write(tmp_path / "download.json", CONTAINERS[container])
    assert load("gsm8k", misnamed, count=count, seed=3) == expected


@pytest.mark.parametrize("chunk_bytes", range(1, 24))
def test_an_array_can_be_split_anywhere(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(files, "CHUNK_BYTES", chunk_bytes)
    requests = load(
        "gsm8k",
        write(tmp_path / "a.json", json.dumps(ROWS, indent=1, ensure_ascii=bool(chunk_bytes % 2))),
        count=30,
    ).requests
    for request, row in zip(requests, ROWS, strict=True):
        assert request.messages[0]["content"].startswith(row["question"])


@pytest.mark.parametrize("form", ["[{}]", "{}"], ids=["array", "JSONL"])
def test_what_scrapers_and_python_write_is_read(form, tmp_path):
    row = '{"raw": "a\tb", "cut emoji": "\\ud83d", "score": NaN, "hash": 18446744073709551616}'
    (read,) = files.read_rows(write(tmp_path / "rows", form.format(row)))
    assert list(map(str, read.fields.values())) == ["a\tb", "\ud83d", "nan", str(2**64)]


def test_a_folder_is_read_once_without_its_other_files(tmp_path):
    expected = load("gsm8k", write(tmp_path / "plain.jsonl", jsonl(ROWS)), count=99)
    folder = tmp_path / "download"
    members = {"data/a.jsonl": jsonl(ROWS[:9]), "data/b.jsonl": jsonl(ROWS[9:])}
    others = {"data.zip": zipped(members), "README.md": "x", ".cache/x.json": "x", "dataset_infos.json": "{}"}
    for name, content in (members | others).items():
        write(folder / name, content)
    assert load("gsm8k", folder, count=99) == expected


GOOD = '{"question": "why"}'
BROKEN = {
    "cut line": (f'{GOOD}\n\n{{"question": "wh\n{GOOD}\n', "line 3: invalid JSON"),
    "bad array row": (f'[\n{GOOD},\n{{"question":\n why}},\n{GOOD}]', "line 3 (row 2): invalid JSON"),
    "cut array": (f"[\n{GOOD},\n{GOOD}", "line 3 (row 3): invalid JSON (the file ends"),
    "missing field": (f'[\n{GOOD},\n\n{{"problem": "x"}}]', "line 4 (row 2): no 'question' field"),
    "wrong type": ('{"question": ["x"]}', "line 1: 'question' should be text, but is a list"),
    "not an object": (f"{GOOD}\nnull\n", "line 2: expected an object, found null"),
    "Latin-1": (f'{GOOD}\n{GOOD}\n{{"question": "café"}}'.encode("latin-1"), "line 3: not valid UTF-8"),
    "LFS": (
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
        "line 1: this is a Git LFS",
    ),
    "HTML": ("\n<!DOCTYPE html>\n<html>", "an HTML page"),
    "empty": ("", "holds no rows"),
    "null in parquet": (parquet([{"question": "why"}, {"question": None}]), "row 2: no 'question' field"),
    "cut parquet": (parquet(ROWS)[:200], "damaged parquet"),
    "cut zip": (CONTAINERS["zip"][:200], "unreadable zip"),
    "cut gzip": (CONTAINERS["gzip"][:100], "unreadable gzip"),
    "bad zip member": (zipped({"data/a.jsonl": f"{GOOD}\n{{"}), "/data/a.jsonl, line 2: invalid JSON"),
    "zip of something else": (zipped({"notes.md": "x"}), "holds no JSON"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_file_is_named_with_line_and_cause(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(files, "CHUNK_BYTES", 8)
    content, expected = BROKEN[fault]
    path = write(tmp_path / "rows", content)
    with pytest.raises(DataError) as raised:
        load("gsm8k", path, count=1)
    message = str(raised.value)
    assert message.startswith(str(path))
    assert expected in message
    assert "\n" not in message


def test_a_missing_file_and_an_empty_folder_are_named(tmp_path):
    with pytest.raises(DataError, match="absent: No such file"):
        load("gsm8k", tmp_path / "absent", count=1)
    with pytest.raises(DataError, match="holds no JSON"):
        load("gsm8k", tmp_path, count=1)
