"""The paper's algorithm: every round has the same width γ, and the four modes differ in when they wait.

While the target verifies, the drafter looks ahead as if every draft will pass. A request whose look-ahead
proves wrong is rolled back, and has no drafts for the next round unless the target waits for a repair.
"""

from spectre.target.policy.base import Policy
from spectre.target.policy.planner import Plan, Planner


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
    def least_width(self) -> int:
        return self.widths[-1]

    def choose_plan(self, planner: Planner) -> Plan:
        return next(planner.plans(self.widths[-1], branches=False))

    def waits_for_lookahead(self, late: int, hopeful: float, remaining: float) -> bool:
        # A repair continues the same chain from where it stands, so only a round without one waits here.
        return hopeful > 0 and not self.waits_for_repair(late - hopeful, late)


class Ordinary(Paper):
    def waits_for_repair(self, rolled_back: float, drafted: int) -> bool:
        return True


class Serial(Ordinary):
    looks_ahead = False


class Parallel(Paper):
    def waits_for_repair(self, rolled_back: float, drafted: int) -> bool:
        return False


class Hybrid(Paper):
    def waits_for_repair(self, rolled_back: float, drafted: int) -> bool:
        return not self.is_measured or rolled_back / drafted > rollback_threshold(*self.terms)


MODES = {"serial": Serial, "ordinary": Ordinary, "parallel": Parallel, "hybrid": Hybrid}
