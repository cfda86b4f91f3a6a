"""One record of a data file, which knows where it came from."""

from dataclasses import dataclass
from typing import Any

from spectre.bench.data.workload import DataError

_JSON_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
_FIELDS_SHOWN = 8


def kind_of(value: object) -> str:
    return _JSON_KINDS.get(type(value), "a number" if isinstance(value, int | float) else "binary data")


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    file: str
    place: str  # "line 3" or "row 3", counted from 1.

    def error(self, cause: str, fix: str = "fix or remove the row") -> DataError:
        return DataError(f"{self.file}, {self.place}: {cause}; {fix}")

    def optional(self, *names: str) -> Any:
        """The first of these fields that is set. Null counts as absent, since parquet has no other way."""
        return next((self.fields[name] for name in names if self.fields.get(name) is not None), None)

    def required(self, *names: str) -> Any:
        value = self.optional(*names)
        if value is None:
            present = [repr(name) for name, field in self.fields.items() if field is not None]
            raise self.error(
                f"no {names[0]!r} field (the row has {', '.join(present[:_FIELDS_SHOWN]) or 'none'})",
                "fix the row, or check that --dataset matches this file",
            )
        return value

    def text(self, *names: str) -> str:
        value = self.required(*names)
        if isinstance(value, str):
            return value
        # Table tools turn a choice such as "42" into a number.
        if type(value) in (int, float):
            return str(value)
        raise self.error(f"{names[0]!r} should be text, but is {kind_of(value)}")

    def count(self, *names: str) -> int:
        value = self.required(*names)
        if not (type(value) in (int, float) and value >= 0 and value % 1 == 0):
            name = next(name for name in names if self.fields.get(name) is value)
            raise self.error(f"{name!r} should be a positive whole number, but is {value!r}")
        return int(value)

    def limit(self, *names: str, default: int | None = None) -> int | None:
        return default if self.optional(*names) is None else self.count(*names)

    def identifier(self, *names: str) -> str:
        """The row's own id, or an empty string if it has none."""
        value = self.optional(*names)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return "" if value is None else str(value)
