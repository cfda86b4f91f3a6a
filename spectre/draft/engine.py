"""What the drafter's policy needs of a model server."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from spectre.draft import tuning
from spectre.link.protocol import Sampling


class Limits(NamedTuple):
    sequences: int
    tokens: int  # slots, of sequences, branches and idle blocks together
    length: int  # of one sequence
    step_rows: int  # in one draft step
    chunk: int = tuning.LARGEST_CHUNK  # tokens in one prefill
    block: int = tuning.BLOCK_TOKENS  # slots are taken, and shared, this many at a time
    page: int = 1  # slots in a page of the engine's KV
    is_recurrent: bool = False
    can_branch: bool = True  # The engine can copy KV.


class Guide(NamedTuple):
    """What each of the model's tokens is to a target with another tokenizer, as in a `Translation`."""

    heads: np.ndarray
    target_ids: np.ndarray


class Guided(Sampling, frozen=True):
    """A sampling in the drafter's positions, whose drafts keep to the tokens of that guide."""

    guide: int = 0


class Step(NamedTuple):
    """For each row of a step, its top tokens and their probabilities."""

    tokens: list[list[int]]
    probabilities: np.ndarray
    seconds: float  # on the device, for this step alone


class Feeds(NamedTuple):
    """The inputs of a step. A row may appear several times, at consecutive positions."""

    rows: list[int]
    positions: list[int]
    tokens: list[int]  # or `stand_ins`
    # (a row of the branches', its sequence's row, its position, the cells that hold its last positions)
    forks: list[tuple[int, int, int, tuple[int, ...]]]


Chunk = tuple[int, int, list[int]]  # (row, start, tokens)


def stand_ins(place: int, top: int) -> range:
    """For the top tokens of that row of the step before, which the host has not read yet."""
    return range(~(place * tuning.TOP_TOKENS), ~(place * tuning.TOP_TOKENS + top), -1)


def own_slots(page: int) -> int:
    """Of each of the branches' rows. With pages, a node's KV must be copied into whole ones for a step."""
    return 0 if page == 1 else -(-(page - 1 + tuning.LONGEST_BRANCH) // page) * page


class Timing(NamedTuple):
    """One of the server's own batches."""

    prompt_tokens: int  # 0 for a decode
    rows: int  # of ours, that were mixed in
    seconds: float


class Pool(Protocol):
    """A sequence's KV lives in a row: first the blocks that it shares, then slots of its own.

    Allocation returns None or False when memory is short.
    """

    def spare_rows(self) -> int: ...

    def spare_slots(self) -> int:
        """Those to be had at no cost to the server's own users, not even to their prefix cache."""

    def open_row(self) -> int | None: ...

    def set_sampling(self, row: int, sampling: Sampling) -> None:
        """It applies to the row's drafts, until that is freed."""

    def set_guide(self, number: int, guide: Guide | None) -> None:
        """Keeps it for the samplings that name it, or with None forgets it."""

    def grow_row(self, row: int, length: int) -> bool:
        """Gives the row slots for `length` tokens."""

    def free_rows(self, rows: list[int]) -> None: ...

    def grow_branches(self, rows: int, cells: int) -> list[int] | None:
        """Adds so many cells, which are numbered from 0, and returns so many more rows for forks."""

    def free_branches(self) -> None: ...

    def copy_cells(self, moves: list[tuple[int, int, int]]) -> None:
        """For each (row, position, cell), gives that position the cell's KV."""

    def make_blocks(self, row: int, count: int) -> list[int]:
        """Turns the first of the row's own slots into `count` blocks, which outlive it."""

    def share_blocks(self, row: int, blocks: list[int]) -> None:
        """Puts these after the row's blocks, and frees any slots of its own that they replace."""

    def free_blocks(self, blocks: list[int]) -> None:
        """No row has them any more."""

    def batch(self) -> AbstractContextManager[None]:
        """No copy or forward runs inside, so slots need to change hands only at its end."""


class RecurrentPool(Pool, Protocol):
    def roll_back_row(self, row: int, length: int, settled: int) -> int:
        """The most tokens, up to `length`, that the row has a state for. None below `settled` will change."""


class Engine(Protocol):
    @property
    def pool(self) -> Pool: ...

    @property
    def lag(self) -> int:
        """1 if the device has a queue, so that a step can be chosen while the one before it runs."""

    def launch(self, feeds: Feeds, top: int) -> None:
        """Starts a step, and waits for nothing."""

    def read(self) -> Step:
        """Waits for the oldest step that has not been read."""

    def abandon(self) -> None:
        """Forgets those."""

    def prefill(self, chunks: list[Chunk]) -> float:
        """Computes their KV, and returns the seconds that took on the device."""


class Mixer(Protocol):
    """The server's own decode batches, each of which can take one of our steps into its forward."""

    spare_tokens: int  # that such a batch leaves for us, or 0 if it can take none
    decodes: bool  # whether a request is decoding, so that such a batch can come next
    prefills: bool  # whether a request waits for its prefill
    is_mid_prompt: bool  # whether such a prefill is taking several batches

    @property
    def is_waiting(self) -> bool:
        """Whether no batch has taken the step yet."""

    def take_timings(self) -> list[Timing]:
        """Of the batches that have ended since the last call."""

    def limit_prefill(self, tokens: int) -> None:
        """The next batch takes about this many prompt tokens at most. 0 leaves it to the server."""

    def add_step(self, feeds: Feeds, top: int, chunks: list[Chunk]) -> None:
        """For the next such batch to launch, and the engine to `read`. It also computes `chunks`."""

    def run_alone(self) -> None:
        """Launches the waiting step in a forward of its own."""

    def abandon(self) -> None:
        """Forgets it, if there is one."""
