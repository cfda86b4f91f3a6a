"""How much of each request's text a drafter sees."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from spectre.policy.acceptance import Acceptance
from spectre.policy.planner import Drafters
from spectre.policy.values import State

NO_BUDGET = 2**31
SHORTEST_CUT = 128  # Tokens. A shorter view loses acceptance and saves no time.
BUDGETS = [512 << doublings for doublings in range(12)]
FIRST_BUDGET = 2048  # Until costs are known. A short prefill is little to lose, if it proves wrong.
HEAD_SHARE = 1 / 8  # Of a budget, for the instructions. The latest tokens tell a drafter more.
REVIEW_ROUNDS = 64  # Every request then has its new view, and some drafts have been tested with it.
WIDENING = 4  # At one review. A cost model knows little of contexts far longer than it has timed.
# A new budget costs prefills, and rates are flat near the best one. A smaller one is also a risk.
WIDER_GAIN, NARROWER_GAIN = 1.005, 1.01
MEMORY_ROUNDS = 4000  # What was learned of another budget, or of a drafter's room, fades in so many.
# The logarithm of the acceptance with whole texts, and what each halving of them takes from it: about 0.01
# with lookup and 0.05 without, in benchmarks/budgets.py. Then their variances, and an observation's.
_PRIOR, _DOUBT, _NOISE = np.array([math.log(0.7), 0.02]), np.diag([0.2, 0.1]) ** 2, 0.1**2

# Tokens a second with those drafters, if drafts pass so many times as often. It is plain decoding's at least.
Rate = Callable[[Drafters, float], float]


def cut_of(prompt: int, length: int, keep: float, budget: int) -> tuple[int, int]:
    """How many tokens a drafter sees at the start of a text, and how many it then skips.

    A text over the budget skips a multiple of half the budget. So questions on one document mostly skip the
    same, and a reply costs less than one token of prefill for each of its own.
    """
    kept = min(prompt, max(round(prompt * keep), SHORTEST_CUT))
    if length - prompt + kept <= budget:
        return kept // 2, prompt - kept
    return int(budget * HEAD_SHARE), length - budget + (budget - length) % (budget // 2)


@dataclass(slots=True)
class View:
    """Placements read it as it changes, so a budget that new prompts cause applies to those prompts."""

    keep: float = 1.0
    budget: int = NO_BUDGET


class Loss:
    """A Kalman filter for the acceptance that a cut costs. Poor acceptance is partly blamed on the cut."""

    def __init__(self) -> None:
        self._mean, self._covariance = _PRIOR, _DOUBT

    def factor(self, halvings: float) -> float:
        """An easy text must not pass for a cut that costs nothing."""
        return math.exp(-max(self._mean[1], _PRIOR[1] / 2) * halvings)

    def observe(self, halvings: float, acceptance: Acceptance, trust: float) -> None:
        """`trust` is what is left of all that was learned before."""
        mean = _PRIOR + trust * (self._mean - _PRIOR)
        covariance = _DOUBT + trust**2 * (self._covariance - _DOUBT)
        gradient, passed = np.array([1, -halvings]), acceptance.rate
        pull = covariance @ gradient
        gain = pull / (pull @ gradient + _NOISE + (1 - passed) / (passed * acceptance.evidence + 1))
        self._mean = mean + gain * (math.log(passed) - mean @ gradient)
        self._covariance = covariance - np.outer(gain, pull)


class Context:
    """Unless a share is given, `auto` takes the budget that promises the most tokens a second."""

    def __init__(self, keep: float | None, is_chosen: bool) -> None:
        self._is_chosen = is_chosen and keep is None
        self.view = View(keep or 1.0, FIRST_BUDGET if self._is_chosen else NO_BUDGET)
        self._loss = Loss()
        self._reviewed = self._tokens = 0  # the round of the last review, and its batch's tokens
        # The tokens that drafters held when they turned requests away, and how many requests those were.
        self._room, self._served = math.inf, 0

    def status(self, state: State) -> dict[str, float]:
        if not self._is_chosen:
            return {"context_keep": self.view.keep, "context_budget": 0}
        whole = sum([length for _, length in state.lengths])
        return {
            "context_keep": self._seen(state) / whole if whole else 1.0,
            "context_budget": self.view.budget,
        }

    def mean_length(self, state: State) -> int:
        """Of the sequences that drafters see."""
        return self._seen(state) // max(len(state.lengths), 1)

    def review(
        self, state: State, rounds: int, drafters: Drafters, acceptance: Acceptance, rate: Rate
    ) -> None:
        """With each new plan. A load that has doubled cannot wait, since its prompts are about to be sent."""
        lengths, age = [length for _, length in state.lengths], rounds - self._reviewed
        is_settled, current = age >= REVIEW_ROUNDS, self.view.budget
        if not (self._is_chosen and lengths and (is_settled or sum(lengths) >= 2 * self._tokens)):
            return
        self._tokens, halvings = sum(lengths), _typical(lengths, current)[1]
        if is_settled:
            self._reviewed, trust = rounds, math.exp(-min(age / MEMORY_ROUNDS, 1))
            self._loss.observe(halvings, acceptance, trust)
            self._review_room(state, trust)

        def rate_at(budget: int) -> float:
            context, other = _typical(lengths, budget)
            return rate(drafters._replace(context=context), self._loss.factor(other - halvings))

        longest = min(max(lengths), max([drafter.max_length for drafter in drafters.states]))
        if longest <= BUDGETS[0]:
            return
        # All budgets that hold the longest text are the same to this batch.
        useful = [b for b in BUDGETS if b < 2 * longest and b <= current * (WIDENING if is_settled else 1)]
        fitting = [b for b in useful if len(lengths) * _typical(lengths, b)[0] <= self._room]
        rates = {budget: rate_at(budget) for budget in reversed(fitting or BUDGETS[:1])}
        best = max(rates, key=rates.__getitem__)
        least = rates.get(min(current, useful[-1]), 0.0) * (WIDER_GAIN if best > current else NARROWER_GAIN)
        if rates[best] == min(rates.values()):  # No drafts pay, so nothing is known of the next that will.
            best = min(best, current, FIRST_BUDGET)
        elif rates[best] < least:
            return
        if best != current:
            self.view.budget, self._reviewed = best, rounds
            acceptance.forget()

    def _review_room(self, state: State, trust: float) -> None:
        """If as many are served as last time, the limit is on requests, and no budget would let more in."""
        served = state.eligible if state.eligible < len(state.lengths) else 0
        is_full = served not in (0, self._served)
        self._room = served * self.mean_length(state) if is_full else self._room / trust
        self._served = served

    def _seen(self, state: State) -> int:
        keep, budget = self.view.keep, self.view.budget
        return sum([length - cut_of(prompt, length, keep, budget)[1] for prompt, length in state.lengths])


def _typical(lengths: list[int], budget: int) -> tuple[int, float]:
    """The mean view between one cut and the next, and how many times it halves a text."""
    views = [length if length <= budget else 0.75 * budget for length in lengths]
    return round(fmean(views)), fmean([math.log2(n / view) for n, view in zip(lengths, views, strict=True)])
