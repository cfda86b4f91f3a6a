"""argparse actions for flags whose every use counts. Unlike "extend", the first use replaces the default."""

import argparse
from typing import Any


class Gather(argparse._StoreAction):
    """For a list. SGLang refuses a list flag in a --config file unless its action is of this base class."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is self.default else [*earlier, *values])


class JoinWords(argparse.Action):
    """For a string of flags."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is self.default else f"{earlier} {values}")
