"""A target and a drafter, each on a card of its own, at a data sheet's costs or at measured ones."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.costs import PAIRS
from benchmarks.simulation.data_sheet import CARDS, H200, Model
from benchmarks.simulation.loads import Load
from benchmarks.simulation.measured import COSTS_VERSION, Measured
from spectre.sim.machine import GPU_WIDTHS, GRAPH_BATCHES, HOST_TIME, Machine, compact


@dataclass(frozen=True)
class Cards:
    name: str
    pair: str
    target: Model | Measured
    drafter: Model | Measured
    # If the small model were on the target's card instead: its costs, and the tokens that both could cache
    guest: Model | Measured
    shared_kv_tokens: int
    tree_seconds: float  # always the data sheet's

    @classmethod
    def load(
        cls, card: str | None, pair: str | None, costs: Path | None = None, contexts: Iterable[int] = ()
    ) -> Cards:
        """By the `card`'s data sheet, or by measured `costs`, which must reach all the `contexts`."""
        document: dict[str, Any] = _read_costs(costs, pair, contexts) if costs else {"pair": pair}
        sheet = CARDS[card] if card else H200
        large, small = (Model.of(config, sheet) for config in PAIRS[document["pair"]])
        target, guest = (
            (Measured(document["target"]), Measured(document["draft"])) if costs else (large, small)
        )
        drafter = guest if costs else replace(small, card=replace(sheet, ranks=1))
        shared = (target.kv_tokens * large.kv_bytes - small.weight_bytes) // (large.kv_bytes + small.kv_bytes)
        return cls(
            costs.stem if costs else str(card),
            document["pair"],
            target,
            drafter,
            guest,
            shared,
            large.tree_seconds,
        )

    def for_load(self, load: Load) -> Cards:
        return Cards.load(load.card, self.pair) if load.card else self

    def machine_at(self, context: float, is_padded: bool = False) -> Machine:
        padded = Machine(
            verify=lambda batch, width: self.target.forward(batch, width, context),
            step=lambda rows: self.drafter.forward(rows, 1, context),
            prefill=lambda tokens: self.drafter.prefill(tokens, context),
            widths=GPU_WIDTHS,
            interruptible=False,
            host=HOST_TIME,
            trees=_trees_at,
            tree_seconds=self.tree_seconds,
        )
        return padded if is_padded else compact(padded)


def _trees_at(batch: int) -> tuple[int, ...]:
    """The widths that a server captures graphs for."""
    padded = next((size for size in GRAPH_BATCHES if size >= batch), batch)
    return tuple(width for width in (16, 32, 64) if padded * width <= 128)


def _read_costs(path: Path, pair: str | None, contexts: Iterable[int]) -> dict[str, Any]:
    document = json.loads(path.read_text())
    if document.get("format_version") != COSTS_VERSION or "target" not in document:
        raise ValueError(f"{path} does not hold costs of format version {COSTS_VERSION}")
    if pair not in (None, document["pair"]):
        raise ValueError(f"{path} holds the costs of another pair; give --pair {document['pair']}")
    known = sorted({cell["context"] for cell in document["target"]["forwards"]})
    for context in contexts:
        if not known[0] <= context <= known[-1]:
            raise ValueError(f"{path} has no context of {context}; choose one of {known}, or one in between")
    return document
