"""What users' requests got in about the last minute."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, fields

WINDOW_SECONDS = 60.0
_SLICE_SECONDS = 5.0


@dataclass
class Tally:
    """Counts are of requests in rounds. Seconds are summed over the requests that spent them."""

    held_back: Counter[str] = field(default_factory=Counter)
    # The rest could have had drafts. They are counted by what limited the gain of their round.
    served: Counter[str] = field(default_factory=Counter)
    drafted: int = 0
    accepted: int = 0
    guesses: int = 0  # first drafts and probes
    right_guesses: int = 0
    seconds: float = 0.0
    plain_seconds: float = 0.0  # that plain decoding would have needed for the same tokens
    served_seconds: float = 0.0
    served_plain_seconds: float = 0.0


class Recent:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._slices: deque[tuple[float, Tally]] = deque(maxlen=round(WINDOW_SECONDS / _SLICE_SECONDS) + 1)

    @property
    def present(self) -> Tally:
        now = self._clock()
        if not self._slices or now - self._slices[-1][0] >= _SLICE_SECONDS:
            self._slices.append((now, Tally()))
        return self._slices[-1][1]

    def total(self) -> Tally:
        oldest = self._clock() - WINDOW_SECONDS
        tallies, empty = [tally for started, tally in self._slices if started > oldest], Tally()
        names = [f.name for f in fields(Tally)]
        return Tally(*(sum((getattr(t, name) for t in tallies), getattr(empty, name)) for name in names))
