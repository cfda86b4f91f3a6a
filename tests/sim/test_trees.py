"""A target that verifies trees, with its drafter in memory. `generate` checks every token."""

import pytest
from msgspec import structs

from spectre.draft.job import Job
from spectre.policy.values import NO_DRAFT, Draft
from spectre.sim.network import Wire
from tests.doubles.memory_fleet import World

WIDTHS, TREES = (2, 4, 8), (16, 32)
# 5 ─ 6 ─ 7, with 9 ─ 4 beside the 6, and 8 beside the 5
TREE = Draft([5, 6, 7, 9, 4, 8], "remote", bytes([200, 150, 100, 50, 250, 20]), (), bytes([0, 1, 2, 1, 4, 0]))


def served(batch=1, count=300, world=None, quality=0.6, mode="auto", **target):
    """Returns the tokens a second, and every round's proposal."""
    world = world or World()
    world.add_drafter(quality).interruptible = False
    target, proposals = world.add_target(mode, WIDTHS, **{"trees": TREES} | target), []
    run_round = target.run_round
    target.run_round = lambda: proposals.append(run_round())
    return target.generate(world.prompts(batch), count), proposals


def test_a_tree_has_a_trunk_a_path_for_each_text_and_parts_that_are_trees():
    assert (TREE.trunk, TREE.first(2)) == (3, Draft([5, 6], "remote", bytes([200, 150])))
    assert [TREE.path(text) for text in ([], [8], [5, 9, 4], [5, 6])] == [
        [0],
        [0, 6],
        [0, 1, 4, 5],
        [0, 1, 2],
    ]
    assert TREE.only([0, 3, 4, 5]) == Draft(
        [5, 9, 4, 8], "remote", bytes([200, 50, 250, 20]), (), b"\0\1\2\0"
    )
    assert (TREE.only([0, 1]), TREE.only([])) == (TREE.first(2), NO_DRAFT)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_trees_are_faster_than_chains_where_the_second_guess_is_often_right(is_ragged):
    speed, proposals = served(is_ragged=is_ragged)
    assert speed > 1.1 * served(is_ragged=is_ragged, trees=())[0]
    assert sum(proposal.is_tree for proposal in proposals) > len(proposals) / 2
    assert all(proposal.width in (TREES if proposal.is_tree else (1, *WIDTHS)) for proposal in proposals)


def test_trees_are_left_out_where_their_padding_costs_more_than_they_add():
    _, proposals = served(count=600, verify=lambda batch, width: 0.02 + 0.02 * max(width - 4, 0))
    assert sum(proposal.is_tree for proposal in proposals) < len(proposals) / 20
    assert sum(proposal.width > 1 for proposal in proposals) > len(proposals) / 2


@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel", "hybrid"])
def test_the_papers_modes_keep_chains(mode):
    assert not any(proposal.is_tree for proposal in served(count=60, mode=mode)[1])


def test_a_batch_that_outgrows_trees_takes_the_trunks_of_those_that_it_had_asked_for():
    world = World()
    world.add_drafter(0.6)
    target = world.add_target("auto", WIDTHS, trees=TREES)
    target.start(world.prompts(1)[0], 400)
    assert any([target.run_round().is_tree for _ in range(30)])
    target.generate(world.prompts(6), 50)


@pytest.mark.parametrize("seed", range(4))
def test_a_faulty_network_and_copies_change_no_token(seed):
    world = World(seed, Wire(loss=0.03 * seed, duplication=0.1, jitter=0.004 * seed))
    _, proposals = served(2, 150, world, no_lookup=seed % 2, is_ragged=seed < 2)
    assert any(proposal.is_tree for proposal in proposals)


FAULTS = {
    "a parent after its child": lambda tokens, parents: (tokens, parents[:-1] + b"\xff"),
    "too few parents": lambda tokens, parents: (tokens, parents[:-1]),
    "twins": lambda tokens, parents: ([*tokens[:62], tokens[-1]], parents[:62] + parents[-1:]),
    "too large": lambda tokens, parents: ([*tokens[:2], *range(60)], parents[:2] + bytes(60)),
    "too deep": lambda tokens, parents: (
        [*tokens[:1], 1, 2, *[3] * 20],
        parents[:1] + b"\0\0" + bytes(range(2, 22)),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_no_verify_gets_a_tree_that_is_not_one(monkeypatch, fault):
    reply = Job.reply

    def tampered(*arguments):
        own = reply(*arguments)
        pairs = [
            FAULTS[fault](draft[2], parents) for draft, parents in zip(own.drafts, own.parents, strict=False)
        ]
        drafts = [(*draft[:2], tokens) for draft, (tokens, _) in zip(own.drafts, pairs, strict=False)]
        return structs.replace(own, drafts=drafts or own.drafts, parents=[parents for _, parents in pairs])

    monkeypatch.setattr(Job, "reply", tampered)
    drafts = [draft for proposal in served(count=100)[1] for draft in proposal.drafts if draft.tokens]
    assert len(drafts) > 10
    for draft in drafts:
        parents, depths = draft.parents or range(len(draft.tokens)), [0]
        for parent in parents:
            depths.append(depths[parent] + 1)
        assert (
            len(set(zip(parents, draft.tokens, strict=True))) == len(draft.stated) < 32 and max(depths) < 16
        )
