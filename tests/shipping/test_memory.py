"""Each shipped configuration leaves room for KV on the card that it is meant for."""

from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from spectre.settings import Settings
from tests.shipping.test_deployment import pod

CONFIGS = Path(__file__).parents[2] / "configs"
GIB = 2**30


class Card(NamedTuple):
    memory: float
    # What SGLang keeps for activations and graphs on a card of this size, with a target's wider graphs
    reserve: float


L4, H100, H200 = Card(22.4 * GIB, 6 * GIB), Card(79.6 * GIB, 16 * GIB), Card(140.4 * GIB, 17 * GIB)


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int  # of all experts together
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    weight_bytes: int = 2

    def kv_tokens(self, card, ranks=1):
        layer = self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate)
        weights = self.layers * layer * self.weight_bytes + 2 * 2 * self.hidden * self.vocabulary
        # Ranks split the KV heads, but each holds at least one.
        per_token = 2 * 2 * self.layers * max(self.kv_heads // ranks, 1) * self.head_dim
        return int((card.memory - card.reserve - weights / ranks) / per_token)


_QWEN3_32B = Shape(64, 5120, 25600, 64, 8, 128, 151936, 40960)
SHAPES = {
    "Qwen/Qwen3-0.6B": Shape(28, 1024, 3072, 16, 8, 128, 151936, 40960),
    "Qwen/Qwen3-32B": _QWEN3_32B,
    "Qwen/Qwen3-32B-FP8": _QWEN3_32B._replace(weight_bytes=1),
    "Qwen/Qwen3-235B-A22B": Shape(94, 4096, 128 * 1536, 64, 4, 128, 151936, 40960),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": Shape(28, 1536, 8960, 12, 2, 128, 151936, 131072),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B": Shape(64, 5120, 27648, 40, 8, 128, 152064, 131072),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(30, 576, 1536, 9, 3, 64, 49152, 8192),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Shape(24, 2048, 8192, 32, 32, 64, 49152, 8192),
}
# A pair -> the smallest card that its target and its drafter are meant for
CARDS = {
    "kubernetes": (H100, L4),
    "qwen3-235b": (H200, H200),
    "qwen3-32b": (H200, H200),
    "r1-distill-32b": (H200, H200),
    "smollm2": (L4, L4),
}
PAIRS = ["kubernetes", *sorted({path.stem.rpartition("-")[0] for path in CONFIGS.glob("*-[dt]*t.yaml")})]


def flags_of(pair, role):
    if pair != "kubernetes":
        return yaml.safe_load((CONFIGS / f"{pair}-{role}.yaml").read_text())
    (container,) = pod({"draft": "drafter"}.get(role, role))["spec"]["containers"]
    flags = dict(word[2:].split("=") for word in container["args"] if "=" in word)
    assert container["resources"]["limits"]["nvidia.com/gpu"] == int(flags.get("tp-size", 1))
    return flags


@pytest.mark.parametrize("pair", PAIRS)
def test_a_target_holds_its_longest_prompt_and_a_batch_and_its_drafter_lends_as_long_a_one(pair):
    target, draft = (flags_of(pair, role) for role in ("target", "draft"))
    large, small = (SHAPES[flags["model-path"]] for flags in (target, draft))
    held = large.kv_tokens(CARDS[pair][0], int(target.get("tp-size", 1)))
    assert held >= max(large.context, 1024 * int(target.get("max-running-requests", 64)))
    lent = small.kv_tokens(CARDS[pair][1]) * float(draft.get("spectre-kv-share", Settings.kv_share))
    assert lent >= large.context


def test_the_sum_finds_an_h100_too_small_for_32b_weights_in_bfloat16():
    assert 5_000 < _QWEN3_32B.kv_tokens(H100) < 15_000


def test_no_target_fixes_a_mode_at_tp8_where_a_full_batch_would_be_slower_than_plain():
    targets = [flags_of(pair, "target") for pair in PAIRS]
    assert {flags.get("spectre-mode", "auto") for flags in targets if flags.get("tp-size") == 8} == {"auto"}
