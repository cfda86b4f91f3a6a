"""The paper's algorithm: every round has the same width γ, and the four modes differ in when they wait.

While the target verifies, the drafter looks ahead as if every draft will pass. A request whose look-ahead
proves wrong is rolled back, and has no drafts for the next round unless the target waits for a repair.
"""

from abc import abstractmethod

from spectre.policy.allocate import VerifyCosts
from spectre.policy.base import Policy
from spectre.policy.planner import Drafters
from spectre.policy.values import Late, Plan


def rollback_threshold(length: float, step: float, verify: float, width: int) -> float:
    """r*, from L, T_D, T_T and γ: the share rolled back up to which not waiting is the faster choice.

    This is the paper's formula while the look-ahead hides behind the verify. Beyond that a parallel round
    lasts as long as its look-ahead, which lowers r* and can take it below zero.
    """
    if length <= 1:
        return 1.0
    ordinary = verify + (width - 1) * step
    parallel = max(verify, width * step)
    return length * (1 - parallel / ordinary) / (length - 1) if ordinary > 0 else 0.0


class Paper(Policy):
    looks_ahead = True

    @abstractmethod
    def waits_for_repair(self, rolled_back: float) -> bool:
        """That share of the requests has no drafts."""

    def choose_plan(self, drafters: Drafters | None) -> Plan:
        plan = Plan(width := self.widths[-1])
        if drafters and width > 1:
            costs = VerifyCosts(
                self.verify, self._shape_of(self.current), self.layout._replace(widths=self.widths)
            )
            planner = self._make_planner(costs, drafters)
            planner.test_every_draft()
            plan = planner.best(range(width, width + 1), fanouts=[1])
            self.forecast = self._forecast(planner, width, plan.rate)
            plan = plan._replace(accepted=self.forecast.length - 1)
        return plan._replace(looks_ahead=self.looks_ahead)

    def waits_for_lookahead(self, late: Late) -> bool:
        # A repair continues the same chain from where it stands, so only a round without one waits here.
        return late.passed > 0 and not self.waits_for_repair(1 - late.passed * self.acceptance.rate)

    def repair_depth(self, rolled_back: int, drafted: int) -> int:
        return self.current.width - 1 if self.waits_for_repair(rolled_back / drafted) else 0


class Ordinary(Paper):
    def waits_for_repair(self, rolled_back: float) -> bool:
        return True


class Serial(Ordinary):
    looks_ahead = False


class Parallel(Paper):
    def waits_for_repair(self, rolled_back: float) -> bool:
        return False


class Hybrid(Paper):
    def waits_for_repair(self, rolled_back: float) -> bool:
        return not self.is_measured or rolled_back > rollback_threshold(*self.forecast.terms)


MODES = {"serial": Serial, "ordinary": Ordinary, "parallel": Parallel, "hybrid": Hybrid}
