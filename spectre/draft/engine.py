"""What the drafter's policy needs of a model server."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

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


class Step(NamedTuple):
    """For each row of a step: the likeliest token and its chance and, if asked for, the top tokens too."""

    best: list[int]
    chances: list[float]
    top_tokens: list[list[int]]
    top_chances: list[list[float]]
    seconds: float  # on the device, for this step alone


class Feeds(NamedTuple):
    """The inputs of a step. A row may appear several times, at consecutive positions."""

    rows: list[int]
    positions: list[int]
    tokens: list[int]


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
        """They apply to its drafts and its forks', until it is freed."""

    def grow_row(self, row: int, length: int) -> bool:
        """Gives the row slots for `length` tokens."""

    def fork_rows(self, forks: list[tuple[int, int]], own: int) -> list[int] | None:
        """For each (parent, length), a row with that prefix and room for `own` more tokens.

        It shares the prefix's whole pages, and gets a copy of the partial one.
        """

    def free_rows(self, rows: list[int]) -> None:
        """Either all the rows of one `fork_rows`, or sequences' rows. Forks go before their parents."""

    def make_blocks(self, row: int, count: int) -> list[int]:
        """Turns the first of the row's own slots into `count` blocks, which outlive it."""

    def share_blocks(self, row: int, blocks: list[int]) -> None:
        """Puts these after the row's blocks, and frees any slots of its own that they replace."""

    def free_blocks(self, blocks: list[int]) -> None:
        """No row has them any more."""

    def batch(self) -> AbstractContextManager[None]:
        """No fork or forward runs inside, so slots need to change hands only at its end."""


class RecurrentPool(Pool, Protocol):
    def roll_back_row(self, row: int, length: int, settled: int) -> int:
        """The most tokens, up to `length`, that the row has a state for. None below `settled` will change."""


class Engine(Protocol):
    @property
    def pool(self) -> Pool: ...

    def decode(self, feeds: Feeds, top: int, lanes: list[int], goes_on: Callable[[int], bool]) -> list[Step]:
        """Launches a chain of at most MAX_WIDTH steps, and reads nothing on the host until its end.

        The first step runs `feeds`, and only it gives `top` tokens. While `goes_on(steps launched)`, another
        runs the feeds at the indices `lanes`, each one position further with its own last best token.
        """

    def prefill(self, chunks: list[tuple[int, int, list[int]]]) -> float:
        """Computes KV for each (row, start, tokens), and returns the seconds that took on the device."""


class Mixer(Protocol):
    """The server's own decode batches, each of which can take one step of a chain into its forward."""

    spare_tokens: int  # that such a batch leaves for us, or 0 if it can take none
    decodes: bool  # whether a request is decoding, so that such a batch can come next
    prefills: bool  # whether a request waits for its prefill
    is_mid_prompt: bool  # whether such a prefill is taking several batches
    steps_run: int  # of the chain, by such batches

    def take_timings(self) -> list[Timing]:
        """Of the batches that have ended since the last call."""

    def limit_prefill(self, tokens: int) -> None:
        """The next batch takes about this many prompt tokens at most. 0 leaves it to the server."""

    def add_chain(
        self, feeds: Feeds, top: int, lanes: list[int], chunks: list[tuple[int, int, list[int]]]
    ) -> None:
        """Readies a chain like `Engine.decode`'s, unlaunched. Its first step also computes `chunks`."""

    def finish_chain(self) -> list[Step]:
        """Ends the chain and waits for it. If no batch has taken its first step, that runs alone."""

    def abandon(self) -> None:
        """Forgets the chain, if there is one."""
