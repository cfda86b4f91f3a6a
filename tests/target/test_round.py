"""A round's values, the widths that the host allows, and new policies and sources in real rounds."""

import pytest

from spectre.policy.paper import Ordinary
from spectre.policy.values import Draft
from spectre.settings import MODES
from spectre.target.coordinator import POLICIES
from spectre.target.sources import Source
from tests.doubles.memory_fleet import World
from tests.doubles.toy_engine import reference
from tests.target.rig import Pair


class Narrowest(Ordinary):
    """Verifies one draft, and always waits for it."""

    def choose_plan(self, drafters):
        return super().choose_plan(drafters)._replace(width=2)


class Oracle(Source):
    """Knows the next tokens of the requests that it serves."""

    def __init__(self, lengths, chance=1.0):
        self.lengths, self.expected, self.closed = lengths, [chance * d for d in range(10)], []

    def offer(self, requests, plan):
        served = [request for request in requests if request in self.lengths]
        return {
            r: Draft(reference(r.tokens, self.lengths[r]), "oracle", expected=self.expected) for r in served
        }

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
    totals = target.coordinator.totals
    assert (totals.accepted_tokens, totals.lookup_drafted_tokens) == (5 + 9, 0), (
        "one round timed a plain step"
    )
    assert target.coordinator.recent.total().guesses == 0, "it is neither lookup nor a drafter"
    assert oracle.closed == [requests[1], requests[0], requests[2]]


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
