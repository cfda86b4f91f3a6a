"""What a forward of a dense bfloat16 model should cost, from its shape and a card's data sheet."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

_BYTES = 2
# These six are rules of thumb. None was measured or fitted.
_BANDWIDTH_REACHED = 0.8
_ARITHMETIC_REACHED = 0.6
_MEMORY_FOR_WEIGHTS_AND_KV = 0.9
_LAYER_SECONDS = 40e-6  # A layer is about ten kernels, however small.
_ALL_REDUCE_SECONDS = 10e-6  # A layer has two, if it is split over cards.
# For a tree FA3 attends a second time, to its rows, and merges the two results: four more kernels a layer.
_TREE_LAYER_SECONDS = 16e-6


@dataclass(frozen=True)
class Card:
    memory: float  # bytes
    bandwidth: float  # bytes a second
    arithmetic: float  # dense bfloat16 operations a second
    ranks: int = 1  # of tensor parallelism, each on such a card


H200 = Card(141e9, 4.8e12, 989e12)
CARDS = {"h100": Card(80e9, 3.35e12, 989e12), "h200": H200, "8xh200": replace(H200, ranks=8)}


@dataclass(frozen=True)
class Model:
    card: Card
    layers: int
    weights: int  # that a forward multiplies by
    embeddings: int
    kv_bytes: int  # a token
    attention: int  # operations for one token to attend to another

    @classmethod
    def of(cls, config: dict[str, Any], card: Card) -> Model:
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        queries, keys = (config[f"num_{of}_heads"] * config["head_dim"] for of in ("attention", "key_value"))
        layer = hidden * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
        table = hidden * config["vocab_size"]
        return cls(
            card, layers, layers * layer + table, table, 2 * layers * keys * _BYTES, 4 * layers * queries
        )

    @property
    def weight_bytes(self) -> int:
        return _BYTES * (self.weights + self.embeddings)

    @property
    def kv_tokens(self) -> int:
        memory = _MEMORY_FOR_WEIGHTS_AND_KV * self.card.memory * self.card.ranks
        return int((memory - self.weight_bytes) / self.kv_bytes)

    @property
    def tree_seconds(self) -> float:
        """That a verify of trees takes beyond its rows."""
        return self.layers * _TREE_LAYER_SECONDS

    def forward(self, sequences: int, width: float, context: float) -> float:
        """Seconds. A wider forward repeats the arithmetic, but reads the weights and the KV only once."""
        tokens = sequences * width
        products = self._bound(_BYTES * self.weights, 2 * self.weights * tokens)
        attention = self._bound(self.kv_bytes * sequences * context, self.attention * tokens * context)
        layer = _LAYER_SECONDS + 2 * _ALL_REDUCE_SECONDS * (self.card.ranks > 1)
        return (products + attention) / self.card.ranks + self.layers * layer

    def prefill(self, tokens: int, prompt: float) -> float:
        """On average, a token attends to half of its prompt."""
        return self.forward(1, tokens, prompt / 2)

    def _bound(self, read: float, operations: float) -> float:
        """By reading or by arithmetic, with a smooth knee."""
        reading = read / (_BANDWIDTH_REACHED * self.card.bandwidth)
        computing = operations / (_ARITHMETIC_REACHED * self.card.arithmetic)
        return (reading**3 + computing**3) ** (1 / 3)
