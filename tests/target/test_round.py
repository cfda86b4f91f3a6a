"""A round's values, the widths that the host allows, and new policies and sources in real rounds."""

import pytest

from spectre.settings import MODES
from spectre.target.coordinator import POLICIES
from spectre.target.policy.paper import Paper
from spectre.target.requests import Request
from spectre.target.round import NO_DRAFT, Draft
from spectre.target.sources import Source, most_confident
from tests.doubles.memory_fleet import World
from tests.doubles.toy_engine import reference
from tests.target.rig import Pair


class Narrowest(Paper):
    """Verifies one draft, and always waits for it."""

    def choose_plan(self, planner):
        return next(planner.plans(2, branches=False))

    def waits_for_repair(self, rolled_back, drafted):
        return True


class Oracle(Source):
    """Knows the next tokens of the requests that it serves."""

    def __init__(self, lengths, confidence=1.0):
        self.lengths, self.confidence, self.accepted, self.closed = lengths, confidence, 0, []

    def offer(self, requests, rivals):
        served = [request for request in requests if request in self.lengths]
        return {r: Draft(reference(r.tokens, self.lengths[r]), self.confidence, "oracle") for r in served}

    def observe(self, verdict):
        outcomes = zip(verdict.proposal.drafts, verdict.counts, strict=True)
        self.accepted += sum(count - 1 for draft, count in outcomes if draft.source == "oracle")

    def close(self, request):
        self.closed.append(request)


def test_every_mode_has_a_policy():
    assert set(POLICIES) == set(MODES)


def test_a_new_policy_needs_only_its_entry(monkeypatch):
    monkeypatch.setitem(POLICIES, "hybrid", Narrowest)
    pair = Pair("hybrid", {"quality": 1.0})
    pair.pass_plain_steps(3)
    pair.target.generate(pair.world.prompts(3), 100)
    assert set(pair.target.widths[3:-1]) == {2}
    assert pair.status["totals"]["accepted_tokens"] > 3 * 45


def test_a_new_source_drafts_its_own_length_for_each_request_with_no_drafter():
    world = World()
    target, prompts = world.add_target("hybrid"), world.prompts(3)
    requests = target.submit(prompts, 13, 0.02)
    oracle = Oracle({requests[0]: 1, requests[1]: 9})
    target.coordinator.sources.append(oracle)
    proposal = target.run_round()
    assert [(len(draft.tokens), draft.source) for draft in proposal.drafts] == [
        (1, "oracle"),
        (3, "oracle"),
        (0, None),
    ]
    while target.running:
        target.run_round()
    assert [request.tokens for request in requests] == [prompt + reference(prompt, 13) for prompt in prompts]
    assert oracle.accepted == 6 + 9
    assert oracle.closed == [requests[1], requests[0], requests[2]]


@pytest.mark.parametrize(("confidence", "winner"), [(1.0, "oracle"), (0.1, "remote")])
def test_a_new_source_competes_with_the_drafter_by_confidence(confidence, winner):
    pair = Pair("ordinary")
    pair.pass_plain_steps(2)
    first, _ = pair.start(500), pair.start(500)
    pair.coordinator.sources.append(Oracle({first: 3}, confidence))
    for proposal in pair.run(30)[5:]:
        assert [draft.source for draft in proposal.drafts] == [winner, "remote"]


def test_an_empty_draft_beats_none_however_confident():
    request, some = Request([]), Draft([1], 0.1)
    for empty in (NO_DRAFT, Draft([], 0.9)):
        assert most_confident({request: empty}, {request: some}) == {request: some}
        assert most_confident({request: some}, {request: empty}) == {request: some}


@pytest.mark.parametrize(("longer", "wins"), [([1, 2, 3], True), ([1, 9, 3], False)])
def test_a_draft_that_extends_a_more_confident_one_wins(longer, wins):
    request, short, long = Request([]), Draft([1, 2], 0.9), Draft(longer, 0.5)
    for one, other in ((short, long), (long, short)):
        assert most_confident({request: one}, {request: other}) == {request: long if wins else short}


def test_a_proposal_is_frozen():
    pair = Pair("ordinary")
    pair.start(100)
    proposal = pair.run(5)[-1]
    for value, name in ((proposal, "width"), (proposal.drafts[0], "tokens")):
        with pytest.raises(AttributeError):
            setattr(value, name, None)


@pytest.mark.parametrize("mode", MODES)
def test_no_round_is_wider_than_the_host_allows_and_the_width_comes_back(mode):
    pair = Pair(mode, {"quality": 1.0}, widths=(2, 4, 8))
    pair.start(3000)
    for widest, width in ((8, 8), (5, 4), (2, 2), (1, 1), (8, 8)):
        pair.target.widest = widest
        assert max(proposal.width for proposal in pair.run(40)) == width
