"""A chain of draft steps for several jobs together: who gets which rows, and who gets their results."""

from __future__ import annotations

from spectre.draft.admission import Target
from spectre.draft.engine import Feeds, Step
from spectre.draft.job import Job


class Chain:
    """If the jobs have to share out the rows, it has a single step and no branches."""

    def __init__(self, targets: list[Target], rows: int, most_steps: int) -> None:
        self.jobs = {target: target.job for target in targets if target.job}
        excess = sum(job.demand for job in self.jobs.values()) - rows
        for job in self.jobs.values():
            if excess > 0:
                excess -= job.demand
                job.drop_branches()
                excess += job.demand
        shares = fair_shares([job.demand for job in self.jobs.values()], rows)
        self._served: list[tuple[Target, Job, int]] = [
            (*pair, share) for pair, share in zip(self.jobs.items(), shares, strict=True) if share
        ]
        longest = min((job.longest_chain for _, job, _ in self._served), default=1)
        self.length = 1 if excess > 0 else min(most_steps, longest)
        self.feeds, self.top = Feeds([], [], []), max((job.top for _, job, _ in self._served), default=0)
        self.lanes = [lane for _, job, share in self._served for lane in job.add_feeds(self.feeds, share)]

    def hand_out(self, index: int, step: Step, seconds: float) -> None:
        offset = 0
        for target, job, share in self._served:
            rows = job.demand if index else share
            job.take(step, slice(offset, offset + rows), seconds)
            target.steps += 1
            target.rows += rows
            offset += rows


def fair_shares(demands: list[int], capacity: int) -> list[int]:
    """Max-min shares: nobody gets more than it asks for, and the rest is split evenly."""
    shares = [0] * len(demands)
    order = sorted(range(len(demands)), key=demands.__getitem__)
    for served, index in enumerate(order):
        shares[index] = min(demands[index], -(-capacity // (len(order) - served)))
        capacity -= shares[index]
    return shares
