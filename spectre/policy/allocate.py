"""What a verify costs at one batch, and which drafts are worth their time in it."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from spectre.policy.cost import KNOTS, CostModel, Shape
from spectre.policy.values import Layout


class VerifyCosts:
    """Item n of `mean` is the seconds of a verify that has n tokens more than a plain step.

    `optimistic` is lower by its uncertainty beside the `planned` shape. That is how other sizes get tried.
    """

    def __init__(
        self,
        model: CostModel,
        planned: Shape,
        layout: Layout,
        explores: bool = False,
        is_limited: bool = False,
    ) -> None:
        batch, widths = planned.requests, layout.widths
        self.batch, self.layout, self.plain = batch, layout, model.seconds(planned.plain)
        # A plan spares a drafter work only for a slowdown that is certain. The rest counts as fixed.
        self.slowdown = model.least_slowdown
        busy = (planned.busy or 1 / 4) * (1 - self.slowdown / (model.slowdown or 1))
        self._padded = np.array([widths[bisect_left(widths, width)] for width in range(widths[-1] + 1)])
        most = batch * widths[-1]
        if (
            is_limited
        ):  # Unknown costs are optimistic, so a round may only go a little past the tokens measured.
            wider = next((batch * width for width in widths if batch * width > model.most_tokens), most)
            most = min(most, max(round(model.most_tokens * 1.5) + 2, wider))
        sizes = [batch, *(size for size in layout.token_buckets or KNOTS if batch < size < most)]
        sizes.append(layout.tokens(batch, widths[-1], most - batch) if layout.is_ragged else most)
        shapes = [Shape(size, batch, planned.kv_tokens, True, busy) for size in sizes]
        mean = optimistic = np.array([model.seconds(shape) for shape in shapes])
        if explores:
            doubts = np.array([model.doubt(shape, planned._replace(busy=busy)) for shape in shapes])
            optimistic = np.maximum.accumulate(np.maximum(mean * np.exp(-doubts), self.plain))
        self._sizes, self._optimistic, tokens = (
            np.array(sizes) - batch,
            optimistic,
            np.arange(batch, sizes[-1] + 1),
        )
        if layout.token_buckets:
            self.mean, self.optimistic = (
                curve[np.searchsorted(sizes, tokens)] for curve in (mean, optimistic)
            )
            self._optimistic = np.append(optimistic[1], optimistic[1:])
        else:
            self.mean, self.optimistic = (np.interp(tokens, sizes, curve) for curve in (mean, optimistic))

    def at(self, widths: np.ndarray, drafts: np.ndarray) -> np.ndarray:
        """Optimistic seconds for about so many drafts, the longest of that width. Buckets get filled."""
        extra = drafts if self.layout.is_ragged else self.batch * (self._padded[widths] - 1) + 0 * drafts
        return np.interp(extra, self._sizes, self._optimistic, right=np.inf)


class Allocation(NamedTuple):
    rate: float
    worth: float  # in tokens, at that rate
    lengths: list[int]
    waste: float  # that optimism may cost, in verifies without drafts


def allocate(chances: np.ndarray, costs: VerifyCosts, rate: float, is_floor: bool) -> Allocation:
    """Takes the likeliest drafts for as long as their tokens are worth their time, at `rate` a second.

    `chances` is each request's cumulative acceptances in falling order, as along a chain. If the rate
    `is_floor`, this round's own counts where it is higher.
    """
    batch, depth = chances.shape
    flat = chances.T.ravel()  # By depth and sorted stably, so that no token comes before its parent.
    if costs.layout.is_ragged:
        order = np.argsort(-flat, kind="stable")[: min(np.count_nonzero(flat), len(costs.mean) - 1)]
        extra = counts = np.arange(len(order) + 1)
    else:  # A width pays for every token up to its depth.
        order = np.arange(len(flat))
        extra = np.array([batch * (w - 1) for w in costs.layout.widths if batch * (w - 1) < len(costs.mean)])
        counts = np.minimum(extra, batch * depth)
    gains = np.concatenate(([0.0], flat[order].cumsum()))[counts]
    seconds = costs.mean[extra]
    if is_floor:
        rate = max(rate, ((batch + gains) / seconds).max())
    worth = gains - rate * seconds
    best = (hoped := gains - rate * costs.optimistic[extra]).argmax()
    lengths = np.bincount(order[: counts[best]] % batch, minlength=batch).tolist()
    return Allocation(
        rate, float(hoped[best]), lengths, float((worth.max() - worth[best]) / (rate * seconds[0]))
    )
