"""Planned attention against a reference that handles one query and one head at a time."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre.cpu import attention_plan
from spectre.cpu.attention import attend
from spectre.cpu.attention_plan import Row, plan_attention

POOL, KV_HEADS, DIM, SCALE = 4096, 2, 8, 0.4


def make_rows(*sequences):
    rows, first = [], 0
    for slots, queries in sequences:
        rows.append(Row(np.array(slots, np.int32), first, queries))
        first += queries
    return rows


def plan(rows, heads_per_kv=2, window=None, key_bytes=KV_HEADS * DIM * 4):
    return plan_attention(
        rows, heads_per_kv=heads_per_kv, key_bytes=key_bytes, dtype=torch.float32, window=window
    )


def assert_matches_reference(rows, heads_per_kv=2, window=None, has_sinks=False, **options):
    random = np.random.default_rng(0)
    keys, values = random.standard_normal((2, POOL, KV_HEADS, DIM), np.float32)
    heads = KV_HEADS * heads_per_kv
    # A slice of a wider array, as a fused projection gives.
    fused = random.standard_normal((sum(row.queries for row in rows), heads + 3, DIM), np.float32)
    queries = fused[:, :heads]
    sinks = 3 * random.standard_normal(heads, np.float32) if has_sinks else np.full(heads, -np.inf)
    expected = np.empty_like(queries)
    for row in rows:
        for offset in range(row.queries):
            end = len(row.slots) - row.queries + offset + 1
            seen = row.slots[0 if window is None else max(0, end - 1 - window) : end]
            for head in range(heads):
                token, kv_head = row.first_token + offset, head // heads_per_kv
                weights = np.exp(keys[seen, kv_head] @ queries[token, head] * SCALE)
                expected[token, head] = (
                    weights @ values[seen, kv_head] / (weights.sum() + np.exp(sinks[head]))
                )
    blocks = plan(rows, heads_per_kv, window, **options)
    actual = attend(
        blocks,
        *map(torch.from_numpy, (queries, keys, values)),
        SCALE,
        torch.from_numpy(sinks) if has_sinks else None,
    )
    np.testing.assert_allclose(actual, expected.reshape(len(queries), -1), atol=1e-5)


SCATTERED = np.random.default_rng(1).permutation(POOL).tolist()
CATCH_UP = [(SCATTERED[: 200 + step], 1) for step in range(5)]
BRANCHES = [(SCATTERED[: 200 + i % 4] + SCATTERED[300 + 3 * i : 303 + 3 * i], 1) for i in range(16)]
PAGES = [slot for page in (9, 2, 30, 3) for slot in range(16 * page, 16 * page + 16)]
CASES = {
    "first token": [([7], 1)],
    "prefill": [(range(5, 105), 100)],
    "prefill in descending slots": [(range(105, 5, -1), 100)],
    "chunk after a cached prefix": [(SCATTERED[:150], 80)],
    "long and short prefills": [(SCATTERED[:9], 9), (range(100, 190), 90), (SCATTERED[:30], 3)],
    "decode": [(range(5, 50), 1)],
    "decode with gaps": [([slot for slot in range(5, 90) if slot % 7], 1)],
    "decode of 128": [(SCATTERED[30 * i : 30 * i + 1 + i % 29], 1) for i in range(128)],
    "verify": [(SCATTERED[:70], 4), (range(200, 204), 4), (SCATTERED[100:400], 4)],
    "verify over pages": [(PAGES[:55], 16)],
    "catch-up": CATCH_UP,
    "branches around another sequence": [*BRANCHES[:8], (SCATTERED[900:990], 1), *BRANCHES[8:]],
}


@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (6, False), (None, True), (6, True)])
@pytest.mark.parametrize("heads_per_kv", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_matches_reference(case, heads_per_kv, window, has_sinks):
    assert_matches_reference(make_rows(*CASES[case]), heads_per_kv, window, has_sinks)


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_context_read_in_spans_matches_reference(case, has_sinks, monkeypatch):
    monkeypatch.setattr(attention_plan, "SPAN", 16)
    assert_matches_reference(make_rows(*CASES[case]), 3, has_sinks=has_sinks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spans_agree_with_one_pass_in_each_type_and_with_narrower_values(dtype, monkeypatch):
    generator, rows = torch.Generator().manual_seed(0), make_rows((SCATTERED[:3000], 4))
    shapes = (4, 4, DIM), (POOL, KV_HEADS, DIM), (POOL, KV_HEADS, DIM // 2)
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    outputs = []
    for span in (POOL, 16):
        monkeypatch.setattr(attention_plan, "SPAN", span)
        outputs.append(attend(plan_attention(rows, heads_per_kv=2, key_bytes=1, dtype=dtype), *tensors, 2.0))
    torch.testing.assert_close(*outputs, rtol=0, atol=max(2 * torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize("step", [1, 1.1, 3], ids=["contiguous", "with gaps", "scattered"])
@pytest.mark.parametrize(("branches", "queries"), [(1, 1), (1, 8), (8, 1), (1, 256)])
def test_no_copy_or_mask_grows_with_the_context(step, branches, queries):
    slots = (np.arange(68_000) * step).astype(int)
    rows = make_rows(*((np.append(slots, 300_000 + branch), queries) for branch in range(branches)))
    (block,) = plan(rows)
    for part in (block, *block.spans):
        assert isinstance(part.slots, slice) or len(part.slots) <= attention_plan.SPAN
        assert part.mask is None or part.mask.numel() <= 1.5 * attention_plan.SPAN


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 90), st.integers(1, 80), st.integers(1, 80)), min_size=1, max_size=8),
    st.sampled_from([SCATTERED, list(range(POOL))]),
    st.sampled_from([64, 8192, 1 << 20]),
    st.sampled_from([24, attention_plan.SPAN]),
)
def test_any_mix_of_shared_prefixes_matches_reference(shapes, slots, key_bytes, span):
    sequences, free = [], 90
    for shared, own, queries in shapes:
        sequences.append((slots[:shared] + slots[free : free + own], min(queries, own)))
        free += own
    with mock.patch.object(attention_plan, "SPAN", span):
        assert_matches_reference(make_rows(*sequences), key_bytes=key_bytes)


@pytest.mark.parametrize("sequences", [CATCH_UP, BRANCHES])
def test_a_shared_prefix_is_read_once(sequences):
    (block,) = plan(make_rows(*sequences))
    assert sorted(block.slots.tolist()) == sorted({slot for slots, _ in sequences for slot in slots})


def test_a_shared_system_prompt_does_not_make_rows_read_each_other():
    rows = make_rows(*((SCATTERED[:20] + SCATTERED[100 * i : 100 * i + 100], 1) for i in range(1, 17)))
    (block,) = plan(rows)
    assert (block.stack, block.queries, block.mask) == (16, 1, None)


def test_contiguous_slots_are_read_in_place():
    (block,) = plan(make_rows((range(5, 50), 4)))
    assert block.slots == slice(5, 50)
