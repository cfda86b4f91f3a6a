"""Hooks that give the roles, on SGLang 1.0, the members and the order of events that 0.5 has."""

from typing import Any

from spectre.host import CheckPhase, ScheduleBatch, get_schedule
from spectre.plugin.lifecycle import forget_flushed


def say_if_it_overlaps(scheduler: Any) -> None:
    scheduler.enable_overlap = ScheduleBatch.enable_overlap = get_schedule().launches_before_result


def forget_before_checks(_checker: Any, phase: Any, *args: Any, **kwargs: Any) -> None:
    """A flush checks its emptied pools before it returns, and would take a drafter's old rows for a leak."""
    if phase is CheckPhase.FLUSH:
        forget_flushed(True)
