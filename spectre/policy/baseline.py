"""What a plain server would take for a step, from the plain steps that were timed.

The cost model cannot say: it may take a dear verify for a slow machine, or a busy drafter for a dear plain
step. It only carries a timed step over to another batch, and tells when the machine may have changed since.
"""

import math
from collections import deque
from itertools import islice
from statistics import fmean, median_low
from typing import NamedTuple

from spectre.policy import tuning
from spectre.policy.cost import CostModel, Shape


class _Step(NamedTuple):
    shape: Shape
    seconds: float
    modelled: float  # its seconds by the cost model of that time
    is_clean: bool  # The drafters were at rest. One that never stops prefilling leaves only other steps.


class Baseline:
    def __init__(self) -> None:
        self._steps: deque[_Step] = deque(maxlen=tuning.KEPT_PLAIN_STEPS)
        self._warm: set[int] = set()
        self._plain = Shape(0)
        self._seconds: float | None = None
        self.is_current = False  # Its steps hold.
        self.is_settled = False  # Enough clean steps were timed, for the noise that there is.

    def is_warm(self, batch: int) -> bool:
        """Whether a plain step of about that size has run. The first may be slow."""
        return _size(batch) in self._warm

    def add(self, shape: Shape, seconds: float, model: CostModel) -> None:
        if self.is_warm(shape.requests):
            self._steps.appendleft(_Step(shape, seconds, model.seconds(shape), shape.busy < tuning.AT_REST))
        self._warm.add(_size(shape.requests))

    def review(self, plain: Shape, model: CostModel) -> None:
        """Takes the mean of the latest steps that are like this one and still hold, less any stall."""
        most = 2 * max(tuning.PLAIN_DOUBT, math.sqrt(model.noise))

        def holds(step: _Step, slack: int) -> bool:
            moved = math.log(model.seconds(step.shape) / step.modelled)
            return (
                abs(moved) < slack * most
                and model.doubt(step.shape.plain, plain) < slack * tuning.PLAIN_DOUBT
            )

        self._plain, self._seconds, self.is_current, self.is_settled = plain, None, False, False
        # Rounds left out would bias the gain, so steps that nearly hold serve until new ones are timed.
        for is_clean, slack in ((True, 1), (False, 1), (True, 2)):
            steps = (step for step in self._steps if step.is_clean == is_clean and holds(step, slack))
            if latest := list(islice(steps, tuning.TIMED_PLAIN_STEPS)):
                scales = [step.seconds / model.seconds(step.shape) for step in latest]
                slowest = median_low(scales) * math.exp(2 * most)
                self._seconds = model.seconds(plain) * fmean([scale for scale in scales if scale < slowest])
                enough = min(model.noise / tuning.PLAIN_DOUBT**2, tuning.TIMED_PLAIN_STEPS)
                self.is_current = slack == 1
                self.is_settled = self.is_current and is_clean and len(latest) >= enough
                return

    def seconds(self, plain: Shape, model: CostModel) -> float | None:
        """For a step much like the one that was reviewed."""
        return self._seconds and self._seconds * model.seconds(plain) / model.seconds(self._plain)


def _size(batch: int) -> int:
    return round(2 * math.log2(batch))
