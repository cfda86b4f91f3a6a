"""How much of each request's text a drafter sees."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from spectre.policy import tuning
from spectre.policy.acceptance import Acceptance
from spectre.policy.planner import Drafters
from spectre.policy.values import DrafterState, Plan, State

CUT_GAIN, LONG_PROMPT, CUT_KEEP, CUT_SPEEDUP_PRIOR, CONTEXT_MEMORY = 1.15, 2048, 0.1, 2.0, 2000

# Tokens a second with those drafters, if drafts pass so many times as often. It is plain decoding's at least.
Rate = Callable[[Drafters, float], float]


class View(NamedTuple):
    keep: float = 1.0
    long_prompt: int = 0


class Context:
    def __init__(self, keep: float | None, is_chosen: bool) -> None:
        self.view = View(keep or 1.0, LONG_PROMPT if is_chosen and keep is None else 0)
        self._due = 2 * tuning.REPLAN_ROUNDS
        self._left: tuple[int, Sequence[DrafterState], float] | None = None

    def status(self, state: State) -> dict[str, float]:
        return {"context_keep": self.view.keep}

    def mean_length(self, state: State, view: View | None = None) -> int:
        """Of the sequences that drafters see."""
        keep, long_prompt = view or self.view
        seen = [n - (1 - keep) * prompt * (prompt >= long_prompt) for prompt, n in state.lengths]
        return round(sum(seen) / max(len(seen), 1))

    def review(
        self, state: State, rounds: int, drafters: Drafters, plan: Plan, acceptance: Acceptance, rate: Rate
    ) -> None:
        """With each new plan."""
        keep, long_prompt = self.view
        if not long_prompt or rounds < self._due or max(state.lengths, default=(0, 0))[0] < long_prompt:
            return
        self._due, is_cut, passes = rounds + 2 * tuning.REPLAN_ROUNDS, keep < 1, acceptance.rate
        view = View(1.0 if is_cut else CUT_KEEP, long_prompt)
        other = drafters._replace(context=self.mean_length(state, view))
        speedup, chance = (1.0, math.sqrt(passes)) if is_cut else (CUT_SPEEDUP_PRIOR, passes)
        if self._left:
            left_at, states, passed = self._left
            trust = math.exp((left_at - rounds) / CONTEXT_MEMORY)
            known = other._replace(states=states).step(state.eligible, plan.fanout)
            speedup += trust * (other.step(state.eligible, plan.fanout) / known - speedup)
            chance += trust * ((max if is_cut else min)(passed, passes) - chance)
        gain = rate(other._replace(speedup=speedup), chance / passes) / rate(drafters, 1.0)
        if gain * tuning.WORTHWHILE_GAIN > 1 if is_cut else gain > CUT_GAIN:
            self.view, self._left = view, (rounds, other.states, passes)
            acceptance.forget()
