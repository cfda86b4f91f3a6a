"""A drafter's ranks without processes."""

import queue
import threading
from types import SimpleNamespace

from spectre.plugin.draft.ranks import Ranks


def one_rank():
    return Ranks(SimpleNamespace(world_size=1, rank_in_group=0))


class _ThreadRank(Ranks):
    def __init__(self, rank, messages, barrier, patience):
        super().__init__(SimpleNamespace(world_size=2, rank_in_group=rank))
        self._messages, self._barrier, self._patience = messages, barrier.wait, patience

    def _broadcast(self, message):
        return self._messages.put(message) if self.leads else self._messages.get(timeout=self._patience)


def two_ranks(patience=10):
    """Each is for a thread of its own."""
    messages, barrier = queue.Queue(), threading.Barrier(2, timeout=patience)
    return [_ThreadRank(rank, messages, barrier, patience) for rank in range(2)]
