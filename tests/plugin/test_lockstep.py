"""Attention groups agree on one round. Threads stand in for their ranks."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rigs.servers import together
from spectre.plugin.target import lockstep
from spectre.policy.values import NO_DRAFT, PLAIN, Draft, Plan
from spectre.target.round import Proposal


class Role:
    def __init__(self, requests, drafts, wants_drafts=True, has_room=True):
        self.reqs, self.drafts, self.wants_drafts = [object()] * requests, drafts, wants_drafts
        self.has_room, self.times_plain_step, self.is_timing = lambda reqs: has_room, False, False

    def before_verify(self, reqs, may_draft):
        self.plan = Plan() if may_draft and not self.times_plain_step else PLAIN
        self.times_plain_step, count = False, 0 if self.plan.is_plain else self.drafts
        self.is_timing = False
        self.offered = [Draft([7] * count) if count else NO_DRAFT] * len(reqs)
        return Proposal(reqs, self.offered, 1 + count, plan=self.plan)

    def widen(self, width, is_timing):
        self.is_timing = is_timing
        return Proposal(self.reqs, self.offered, width, plan=self.plan)


@pytest.fixture
def run_round():
    barrier, given = threading.Barrier(2, timeout=30), []

    def all_reduce(values, operation, group):
        given.append(values.clone())
        barrier.wait()
        both = torch.stack(given[-2:])
        values.copy_(both.sum(0) if operation == torch.distributed.ReduceOp.SUM else both.amax(0))
        barrier.wait()

    groups = [SimpleNamespace(world_size=size, cpu_group=None) for size in (1, 2)]
    parallel = SimpleNamespace(attn_tp_group=groups[0], tp_group=groups[1])
    with mock.patch.object(lockstep, "get_parallel", return_value=parallel):
        ranks = lockstep.Lockstep(), lockstep.Lockstep()

    def run(*roles):
        return together(
            lambda each: each[0].candidates(each[1], each[1].reqs, 8), zip(ranks, roles, strict=True)
        )

    with mock.patch.object(torch.distributed, "all_reduce", all_reduce):
        yield run


@pytest.mark.parametrize(
    ("first", "second", "width"),
    [
        (Role(2, 3), Role(0, 0), 4),
        (Role(2, 3), Role(5, 1), 4),
        (Role(2, 3), Role(2, 0, wants_drafts=False), 4),
        (Role(2, 3), Role(3, 0, wants_drafts=False), 1),
        (Role(1, 2, wants_drafts=False), Role(3, 0, wants_drafts=False), 3),  # from lookup
        (Role(9, 3), Role(1, 3, has_room=False), 1),
    ],
)
def test_all_groups_run_one_width(run_round, first, second, width):
    shapes = [candidates.shape for candidates in run_round(first, second)]
    assert shapes == [(1, len(role.reqs), width) for role in (first, second)]


def test_a_group_that_would_time_a_plain_step_gets_one_from_all(run_round):
    first, second = Role(1, 3), Role(1, 3)
    first.times_plain_step = True
    assert [run_round(first, second)[1].shape[2] for _ in range(3)] == [4, 1, 4]
