"""Turns a batch's slot tables into a few dense attention problems, once per forward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.integer]

# Rows that differ in at most this many final slots read their common prefix once.
_BRANCH_DEPTH = 32
# Beyond this many queries, arithmetic outweighs reading the keys, and sharing them gains nothing.
_FEW_QUERIES = 64
# Small problems are stacked into one call for as long as their gathered keys stay in cache.
_STACK_BYTES = 1 << 20
# A longer context is read in spans of at most this many keys, so that no copy or mask grows with it.
SPAN = 8192


@dataclass(frozen=True)
class Row:
    """A sequence's KV slots in order. Its last `queries` tokens are in the batch from `first_token` on."""

    slots: Indices
    first_token: int
    queries: int
    # In a tree, which of those tokens each of them sees. It has no window.
    ancestors: NDArray[np.bool_] | None = None


@dataclass(frozen=True)
class Block:
    """`stack` equally shaped problems that are solved in one call."""

    tokens: slice | torch.Tensor
    slots: slice | torch.Tensor
    stack: int
    queries: int
    # Whether the query heads that share a KV head are laid out as further queries.
    folded: bool
    mask: torch.Tensor | None
    causal: bool = False
    # The same queries over the earlier parts of a long context, which all of them see
    spans: tuple["Block", ...] = ()


@dataclass(frozen=True)
class _Problem:
    tokens: Indices
    slots: Indices
    visible: NDArray[np.bool_]


def plan_attention(
    rows: Sequence[Row], *, heads_per_kv: int, key_bytes: int, dtype: torch.dtype, window: int | None = None
) -> list[Block]:
    """Cover every query once. `window` is how many earlier tokens a query sees; None means all."""
    prefills = [[row] for row in rows if row.queries > _FEW_QUERIES]
    blocks, problems = [], []
    for family in prefills + _families([row for row in rows if row.queries <= _FEW_QUERIES]):
        first = family[0]
        past = _common_past(family) if window is None and len(first.slots) > SPAN else 0
        if past:
            family = [replace(row, slots=row.slots[past:]) for row in family]
        if first.queries > _FEW_QUERIES:
            block = _prefill_block(family[0], dtype, window)
        elif past:
            block = _stacked_block([_merge(family, window)], heads_per_kv, dtype)
        else:
            problems.append(_merge(family, window))
            continue
        spans = (_span(block, first.slots[at : min(at + SPAN, past)], dtype) for at in range(0, past, SPAN))
        blocks.append(replace(block, spans=tuple(spans)))
    return [*blocks, *(_stacked_block(stack, heads_per_kv, dtype) for stack in _stacks(problems, key_bytes))]


def _common_past(family: list[Row]) -> int:
    """How many slots all the rows begin with, before any of their queries."""
    length = min(len(row.slots) - row.queries for row in family)
    for row in family[1:]:
        (differences,) = np.nonzero(row.slots[:length] != family[0].slots[:length])
        length = int(differences[0]) if len(differences) else length
    return length


def _span(block: Block, slots: Indices, dtype: torch.dtype) -> Block:
    """Its queries all see the same keys, so one row of a mask serves them."""
    problem = _fill_gaps(_Problem(np.arange(1), np.sort(slots), np.ones((1, len(slots)), np.bool_)))
    mask = None if problem.visible.all() else _additive(problem.visible, dtype)
    return replace(block, slots=_selector(problem.slots), folded=True, mask=mask, causal=False)


def _families(rows: Sequence[Row]) -> list[list[Row]]:
    """Group the rows that branch off one prefix near their ends. Any grouping is correct."""
    families: list[list[Row]] = []
    family_of_slot: dict[int, list[Row]] = {}
    for row in rows:
        family = family_of_slot.get(int(row.slots[-_BRANCH_DEPTH:][0]))
        if family is None or (len(family) + 1) * row.queries > _FEW_QUERIES:
            family = []
            families.append(family)
            family_of_slot.update(dict.fromkeys(row.slots[-2 * _BRANCH_DEPTH :].tolist(), family))
        family.append(row)
    return families


def _visible(row: Row, window: int | None) -> NDArray[np.bool_]:
    keys = np.arange(len(row.slots))
    queries = keys[-row.queries :, None]
    visible = keys <= queries if window is None else (keys <= queries) & (keys >= queries - window)
    if row.ancestors is not None:
        visible[:, -row.queries :] = row.ancestors
    return visible


def _merge(family: list[Row], window: int | None) -> _Problem:
    """One problem over the union of the rows' slots. Keys carry their position, so order is free."""
    slots = np.unique(np.concatenate([row.slots for row in family]))
    tokens = np.concatenate([np.arange(row.first_token, row.first_token + row.queries) for row in family])
    visible = np.zeros((len(tokens), len(slots)), np.bool_)
    filled = 0
    for row in family:
        visible[filled : filled + row.queries, np.searchsorted(slots, row.slots)] = _visible(row, window)
        filled += row.queries
    return _Problem(tokens, slots, visible)


def _stacks(problems: list[_Problem], key_bytes: int) -> Iterator[list[_Problem]]:
    stack: list[_Problem] = []
    for problem in sorted(problems, key=lambda problem: problem.visible.shape):
        too_large = (len(stack) + 1) * len(problem.slots) * key_bytes > _STACK_BYTES
        if stack and (too_large or len(problem.tokens) != len(stack[0].tokens)):
            yield stack
            stack = []
        stack.append(problem)
    if stack:
        yield stack


def _fill_gaps(problem: _Problem) -> _Problem:
    """Mask a few foreign slots in between, if that lets the keys be read in place instead of copied."""
    first, last = int(problem.slots[0]), int(problem.slots[-1])
    if last - first >= 1.5 * len(problem.slots):
        return problem
    visible = np.zeros((len(problem.tokens), last - first + 1), np.bool_)
    visible[:, problem.slots - first] = problem.visible
    return _Problem(problem.tokens, np.arange(first, last + 1), visible)


def _stacked_block(stack: list[_Problem], heads_per_kv: int, dtype: torch.dtype) -> Block:
    if len(stack) == 1:
        stack = [_fill_gaps(stack[0])]
    queries, keys = stack[-1].visible.shape
    slots = np.empty((len(stack), keys), np.int64)
    visible = np.zeros((len(stack), 1, queries, keys), np.bool_)
    for index, problem in enumerate(stack):
        length = len(problem.slots)
        slots[index, :length], slots[index, length:] = problem.slots, problem.slots[0]
        visible[index, 0, :, :length] = problem.visible
    return Block(
        tokens=_selector(np.concatenate([problem.tokens for problem in stack])),
        slots=_selector(slots.ravel()),
        stack=len(stack),
        queries=queries,
        folded=True,
        mask=None if visible.all() else _additive(visible.repeat(heads_per_kv, axis=2), dtype),
    )


def _prefill_block(row: Row, dtype: torch.dtype, window: int | None) -> Block:
    causal = row.queries == len(row.slots) and window is None
    return Block(
        tokens=slice(row.first_token, row.first_token + row.queries),
        slots=_selector(row.slots),
        stack=1,
        queries=row.queries,
        folded=False,
        mask=None if causal else _additive(_visible(row, window), dtype),
        causal=causal,
    )


def _selector(indices: Indices) -> slice | torch.Tensor:
    if (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return torch.from_numpy(indices.astype(np.int64))


def _additive(visible: NDArray[np.bool_], dtype: torch.dtype) -> torch.Tensor:
    # Torch would convert a boolean mask again in every layer.
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32("-inf"))).to(dtype)
