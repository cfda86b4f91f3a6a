import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spectre.plugin.target.ragged import pack
from spectre.plugin.target.verify import NO_DRAFT

WIDEST = 6


def candidates_of(chains):
    width = 1 + max(map(len, chains))
    return np.array([[0, *chain] + [NO_DRAFT] * (width - 1 - len(chain)) for chain in chains])


def test_no_row_is_padding_when_none_is_spare():
    packing = pack(candidates_of([[7, 8], [], [9]]), spare=0, widest=WIDEST)
    assert packing.tokens.tolist() == [0, 7, 8, 0, 0, 9]
    assert packing.owners.tolist() == [0, 0, 0, 1, 2, 2]
    assert packing.offsets.tolist() == [0, 1, 2, 0, 0, 1]
    assert packing.bounds.tolist() == [0, 3, 4, 6]
    assert packing.spread.tolist() == [0, 1, 2, 3, 3, 3, 4, 5, 5]
    assert packing.drafts.tolist() == [7, 8, -1, -1, -1, -1, 9, -1, -1]


@given(
    st.lists(st.lists(st.integers(0, 99), max_size=WIDEST - 1), min_size=1, max_size=9), st.integers(0, 60)
)
def test_spare_rows_stay_within_each_requests_kv_and_move_no_draft(chains, spare):
    candidates = candidates_of(chains)
    packing = pack(candidates, spare, WIDEST)
    needed = len(chains) + sum(map(len, chains))
    assert len(packing.tokens) == min(needed + spare, len(chains) * WIDEST)
    assert packing.offsets.max() < WIDEST and packing.tokens.min() >= 0
    for request, (chain, rows) in enumerate(
        zip(chains, packing.spread.reshape(candidates.shape), strict=True)
    ):
        real = rows[: len(chain) + 1]
        assert packing.tokens[real[1:]].tolist() == chain
        assert packing.offsets[real].tolist() == list(range(len(real)))
        assert set(packing.owners[rows]) == {request}
