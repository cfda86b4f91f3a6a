"""Streams the rows of a folder, an archive or a file, going by each file's content."""

import codecs
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, cast

from spectre.bench.data.row import Row, kind_of
from spectre.bench.data.workload import DataError

CHUNK_BYTES = 1 << 20
FileFilter = Callable[[str], bool]

_DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".zip", ".gz")
# These sit beside the data in LongBench's repository and in hub downloads.
_SETTINGS_FILE = re.compile(r"(dataset2(maxlen|prompt)|dataset_infos?|model2(maxlen|path))\.json")
_NO_DATA_FILES = "holds no JSON, JSONL, parquet or zip file; give the data file itself as --dataset-path"
# Concatenated files have a byte-order mark in the middle.
_BETWEEN_ROWS = re.compile(r"[][, \t\r\n\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # Scraped text holds raw control characters.
# A literal or escape cut by the end of the buffer fails at its start, at most this far from the end.
_LONGEST_TOKEN = 16


def read_rows(path: Path, wants_file: FileFilter = lambda name: True) -> Iterator[Row]:
    """Every row under `path`. A folder and its zip give the same order: by file name, then by line."""
    files = [file for file in _data_files(path) if wants_file(file.name)] if path.is_dir() else [path]
    for file in files:
        try:
            with file.open("rb") as stream:
                # A pipe cannot be rewound after its format is sniffed.
                rewindable = stream if stream.seekable() else io.BytesIO(stream.read())
                yield from _stream_rows(rewindable, str(file), wants_file)
        except OSError as error:
            raise DataError(f"{file}: {error.strerror or error}; check --dataset-path") from None


def _is_data_file(name: PurePath) -> bool:
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.parts)
    return not hidden and name.suffix.lower() in _DATA_SUFFIXES and not _SETTINGS_FILE.fullmatch(name.name)


def _data_files(folder: Path) -> list[Path]:
    files = [f for f in folder.rglob("*") if _is_data_file(f.relative_to(folder)) and not f.is_dir()]
    if not files:
        raise DataError(f"{folder}: {_NO_DATA_FILES}")
    # An archive unpacked in place would otherwise give every row twice.
    unpacked = {*files, *(file.parent for file in files)}
    return sorted(f for f in files if not (f.suffix in (".zip", ".gz") and f.with_suffix("") in unpacked))


def _stream_rows(stream: IO[bytes], file: str, wants_file: FileFilter) -> Iterator[Row]:
    head = stream.read(256)
    stream.seek(0)
    if head.startswith(b"PAR1"):
        yield from _parquet_rows(stream, file)
    elif head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        yield from _zip_rows(stream, file, wants_file)
    elif head.startswith(b"\x1f\x8b"):
        try:
            yield from _stream_rows(cast(IO[bytes], gzip.open(stream)), file, wants_file)  # noqa: SIM115
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise DataError(f"{file}: unreadable gzip file ({error}); download it again") from None
    else:
        reject_placeholder(head, file)
        yield from _json_rows(stream, file, json.detect_encoding(head[:4]))


def reject_placeholder(head: bytes, file: str) -> None:
    """Names the things that a failed download leaves where the data should be."""
    opening = head.decode(json.detect_encoding(head[:4]), errors="ignore").lstrip().lower()
    if opening.startswith("version https://git-lfs"):
        raise DataError(
            f"{file}, line 1: this is a Git LFS pointer, not the data; "
            "run `git lfs pull` in its repository, or download the file itself"
        )
    if opening.startswith(("<!doctype html", "<html")):
        raise DataError(f"{file}, line 1: this is an HTML page, not the data; download the raw file")


def _zip_rows(stream: IO[bytes], file: str, wants_file: FileFilter) -> Iterator[Row]:
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [name for name in archive.namelist() if _is_data_file(PurePath(name))]
            if not members:
                raise DataError(f"{file}: {_NO_DATA_FILES}")
            for member in sorted(filter(wants_file, members), key=PurePath):
                with archive.open(member) as member_stream:
                    yield from _stream_rows(member_stream, f"{file}/{member}", wants_file)
    # zipfile raises RuntimeError for encryption and for compression methods that it lacks.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{file}: unreadable zip ({error}); download it again, or unpack it") from None


def _parquet_rows(stream: IO[bytes], file: str) -> Iterator[Row]:
    """It is decoded a page at a time, and a writer may have put hundreds of long prompts in one page."""
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # The defaults would load a whole row group, and in MRCR one row can be megabytes.
        parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False)
        for batch in parquet.iter_batches(batch_size=1, use_threads=False):
            for fields in batch.to_pylist():
                number += 1
                yield Row(fields, file, f"row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{file}, row {number + 1}: damaged parquet ({cause}); download it again") from None
    finally:
        pyarrow.default_memory_pool().release_unused()


def _json_rows(stream: IO[bytes], file: str, encoding: str) -> Iterator[Row]:
    """Objects in an array or one after another, with little more than one row in memory.

    The streaming libraries give no line numbers, and refuse rows that Python's own decoder reads.
    """
    decoder = codecs.getincrementaldecoder(encoding)()
    text, at, line, number, open_arrays = "", 0, 1, 1, 0

    def read_more() -> bool:
        nonlocal text, at
        # Doubling keeps the retries on a long row linear in its length.
        chunk = stream.read(max(CHUNK_BYTES, len(text) - at))
        try:
            text, at = text[at:] + decoder.decode(chunk, final=not chunk), 0
        except UnicodeDecodeError as error:
            bad_line = line + text.count("\n", at) + error.object[: error.start].count(b"\n")
            raise DataError(
                f"{file}, line {bad_line}: not valid {encoding.upper()} text; "
                "save it as UTF-8 JSON or JSONL, or give a parquet or zip file"
            ) from None
        return bool(chunk)

    def place() -> str:
        return f"line {line} (row {number})" if open_arrays else f"line {line}"

    def invalid(cause: str) -> DataError:
        return DataError(f"{file}, {place()}: invalid JSON ({cause}); fix it, or download the file again")

    while at < len(text) or read_more():
        gap = next(_BETWEEN_ROWS.finditer(text, at))[0]
        at, line = at + len(gap), line + gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        if at == len(text):
            continue
        try:
            fields, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(text) - _LONGEST_TOKEN
            if may_be_cut and read_more():
                continue
            raise invalid(re.sub("( starting)? at$", "", error.msg.lower())) from None
        if not isinstance(fields, dict):
            raise DataError(f"{file}, {place()}: expected an object, found {kind_of(fields)}; remove it")
        yield Row(fields, file, place())
        at, line, number = end, line + text.count("\n", at, end), number + 1
    if open_arrays > 0:
        raise invalid("the file ends before the array's closing ']'")
