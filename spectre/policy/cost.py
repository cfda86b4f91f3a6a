"""How long forwards take, learned online. One model serves verifies, and another a drafter's steps.

    seconds = level · (curve(tokens) + a · requests + b · KV tokens) · exp(c · synchronous + d · busy)

The curve is a power law between knots. An extended Kalman filter fits all of it to the logarithm of each
time, and so knows how far it can be trusted. The level drifts quickly and the rest slowly, so a noisy
neighbour slows every shape alike, and shapes that were not run lately do not look cheaper.
"""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spectre.policy import tuning

KNOTS = sorted({1, *(count << power for power in range(12) for count in (2, 3))})
_STARTS = np.log(KNOTS)
_LENGTHS = np.append(np.diff(_STARTS), np.inf)

# Each parameter's mean, standard deviation and bounds. The curve's are optimistic, so that more gets tried.
_LEVEL, _KV, _BUSY, _FIRST, _CURVE = 0, 2, 4, 5, 6
_MEAN, _DEVIATION, _LOWEST, _HIGHEST = np.array(
    [
        (0.0, 0.3, -20, 20),  # log level
        (math.log(0.01), 1.2, -12, 2),  # log a
        (0.0, 1.5, -18, -3),  # log b, whose mean depends on the model
        (0.0, 0.1, 0, 3),  # c
        (0.0, 0.22, 0, 3),  # d
        (0.0, 0.2, 0, 3),  # the logarithm of what warm-up does to the first forward of each size
        *[(0.2, 0.42, 0, 2)] * len(KNOTS),  # the exponent from each knot on
    ]
).T
_PRIOR = np.diag(_DEVIATION**2)
_PLACES = np.arange(len(KNOTS))
_PRIOR[_CURVE:, _CURVE:] = _DEVIATION[-1] ** 2 * 0.65 ** abs(
    _PLACES[:, None] - _PLACES
)  # Curves bend slowly.
_DRIFT = tuning.FORGETTING * _PRIOR


class Shape(NamedTuple):
    tokens: int  # that the forward computes, padding included
    requests: int = 0
    kv_tokens: int = 0
    is_synchronous: bool = False  # It waited for the last round's tokens, so overlap hid no host time.
    busy: float = 0.0  # the share of it in which the other server worked

    @property
    def plain(self) -> "Shape":
        return Shape(self.requests, self.requests, self.kv_tokens)


@lru_cache(maxsize=4096)
def _spans(tokens: int) -> np.ndarray:
    """How much of each piece of the curve lies below so many tokens, in the parameters' places."""
    return np.append(np.zeros(_CURVE), np.clip(math.log(max(tokens, 1)) - _STARTS, 0, _LENGTHS))


class CostModel(NamedTuple):
    """A value: `after` returns the next one."""

    mean: np.ndarray
    covariance: np.ndarray = _PRIOR
    noise: float = tuning.FIRST_NOISE**2  # the variance of one time
    most_tokens: int = 0  # that were ever measured
    sizes: int = 0  # a bit for each number of tokens that was
    last: Shape = Shape(0)  # that was not slow
    was_slow: bool = False  # The last forward took far longer than it should.

    @classmethod
    def prior(cls, kv_tokens: int) -> "CostModel":
        """To read so many tokens of KV should take about as long as to read the weights."""
        mean = _MEAN.copy()
        mean[_KV] = -math.log(kv_tokens)
        return cls(mean)

    @property
    def slowdown(self) -> float:
        """The logarithm of what a busy neighbour does to a forward."""
        return float(self.mean[_BUSY])

    @property
    def least_slowdown(self) -> float:
        """The part of that which cannot be luck."""
        return max(self.slowdown - 2 * math.sqrt(abs(self.covariance[_BUSY, _BUSY])), 0.0)

    def seconds(self, shape: Shape) -> float:
        """0 before any measurement."""
        return self._terms(shape)[0] if self.most_tokens else 0.0

    def has_seen(self, tokens: int) -> bool:
        return bool(self.sizes >> min(tokens, KNOTS[-1]) & 1)

    def doubt(self, shape: Shape, other: Shape) -> float:
        """The relative error to expect in the ratio of their times."""
        difference = self._gradient(shape)[1] - self._gradient(other)[1]
        return math.sqrt(max(self.covariance.dot(difference).dot(difference), 0.0))

    def after(self, shape: Shape, seconds: float) -> "CostModel":
        expected, gradient = self._gradient(shape)
        sizes, mean = self.sizes | 1 << min(shape.tokens, KNOTS[-1]), self.mean.copy()
        is_first = gradient[_FIRST] = not self.has_seen(shape.tokens)
        error = math.log(max(seconds, 1e-6) / expected) - is_first * mean[_FIRST]
        most_tokens = max(self.most_tokens, shape.tokens)
        if not self.most_tokens:  # A first forward pays for warm-up, so it is only a start.
            mean[_LEVEL] += error
            return CostModel(mean, most_tokens=most_tokens, sizes=sizes, last=shape)
        covariance = self.covariance + _DRIFT
        covariance[_LEVEL, _LEVEL] += tuning.LEVEL_DRIFT * self.noise
        pull = covariance.dot(gradient)
        variance = max(pull.dot(gradient), 0.0) + self.noise
        score = error / math.sqrt(variance)
        noise = self.noise * (1 + tuning.NOISE_GAIN * (min(score**2, 2 * tuning.SURPRISE) - 1))
        noise, is_slow = max(noise, tuning.LEAST_NOISE**2), score > tuning.SURPRISE
        # Noise only adds time, so one slow forward may be a stall. Two, or a very quick one, are a change.
        if (is_slow and self.was_slow) or score < -1.5 * tuning.SURPRISE:
            mean[_KV] = self._kv_that_explains(shape, error)
            mean[_LEVEL] += math.log(expected / CostModel(mean)._terms(shape)[0]) + error
            covariance += min(error**2, 1.0) * _PRIOR
            # The other server may be the cause, whether it has begun to work or has stopped.
            covariance[_BUSY, _BUSY] += min(error**2, 1.0) * max(shape.busy, self.last.busy)
            gradient = CostModel(mean)._gradient(shape)[1]
            gradient[_FIRST] = is_first
            error, is_slow, pull = 0.0, False, covariance.dot(gradient)
            variance = max(pull.dot(gradient), 0.0) + self.noise
        stall = max(error - 2 * math.sqrt(variance), 0.0)
        gain = pull / (variance + stall**2)
        covariance -= gain[:, None] * pull
        mean = _within_bounds(mean + gain * error, covariance, most_tokens)
        return CostModel(
            mean, covariance, noise, most_tokens, sizes, self.last if is_slow else shape, is_slow
        )

    def _kv_that_explains(self, shape: Shape, error: float) -> float:
        """If contexts changed much along with the times, then that was why."""
        contexts = [each.kv_tokens / max(each.requests or each.tokens, 1) for each in (shape, self.last)]
        if max(contexts) <= 2 * min(contexts):
            return float(self.mean[_KV])
        choices = np.append(self.mean[_KV], np.linspace(_LOWEST[_KV], _HIGHEST[_KV], 100))
        now, before = (sum(self._terms(s)[1:3]) + np.exp(choices) * s.kv_tokens for s in (shape, self.last))
        misfits = np.log(now / before * before[0] / now[0]) - error
        return float(choices[((misfits / tuning.FIRST_NOISE) ** 2 + abs(choices - choices[0])).argmin()])

    def _terms(self, shape: Shape) -> tuple[float, float, float, float]:
        """The seconds, and then the curve's, the requests' and the KV's parts in them."""
        level, request, kv, synchronous, busy = self.mean[:_FIRST].tolist()
        curve = math.exp(_spans(shape.tokens).dot(self.mean))
        requests, reading = math.exp(request) * shape.requests, math.exp(kv) * shape.kv_tokens
        scale = math.exp(level + synchronous * shape.is_synchronous + busy * shape.busy)
        return scale * (curve + requests + reading), curve, requests, reading

    def _gradient(self, shape: Shape) -> tuple[float, np.ndarray]:
        """The seconds, and how their logarithm moves with each parameter."""
        seconds, curve, requests, reading = self._terms(shape)
        whole = curve + requests + reading
        gradient = _spans(shape.tokens) * (curve / whole)
        gradient[:_FIRST] = 1.0, requests / whole, reading / whole, shape.is_synchronous, shape.busy
        return seconds, gradient


def _within_bounds(mean: np.ndarray, covariance: np.ndarray, most_tokens: int) -> np.ndarray:
    # Past all that was measured, a curve does not flatten again.
    last = _CURVE + min(max(bisect_left(KNOTS, most_tokens), 1), len(KNOTS)) - 1
    mean[last + 1 :] = max(mean[last], _MEAN[-1])
    bounded = np.minimum(np.maximum(mean, _LOWEST), _HIGHEST)
    excess = mean - bounded
    if not excess[worst := abs(excess).argmax()]:
        return bounded
    # The worst parameter takes the others along, so that what was measured well stays as it is.
    mean -= covariance[worst] * (excess[worst] / covariance[worst, worst])
    return np.minimum(np.maximum(mean, _LOWEST), _HIGHEST)
