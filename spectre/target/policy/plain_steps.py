"""When to time a plain step. A policy that always has drafts would otherwise only guess what it gains."""

from collections import Counter

from spectre.target.policy import tuning
from spectre.target.policy.costs import CostTable, bucket
from spectre.target.round import Verdict


class PlainSteps:
    """Each batch size that lasts gets enough of them to settle its cost, and then one now and again."""

    def __init__(self, verify: CostTable) -> None:
        self._verify = verify
        self._wide_rounds: Counter[int] = Counter()  # at each batch size, since it was last timed
        self._timed: set[int] = set()
        self._timing, self._steps_left = 0, 0

    def is_timed(self, batch: int) -> bool:
        """Rounds that only happened to be plain are not enough: most run beside a drafter's prefill."""
        return bucket(batch) in self._timed and self._verify.is_settled(batch, 1)

    def observe(self, verdict: Verdict) -> None:
        proposal, batch = verdict.proposal, len(verdict.counts)
        if proposal.is_plain:
            self._timed.add(bucket(batch))
            self._verify.correct(batch, 1, verdict.seconds)
        elif proposal.width > 1 and len(proposal.census.bystanders) < batch:
            self._wide_rounds[bucket(batch)] += 1

    def take_turn(self, batch: int) -> bool:
        """Whether this round is one. They are counted here, since a round's time is known only later."""
        size = bucket(batch)
        if self._wide_rounds[size] >= self._patience(size):
            missing = tuning.SETTLED_SAMPLES - self._verify.samples(size, 1)
            self._timing, self._steps_left = size, max(missing, 1)
            self._wide_rounds[size] = 0
        is_due = size == self._timing and self._steps_left > 0
        self._steps_left = self._steps_left - 1 if is_due else 0
        return is_due

    def _patience(self, size: int) -> int:
        if self.is_timed(size):
            return tuning.PLAIN_PERIOD
        return tuning.PLAIN_PATIENCE[min(len(self._timed), len(tuning.PLAIN_PATIENCE) - 1)]
