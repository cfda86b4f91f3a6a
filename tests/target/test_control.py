"""Switching speculation off, and draining a drafter, in the middle of requests."""

import pytest

from spectre.settings import MODES
from tests.doubles.toy_engine import reference
from tests.target.rig import Pair


def accepted(pair, rounds):
    before = pair.status["totals"]["accepted_tokens"]
    pair.run(rounds)
    return pair.status["totals"]["accepted_tokens"] - before


def assert_unchanged(requests):
    for request in requests:
        prompt, reply = request.tokens[: request.prompt_length], request.tokens[request.prompt_length :]
        assert reply == reference(prompt, len(reply))


@pytest.mark.parametrize("mode", MODES)
def test_while_off_rounds_are_plain_and_no_drafter_hears_of_a_request(mode):
    pair = Pair(mode, no_lookup=False)
    requests, service = [pair.start(2000)], pair.drafter.service
    assert accepted(pair, 40) > 0
    pair.coordinator.switch(False)
    pair.target.idle(0.1)
    assert service.cache.sequences == 0
    work = service.scheduler.steps, service.scheduler.prefilled_tokens
    requests.append(pair.start(2000))
    assert {(proposal.width, proposal.waited) for proposal in pair.run(150)} == {(1, 0.0)}
    assert (service.scheduler.steps, service.scheduler.prefilled_tokens) == work
    assert not pair.run(1)[0].shape.is_synchronous, "a round that asks for nothing keeps its overlap"
    assert (pair.diagnosis, pair.status["live"]["width"]) == ("speculation off", 1)
    assert pair.status["last_minute"]["gain"] == pytest.approx(1.0)
    assert pair.status["drafters"][0]["state"] == "up"

    pair.coordinator.switch(True)
    assert accepted(pair, 60) > 60
    assert (pair.diagnosis, service.cache.sequences) == ("helping", 2)
    assert_unchanged(requests)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rounds_between", [0, 1, 3])
def test_quick_changes_of_mind_lose_nothing(mode, rounds_between):
    pair = Pair(mode)
    requests = [pair.start(3000) for _ in range(3)]
    for change in (pair.coordinator.switch, lambda is_on: pair.drafter.service.drain(not is_on)) * 3:
        pair.run(7)
        change(False)
        pair.run(rounds_between)
        change(True)
    assert accepted(pair, 120) > 120
    assert_unchanged(requests)


def test_a_drained_drafter_hands_its_sequences_to_another_and_later_gets_new_ones():
    pair = Pair("hybrid")
    first, other = pair.drafter.service, pair.world.add_drafter().service
    pair.target = pair.world.add_target("hybrid")
    pair.coordinator = pair.target.coordinator
    requests = [pair.start(2000) for _ in range(4)]
    pair.run(20)
    assert first.cache.sequences > 0
    first.drain(True)
    assert accepted(pair, 20) > 20
    assert (first.cache.sequences, other.cache.sequences) == (0, 4)
    assert [drafter["state"] for drafter in pair.status["drafters"]] == ["leaving", "up"]
    first.drain(False)
    pair.run(2)
    requests.append(pair.start(2000))
    pair.run(5)
    assert first.cache.sequences == 1
    assert_unchanged(requests)


def test_resuming_does_not_undo_a_shutdown():
    pair = Pair()
    pair.drafter.service.drain(True)
    pair.drafter.service.leave()
    pair.drafter.service.drain(False)
    pair.target.idle(2)
    assert pair.status["drafters"][0]["state"] == "leaving"
