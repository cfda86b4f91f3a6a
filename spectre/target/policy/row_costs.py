"""What a ragged verify costs at one batch size, for any number of drafts."""

from bisect import bisect_left
from itertools import accumulate

import numpy as np

from spectre.target.policy import tuning
from spectre.target.policy.costs import CostTable, bucket


def rungs(batch: int, widest: int) -> list[float]:
    """The mean widths at which costs are learned: two counts of rows a doubling, such as 6 and 8."""
    size = bucket(batch)
    rows = [count for power in range((size * widest).bit_length()) for count in (2 << power, 3 << power)]
    widths = [1.0, *(count / size for count in rows if count >= size * tuning.RUNG_STEP)]
    return widths[: bisect_left(widths, widest) + 1]


class RowCosts:
    """The table as it stood at one time. `seconds[n]` is for a verify with n drafts in all."""

    def __init__(
        self, verify: CostTable, batch: int, widest: int, exposed: float, doubts: bool = False
    ) -> None:
        """A round that looks for drafts pays `exposed` seconds more than a plain step, even if it has none.

        If it `doubts`, the first rung that was dear in its few runs is offered again at a low price.
        """
        self.batch, self._rungs = batch, rungs(batch, widest)
        costs = [verify.seconds(batch, width) for width in self._rungs]
        # Unknown costs are guessed hopefully, so a round may only double the rows seen.
        reach = min(max(2 * verify.most_rows() / bucket(batch), 2), widest)
        for index, width in enumerate(self._rungs[1:] if doubts else [], 1):
            is_unsure = verify.is_measured(batch, width) and not verify.is_settled(batch, width)
            if is_unsure and (hope := verify.hope(batch, width)) < tuning.RUNG_DOUBT * costs[index]:
                costs[1 : index + 1] = [min(cost, hope) for cost in costs[1 : index + 1]]
                break
        costs[0] += exposed
        self._costs, self._drafts = list(accumulate(costs, max)), np.arange(round(batch * (reach - 1)) + 1)
        self.seconds = np.interp(1 + self._drafts / batch, self._rungs, self._costs)

    def at(self, drafts: np.ndarray) -> np.ndarray:
        """Infinite for more drafts than a round may have."""
        return np.interp(drafts, self._drafts, self.seconds, right=np.inf)

    def neighbour(self, drafts: int, is_above: bool) -> int:
        """The drafts at the rung next to the one that so many count for."""
        index = self._rungs.index(self.nearest(1 + drafts / self.batch)[0]) + (1 if is_above else -1)
        return round(self.batch * (self._rungs[min(max(index, 0), len(self._rungs) - 1)] - 1))

    def nearest(self, width: float) -> tuple[float, float]:
        """The rung that a verify of this mean width counts for, and its cost over the verify's own."""
        if width > self._rungs[-1] or len(self._rungs) == 1:
            return width, 1.0
        above = max(bisect_left(self._rungs, width), 1)
        (low, high), (cheap, dear) = self._rungs[above - 1 : above + 1], self._costs[above - 1 : above + 1]
        share = (width - low) / (high - low)
        # No verify with drafts counts for a plain step, which a gain is measured against.
        rung, cost = (low, cheap) if share < 0.5 and (low > 1 or width == 1) else (high, dear)
        return rung, cost / (cheap + share * (dear - cheap)) if cheap else 1.0
