"""A target compares its verifies with its plain decoding before it serves, and switches off what differs.

Nobody can test every card, kernel and model together, and a wrong verify gives wrong text with no error.
"""

from __future__ import annotations

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch

from spectre.host import DynamicGradMode, get_parallel
from spectre.plugin.target.probes import NoRoomError, Probes, Row, Step

logger = logging.getLogger(__name__)

PASSED, SKIPPED = "passed", "skipped"
# An error is the distance between two rows of logits, as a share of their spread.
_NOISE_MARGIN = 4.0
_GROSS_ERROR = 0.5  # No rounding explains it, even if plain batches are as far apart.
_KINDS = 3  # of drafts: all right, half right, and none
_TREE_DEPTH = 6
_PLAIN = Step(1, (0,) * _KINDS, (0,) * _KINDS)


def check_verifies(scheduler: Any, tokenizer: Any) -> str:
    """On every rank. Returns the status's `self_check`."""
    widths, began = scheduler.draft_worker.widths, time.monotonic()
    verifies = widths.usable[1:]
    scripts = script(verifies), script(verifies[-1:]), script([widths.trees.widest or 1], is_tree=True)
    reply_tokens = max(map(_tokens_in, scripts))
    probes = Probes(scheduler, tokenizer, reply_tokens)
    if not probes.count:
        logger.warning("SPECTRE skipped its self-check: the context or the KV pool is too small for it")
        return SKIPPED
    failed = []
    with DynamicGradMode():
        comparison = _Comparison(probes, reply_tokens, scheduler.model_config.dtype)
        if widths.is_ragged and not comparison.passes("the compact layout", script(verifies)):
            failed.append("the compact layout")
            widths.pad()
        for width in () if widths.is_ragged else widths.usable[1:]:
            if not comparison.passes(f"width {width}", script([width])):
                failed.append(f"width {width}")
                widths.failed.add(width)
        failed += _check_trees(comparison, widths)
    if not failed:
        logger.info("SPECTRE self-check passed in %.1f s", time.monotonic() - began)
        return PASSED
    outcome = f"failed, so switched off {', '.join(failed)}" + (" and all drafts" * (widths.usable == [1]))
    logger.error("SPECTRE self-check %s", outcome)
    return outcome


def _check_trees(comparison: _Comparison, widths: Any) -> list[str]:
    """Widest first, since that one decides how many slots they all take. Ragged ones share all their code."""
    room, failed = widths.trees, []
    if widths.usable == [1]:
        room.drop("no chain passed the self-check")
    for width, batch in reversed(room.largest_batches.items()):
        name = "trees" if widths.has_ragged_trees else f"trees of width {width}"
        try:
            passes = comparison.passes(name, script([width], is_tree=True), batch)
        except NoRoomError:
            room.drop("the context or the KV pool is too small", width)
            continue
        if not passes:
            failed.append(name)
            room.drop("they failed the self-check", None if widths.has_ragged_trees else width)
        if widths.has_ragged_trees:
            break
    return failed


def script(widths: Sequence[int], is_tree: bool = False) -> list[Step]:
    """Each request has each kind of drafts in turn. Both a verify and a plain step come after a rollback."""
    steps = []
    for index in range(max(len(widths), _KINDS)):
        drafts = widths[index % len(widths)] - 1
        kinds = (drafts, 0), (drafts // 2, drafts - drafts // 2), (0, 0)
        if is_tree:
            deep = min(drafts // 2, _TREE_DEPTH)
            kinds = (deep, drafts - deep), (deep // 2, drafts // 2), (0, 0)
        right, wrong = zip(*(kinds[(index + request) % _KINDS] for request in range(_KINDS)), strict=True)
        steps.append(Step(drafts + 1, right, wrong, is_tree))
    return [*steps[:2], _PLAIN, *steps[2:], _PLAIN]


def error_of(rows: list[Row], expected: dict[tuple[int, int], torch.Tensor]) -> float:
    """The worst median among the rows of a request, of a round, or at the end of a full chain.

    Rounding can send one token to another expert, and so a single row proves nothing.
    """
    groups = defaultdict(list)
    for row in rows:
        error = _distance(row.logits, expected[row.request, row.position])
        for group in (("request", row.request), ("step", row.step), ("end", row.is_last_of_width)):
            groups[group].append(error)
    return max(map(median, groups.values()))


class _Comparison:
    def __init__(self, probes: Probes, tokens: int, dtype: torch.dtype) -> None:
        self._probes = probes
        self._expected = {(row.request, row.position): row.logits for row in probes.run([_PLAIN] * tokens)}
        # Two batches may run the very same kernels, so the second also gets more of its KV from a prefill.
        noise = error_of(probes.run([_PLAIN] * (tokens // 2), prefilled=tokens // 2), self._expected)
        self._limit = min(max(_NOISE_MARGIN * noise, torch.finfo(dtype).eps ** 0.5 / 2), _GROSS_ERROR)

    def passes(self, name: str, steps: Sequence[Step], batch: int | None = None) -> bool:
        try:
            error = error_of(self._probes.run(steps, most=batch), self._expected)
        except NoRoomError:
            raise
        except Exception:
            logger.exception("SPECTRE self-check could not run %s", name)
            error = math.inf
        # The ranks must switch off the same, or they would replay different graphs.
        worst = torch.tensor(error)
        if (group := get_parallel().tp_group).world_size > 1:
            torch.distributed.all_reduce(worst, torch.distributed.ReduceOp.MAX, group.cpu_group)
        logger.info("SPECTRE self-check of %s: error %.2g, limit %.2g", name, worst, self._limit)
        return bool(worst <= self._limit)


def _tokens_in(steps: list[Step]) -> int:
    return max(sum(1 + step.right[request] for step in steps) for request in range(_KINDS))


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Some models mask a part of their vocabulary."""
    possible = ~expected.isneginf()
    logits, expected = logits[possible], expected[possible]
    error = (logits - expected).std() / expected.std().clamp(min=torch.finfo().tiny)
    return float(error.nan_to_num(math.inf))
