"""Tensor parallelism for a drafter. Rank 0 decides, and the others repeat its calls on their own shards."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spectre.plugin.draft.rows import DraftRows

# Queries, and what serves the choice of tokens
_RANK_0_ONLY = ("spare_rows", "spare_slots", "set_sampling", "set_guide", "read")
_FORWARDS = ("launch", "prefill", "run_alone")  # No rank gets through one without the others.
_CHECKED = "pool"  # Every rank must give the same rows, or a draft could overwrite a user's KV.
_PATIENCE = timedelta(seconds=60)  # for the others to reach a call that failed here


class OutOfStep(RuntimeError):
    """The ranks' forwards or pools no longer match, so the server must stop before it answers wrongly."""


class Ranks:
    """Calls wait on rank 0 until a forward or the end of a hook, so each of those costs one broadcast."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._is_alone, self.leads = group.world_size == 1, group.rank_in_group == 0
        self._parts: dict[str, Any] = {}
        # Pickled at once, since the policy goes on changing its lists: (part, call, result if it is checked)
        self._calls: list[tuple[str, bytes, bytes | None]] = []
        self._fault: Exception | None = None  # Kept, since the containment of errors swallows it.

    def share(self, name: str, part: Any, **members: Any) -> Any:
        """Returns what rank 0 must use in place of the part. `members` replace the part's own."""
        self._parts[name] = part
        return part if self._is_alone else _Mirror(self, name, part, members)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """For a block that every rank runs. When it ends, all have made the calls that rank 0 made in it."""
        try:
            yield
        finally:
            if not self._is_alone:
                self._check()
                if self.leads:
                    self._send(has_more=False)
                else:
                    self._follow()

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block can be contained only if every rank has it."""
        try:
            yield
        except Exception as error:
            if not self._is_alone:
                self._check()
                self._meet(error)
            raise

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """A forward that breaks off leaves the ranks at different exchanges."""
        self._check()
        try:
            yield
        except Exception as error:
            self._fault = None if self._is_alone else error
            raise

    def hand_out(self, tensor: torch.Tensor) -> None:
        """Gives every rank's tensor the values of rank 0's, on the device."""
        if not self._is_alone:
            self._group.broadcast(tensor, src=0)

    def call(self, name: str, method: str, *args: Any, **kwargs: Any) -> Any:
        self._check()
        call, function = pickle.dumps((method, args, kwargs)), getattr(self._parts[name], method)
        self._calls.append((name, call, None))
        if method in _FORWARDS:
            self._send(has_more=True)
        with self.failing_together():
            result = function(*args, **kwargs)
        if name == _CHECKED:
            self._calls[-1] = name, call, pickle.dumps(result)
        return result

    def _follow(self) -> None:
        has_more = True
        while has_more:
            calls, has_more = self._broadcast(None)
            for name, call, expected in calls:
                method, args, kwargs = pickle.loads(call)
                with contextlib.suppress(Exception), self.failing_together():  # Rank 0 reports it.
                    result = getattr(self._parts[name], method)(*args, **kwargs)
                    if expected is not None and result != pickle.loads(expected):
                        self._fault = ValueError(f"{method} gave another result than on rank 0")
                self._check()

    def _send(self, has_more: bool) -> None:
        calls, self._calls = self._calls, []
        self._broadcast((calls, has_more))

    def _meet(self, error: Exception) -> None:
        if self._calls:
            self._send(has_more=True)
        try:
            self._barrier()
        except RuntimeError:
            self._fault = error

    def _check(self) -> None:
        if self._fault is not None:
            raise OutOfStep("SPECTRE: the drafter's ranks are out of step; start it again") from self._fault

    def _broadcast(self, message: Any) -> Any:
        # Not SGLang's message queue, which publishes to any subscriber: these calls hold prompts.
        box = [message]
        dist.broadcast_object_list(box, self._group.ranks[0], self._group.cpu_group)
        return box[0]

    def _barrier(self) -> None:
        dist.barrier(self._group.cpu_group, async_op=True).wait(_PATIENCE)


class _Mirror:
    def __init__(self, ranks: Ranks, name: str, part: Any, members: dict[str, Any]) -> None:
        self._ranks, self._name, self._part = ranks, name, part
        vars(self).update(members)

    def __getattr__(self, member: str) -> Any:
        value = getattr(self._part, member)
        if member in _RANK_0_ONLY or not callable(value):
            return value
        return functools.partial(self._ranks.call, self._name, member)

    batch = DraftRows.batch  # A block is no call, but its two ends are.
