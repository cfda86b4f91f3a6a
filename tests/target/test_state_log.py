"""What a target logs and reports about its drafters."""

import logging

import pytest

from spectre.link.events import EventKind
from tests.doubles.memory_fleet import World
from tests.target.rig import Pair


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "spectre.target")
    return lambda: [r.args[1] for r in caplog.records if r.name.startswith("spectre.target")]


def unconnected():
    world = World()
    target = world.add_target("auto")
    drafter = world.add_drafter()
    target.coordinator.fleet.add(drafter.name, "drafter:30009")
    return target, drafter.name


def test_a_drafter_that_takes_a_moment_to_connect_is_only_logged_as_up(logged):
    target, peer = unconnected()
    target.idle(1)
    target.post(target.now, EventKind.UP, peer)
    target.idle(10)
    assert logged() == ["up"]


def test_an_absent_drafter_is_logged_once_after_a_short_grace(logged):
    target, _ = unconnected()
    target.idle(2)
    assert logged() == []
    target.idle(2)
    assert logged() == ["down"]
    target.idle(60)
    assert logged() == ["down"]


def test_a_drafter_that_goes_is_logged_at_once(logged):
    pair = Pair()
    pair.target.post(pair.target.now, EventKind.DOWN, pair.drafter.name)
    pair.target.idle(0.01)
    assert logged() == ["up", "down"]


@pytest.mark.parametrize(
    ("gap", "connects", "states"), [(0, True, ["up"]), (0, False, ["up", "down"]), (60, True, ["up", "up"])]
)
def test_a_link_that_moves_is_no_news_unless_it_fails(logged, gap, connects, states):
    pair = Pair()
    target, fleet = pair.target, pair.coordinator.fleet
    target.idle(10)
    address, moved = pair.status["drafters"][0]["address"], pair.world.add_drafter()
    fleet.remove(pair.drafter.name)
    target.idle(gap)
    fleet.add(moved.name, address)
    target.idle(0.5)
    if connects:
        target.post(target.now, EventKind.UP, moved.name)
    target.idle(10)
    assert logged() == states


@pytest.mark.parametrize(
    ("event", "state", "advice"),
    [
        (EventKind.FOREIGN, "wrong port", "--spectre-zmq-port (30009 by default)"),
        (EventKind.REFUSED, "not authorised", "--spectre-keys"),
    ],
)
def test_a_fault_has_its_own_advice_and_ends_with_its_listener(logged, caplog, event, state, advice):
    pair = Pair()
    pair.target.post(pair.target.now, event, pair.drafter.name)
    pair.target.idle(5)
    assert pair.diagnosis == pair.status["drafters"][0]["state"] == state
    assert advice in pair.text and advice in caplog.text
    pair.target.post(pair.target.now, EventKind.DOWN, pair.drafter.name)
    pair.target.idle(0.1)
    assert pair.diagnosis == "no drafter"
    assert logged() == ["up", state, "down"]
