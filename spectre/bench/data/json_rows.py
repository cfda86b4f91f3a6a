"""Streams the rows of a JSON array or JSONL file, with their line numbers.

Both forms go through the standard decoder, so they agree on escapes, surrogates and numbers.
The streaming libraries give no line numbers and refuse rows that it reads: see docs/datasets.md.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import IO

from spectre.bench.data.row import Row
from spectre.bench.data.workload import DataError

CHUNK_CHARS = 1 << 20
# A literal or escape cut by the end of the buffer fails at its start, at most this far from the end.
_LONGEST_TOKEN = 16
_BLANK = " \t\r\n\ufeff"  # Concatenated files have a byte-order mark in the middle.
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_DECODER = json.JSONDecoder(strict=False)  # Scraped text holds raw control characters.


def detect_encoding(head: bytes) -> str:
    return json.detect_encoding(head[:4])


def read_json_rows(stream: IO[bytes], file: str) -> Iterator[Row]:
    encoding = detect_encoding(stream.read(4))
    stream.seek(0)
    text = io.TextIOWrapper(stream, encoding=encoding)
    try:
        opening = _Cursor(text, file).opening()
        text.seek(0)
        if opening.startswith("["):
            yield from _array_rows(_Cursor(text, file))
        elif re.match(r"\{[ \t]*\n\s*\"", opening):
            yield from _indented_rows(_Cursor(text, file))
        else:
            yield from _line_rows(text, file)
    except UnicodeError:
        raise DataError(
            f"{file}, line {_first_undecodable_line(stream, encoding)}: not valid {encoding.upper()} text; "
            "save it as UTF-8 JSON or JSONL, or give a parquet or zip file"
        ) from None


def _line_rows(text: IO[str], file: str) -> Iterator[Row]:
    for number, line in enumerate(text, 1):
        start = _NOT_BLANK.search(line)
        if start is None:
            continue
        try:
            value, end = _DECODER.raw_decode(line, start.start())
        except json.JSONDecodeError as error:
            raise _syntax_error(file, f"line {number}", _cause(error)) from None
        if _NOT_BLANK.search(line, end):
            raise _syntax_error(file, f"line {number}", "more text follows the row")
        yield Row.from_value(value, file, f"line {number}")


def _indented_rows(cursor: "_Cursor") -> Iterator[Row]:
    """Objects that each span several lines, as `jq` prints them."""
    number = 0
    while cursor.peek():
        number += 1
        yield cursor.read_row(number)


def _array_rows(cursor: "_Cursor") -> Iterator[Row]:
    cursor.peek()
    cursor.skip_character()
    number = 0
    while cursor.peek() not in ("]", ""):
        number += 1
        yield cursor.read_row(number)
        if cursor.peek() == ",":
            cursor.skip_character()
        elif cursor.peek() not in ("]", ""):
            raise cursor.error(f"expected ',' or ']' after row {number}")
    if not cursor.peek():
        raise cursor.error("the file ends before the array's closing ']'")
    cursor.skip_character()
    if cursor.peek():
        raise cursor.error("more text follows the array")


class _Cursor:
    """A position in a text stream that buffers little more than the current row."""

    def __init__(self, text: IO[str], file: str) -> None:
        self._text = text
        self._file = file
        self._buffer = ""
        self._offset = 0
        self._line = 1

    def peek(self) -> str:
        """Moves to the next character that is not blank and returns it, or "" at the end."""
        while (found := _NOT_BLANK.search(self._buffer, self._offset)) is None:
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def opening(self) -> str:
        self.peek()
        self._read_more()
        return self._buffer[self._offset : self._offset + 256]

    def skip_character(self) -> None:
        self._move_to(self._offset + 1)

    def read_row(self, number: int) -> Row:
        value, end = self._decode(number)
        row = Row.from_value(value, self._file, f"line {self._line} (row {number})")
        self._move_to(end)
        return row

    def error(self, cause: str) -> DataError:
        return _syntax_error(self._file, f"line {self._line}", cause)

    def _decode(self, number: int) -> tuple[object, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                position, cause = error.pos, _cause(error)
            may_be_cut = cause.startswith("unterminated") or position >= len(self._buffer) - _LONGEST_TOKEN
            line = self._line + self._buffer.count("\n", self._offset, position)
            if not (may_be_cut and self._read_more()):
                raise _syntax_error(self._file, f"line {line} (row {number})", cause)

    def _move_to(self, offset: int) -> None:
        self._line += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _read_more(self) -> bool:
        self._buffer, self._offset = self._buffer[self._offset :], 0
        # Doubling keeps the retries on a long row linear in its length.
        more = self._text.read(max(CHUNK_CHARS, len(self._buffer)))
        self._buffer += more
        return bool(more)


def _cause(error: json.JSONDecodeError) -> str:
    return re.sub(r"( starting)? at$", "", error.msg[0].lower() + error.msg[1:])


def _syntax_error(file: str, place: str, cause: str) -> DataError:
    return DataError(f"{file}, {place}: invalid JSON ({cause}); fix it there, or download the file again")


def _first_undecodable_line(stream: IO[bytes], encoding: str) -> int:
    """Reads the file again, because a text stream decodes ahead of the line that it hands out."""
    stream.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        while chunk := stream.read(CHUNK_CHARS):
            line += decoder.decode(chunk).count("\n")
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
    return line
