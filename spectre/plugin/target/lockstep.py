"""How a server's ranks come to run the same round.

The first rank of each attention group has a role, and decides for that group's requests. Under DP attention
there are several groups. They share the experts' layers, so all must run one width, even those that are idle.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from spectre.host import get_parallel
from spectre.plugin.target.trees import NO_DRAFT
from spectre.target.round import Proposal

if TYPE_CHECKING:
    from spectre.plugin.target.role import TargetRole


class Lockstep:
    """All exchanges are on host groups, since the width decides which graph each rank replays."""

    def __init__(self) -> None:
        self.group, self._server = get_parallel().attn_tp_group, get_parallel().tp_group
        self._is_one_group = self.group.world_size == self._server.world_size

    def candidates(self, role: TargetRole | None, reqs: list[Any], most_cells: int) -> np.ndarray:
        """[batch, width] of a place for the last token, the drafts, then padding. Trees add their parents.

        Together those have at most `most_cells` for each request.
        """
        proposal = self._propose(role if reqs else None, reqs)
        width, planes, cells = proposal.width, 1 + proposal.is_tree, _cells_of(proposal)
        if self.group.world_size == 1 or not reqs:
            return np.fromiter(cells, np.int64, len(cells)).reshape(planes, len(reqs), width)
        message = np.zeros(2 + len(reqs) * most_cells, dtype=np.int64)
        message[: 2 + len(cells)] = [planes, len(cells), *cells]
        torch.distributed.broadcast(torch.from_numpy(message), self.group.ranks[0], self.group.cpu_group)
        return message[2 : 2 + message[1]].reshape(message[0], len(reqs), -1)

    def _propose(self, role: TargetRole | None, reqs: list[Any]) -> Proposal:
        if self._is_one_group:
            return Proposal([], []) if role is None else role.before_verify(reqs, role.has_room(reqs))
        if role is None:
            self._combine(ReduceOp.SUM, 0, 0)
            return Proposal([], [], self._combine(ReduceOp.MAX, 1)[0])
        # A wide round costs every group, so drafts must be wanted for at least half of all requests.
        is_against, needs_plain = not role.wants_drafts, not role.has_room(reqs) or role.is_timing
        votes, vetoes = self._combine(ReduceOp.SUM, -len(reqs) if is_against else len(reqs), needs_plain)
        may_draft = not vetoes and (is_against or votes >= 0)  # Those against still probe and look up.
        proposal = role.before_verify(reqs, may_draft)
        (width,) = self._combine(ReduceOp.MAX, proposal.width)
        if width == proposal.width:
            return proposal
        # A plain step that it meant to time must wait for the next round, in which all groups run one.
        return role.widen(width, is_timing=may_draft and proposal.plan.is_plain)

    def _combine(self, operation: Any, *values: int) -> list[int]:
        combined = torch.tensor(values, dtype=torch.int64)
        torch.distributed.all_reduce(combined, operation, self._server.cpu_group)
        return combined.tolist()


def _cells_of(proposal: Proposal) -> list[int]:
    width = proposal.width
    cells = [0, *[NO_DRAFT] * (width - 1)] * len(proposal.drafts)
    for start, draft in zip(range(1, len(cells) + 1, width), proposal.drafts, strict=True):
        if tokens := draft.tokens:
            cells[start : start + len(tokens)] = tokens
    for draft in proposal.drafts if proposal.is_tree else ():
        cells += b"\0" + (draft.parents or bytes(range(len(draft.tokens)))).ljust(width - 1, b"\0")
    return cells
