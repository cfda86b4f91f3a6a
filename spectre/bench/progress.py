"""A sweep's progress: a bar on a terminal, and a line every few seconds in a pipe or a file."""

import math
import time

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

LINE_SECONDS = 10.0


class SweepProgress:
    def __init__(self, console: Console, total: int, unit: str = "requests") -> None:
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), unit, TimeElapsedColumn())
        self._bar = Progress(
            *columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal
        )
        self._task, self._console = self._bar.add_task("", total=total), console
        self._doing, self._done, self._total, self._unit = "", 0, total, unit
        self._began, self._last_line = time.monotonic(), -math.inf

    def __enter__(self) -> "SweepProgress":
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.stop()

    def show(self, doing: str) -> None:
        self._doing = doing
        self.refresh()

    def count_reply(self) -> None:
        self._done += 1
        self.refresh(is_due=self._done in (1, self._total))

    def say(self, text: str) -> None:
        self._console.print(text, markup=False)

    def refresh(self, is_due: bool = False) -> None:
        self._bar.update(self._task, description=escape(self._doing), completed=self._done)
        now = time.monotonic()
        if self._bar.disable and (is_due or now - self._last_line >= LINE_SECONDS):
            self._last_line = now
            done = f"{self._done}/{self._total} {self._unit}"
            self.say(f"{done} after {now - self._began:.0f} s: {self._doing}")
