"""Members that the roles read, and that a later SGLang keeps elsewhere. See `SUPPLIED` in the host."""

from typing import Any

from spectre.host import ScheduleBatch, get_schedule


def say_if_it_overlaps(scheduler: Any) -> None:
    scheduler.enable_overlap = ScheduleBatch.enable_overlap = get_schedule().launches_before_result
