"""Rewrites the tables that a Markdown page marks as generated."""

import re
from collections.abc import Mapping
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def write_tables(page: Path, tables: Mapping[str, str]) -> list[str]:
    """Returns the names of those that the page has a place for. Its other places are left as they are."""
    text = page.read_text(encoding="utf-8")

    def filled(place: re.Match[str]) -> str:
        start, name, end = place.groups()
        return f"{start}\n{tables[name]}\n\n{end}" if name in tables else place[0]

    page.write_text(_MARKED.sub(filled, text), encoding="utf-8")
    return [name for _, name, _ in _MARKED.findall(text) if name in tables]
