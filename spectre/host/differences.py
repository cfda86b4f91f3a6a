"""Makes one version's tables from another's, so that a line added to the older holds for both.

Taking away what is not there raises, so a difference cannot outlive its line.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

_Value = TypeVar("_Value")


def names(table: Mapping[str, str], gone: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """For tables of words. "*" stands for all the words of its entry."""
    words = {key: text.split() for key, text in table.items()}
    for key, text in gone.items():
        for word in list(words[key]) if text == "*" else text.split():
            words[key].remove(word)
    for key, text in new.items():
        words.setdefault(key, []).extend(word for word in text.split() if word not in words[key])
    return {key: " ".join(kept) for key, kept in words.items() if kept}


def entries(table: Mapping[str, _Value], gone: Iterable[str], new: Mapping[str, _Value]) -> dict[str, _Value]:
    kept = dict(table)
    for key in gone:
        del kept[key]
    return {**kept, **new}
