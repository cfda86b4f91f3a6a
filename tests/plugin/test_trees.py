"""A round's trees against a walk of each node, and the slots that they are given."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from spectre.plugin.target.trees import NO_DRAFT, Trees, move_path, on_the_host
from spectre.plugin.uploads import Uploads


def random_trees(seed):
    """Of few tokens, so that many siblings are equal. One is a chain, and one has no draft."""
    draw = np.random.default_rng(seed)
    width = draw.choice([2, 5, 16, 64])
    candidates, parents = (
        draw.integers(0, 2, (4, width)),
        draw.integers(0, np.arange(width).clip(1), (4, width)),
    )
    parents[0], candidates[0] = np.arange(-1, width - 1).clip(0), 0
    for request, nodes in ((1, 1), (2, draw.integers(1, width))):
        candidates[request, nodes:], parents[request, nodes:] = NO_DRAFT, 0
    return candidates, Trees(candidates, parents, Uploads("cpu"))


def line_of(parents, node):
    return [*line_of(parents, parents[node]), node] if node else [0]


def children_of(tokens, parents, node):
    return [each for each in range(1, len(tokens)) if parents[each] == node and tokens[each] != NO_DRAFT]


@pytest.mark.parametrize("seed", range(20))
def test_a_row_sees_its_request_and_its_ancestors(seed):
    (_, trees), lengths, expected = random_trees(seed), [3, 9, 1, 4], []
    for length, parents, depths in zip(lengths, trees.parents, trees.depths, strict=True):
        for node, depth in enumerate(depths):
            line = line_of(parents, node)
            expected += [True] * length + [column in line for column in range(len(parents))]
            assert depth == len(line) - 1
    assert trees.mask(torch.tensor(lengths), len(expected) + 5).tolist() == expected + [True] * 5


@pytest.mark.parametrize("may_read", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_the_path_follows_the_samples_and_its_kv_comes_to_the_front(seed, may_read):
    candidates, trees = random_trees(seed)
    sampled = torch.from_numpy(np.random.default_rng(seed).random(candidates.shape) < 0.2).long()
    path, counts = trees.follow(sampled)
    slots = torch.arange(candidates.size).flip(0).view(candidates.shape)
    kv = torch.arange(candidates.size)
    pool = SimpleNamespace(move_kv_cache=lambda targets, sources: kv.index_put_((targets,), kv[sources]))
    move_path(pool, slots, path, may_read)
    for request, (tokens, parents) in enumerate(zip(candidates, trees.parents, strict=True)):
        walk = [0]
        while passed := [
            c for c in children_of(tokens, parents, walk[-1]) if tokens[c] == sampled[request, walk[-1]]
        ]:
            walk.append(passed[0])
        assert path[request, : counts[request]].tolist() == walk
        assert kv[slots[request, : len(walk)]].tolist() == slots[request, walk].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_the_links_lead_to_every_child_and_to_no_padding(seed):
    candidates, trees = random_trees(seed)
    firsts, nexts, _ = on_the_host(candidates, trees)
    assert (nexts[:, 0] == -1).all()
    for tokens, parents, first, following in zip(candidates, trees.parents, firsts, nexts, strict=True):
        for node in range(len(tokens)):
            linked = [first[node]]
            while linked[-1] != -1:
                linked.append(following[linked[-1]])
            assert linked[:-1] == children_of(tokens, parents, node)
    assert [each[0].tolist() for each in on_the_host(candidates, None)[:2]] == [
        firsts[0].tolist(),
        nexts[0].tolist(),
    ]


@pytest.mark.parametrize(
    ("lengths", "free", "offered"),
    [
        ([10, 50], 999, (16, 64)),
        ([10] * 3, 2000, (16,)),
        ([10] * 9, 9999, ()),
        ([10, 50], 400, ()),
        ([10, 364], 999, (16, 64)),
        ([10, 365], 999, ()),
    ],
)
def test_trees_are_offered_only_with_slots_for_two_and_a_chain(lengths, free, offered):
    from spectre.plugin.target import tree_room

    room = tree_room.TreeRoom(chain_width=8, longest_sequence=500)
    room.largest_batches, room.offered = {16: 8, 64: 2}, (16,)
    kvs = [SimpleNamespace(kv_committed_len=each, kv_allocated_len=each // 4 * 4 + 20) for each in lengths]
    batch = mock.Mock(reqs=[SimpleNamespace(kv=kv) for kv in kvs], device="cpu")
    batch.token_to_kv_pool_allocator = SimpleNamespace(page_size=4, available_size=lambda: free)
    with mock.patch.multiple(
        tree_room, alloc_for_spec_decode=(alloc := mock.Mock()), evict_from_tree_cache=mock.Mock()
    ):
        room.prepare(batch)
    assert room.offered == offered and alloc.called == bool(offered)
    for length, end in zip(lengths, alloc.call_args.kwargs["nxt_kv_lens"], strict=True) if offered else ():
        assert length + 64 + 64 + 8 <= end <= 500 and end % 4 == 0
