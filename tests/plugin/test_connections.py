"""A target follows a host name whose addresses change, and an operator who adds and removes drafters."""

import threading
import time

import pytest

from rigs.servers import eventually, free_port
from spectre.link.endpoints import Directory
from spectre.link.orders import Refusal
from spectre.link.transport import MAX_PEERS, Dealer, Router
from spectre.link.vocabulary import Vocabulary
from spectre.plugin.target.connections import Connections
from spectre.target.fleet import Fleet


def test_drafters_come_and_go_with_the_names_addresses():
    port, addresses = free_port(), ["127.0.0.2"]

    def resolve(host, port, type):
        return [(0, 0, 0, "", (address, port)) for address in addresses]

    directory = Directory([("drafters.test", port)], resolve, interval=0.02)
    with Router([f"tcp://127.0.0.2:{port}"]), Router([f"tcp://127.0.0.3:{port}"]), Dealer() as dealer:
        fleet = Fleet(dealer, time.monotonic, Vocabulary("0" * 16), 10)
        connections = Connections(directory, dealer, fleet)

        def connected():
            connections.refresh()
            fleet.poll()
            return sorted(d.address.removesuffix(f":{port}") for d in fleet.drafters.values() if d.connected)

        for wanted in (["127.0.0.2"], ["127.0.0.2", "127.0.0.3"], ["127.0.0.3"]):
            addresses[:] = wanted
            assert eventually(lambda: connected() == addresses)
    directory.close()


@pytest.fixture
def steered():
    """A target with one drafter, and a name whose look-up hangs until the test lets it end."""
    port, answered = free_port(), threading.Event()

    def resolve(host, port, type):
        answered.wait(30)
        return [(0, 0, 0, "", ("127.0.0.2", port))]

    directory = Directory([("localhost", port)], resolve, interval=60)
    with Dealer() as dealer:
        fleet = Fleet(dealer, time.monotonic, Vocabulary("0" * 16), 10)
        connections = Connections(directory, dealer, fleet)

        def hosts():
            connections.refresh()
            return sorted(d.address.removesuffix(f":{port}") for d in fleet.drafters.values())

        yield connections, port, answered, hosts
    directory.close()
    answered.set()


def test_a_name_is_added_without_waiting_for_its_look_up_and_removed_as_a_whole(steered):
    connections, port, answered, hosts = steered
    name = f"drafters.test:{port}"
    assert connections.change([name], []) == [f"drafter {name} is added"]
    assert (hosts(), connections.directory.unresolved()) == (["localhost"], [name])
    answered.set()
    eventually(lambda: hosts() == ["127.0.0.2", "localhost"])
    with pytest.raises(Refusal, match=f"an address of {name}"):
        connections.change([], [f"127.0.0.2:{port}"])
    assert connections.change([], [name.upper(), f"127.0.0.1:{port}"])[-1] == "no drafter is left"
    assert hosts() == []


def test_adding_twice_adds_once_and_a_refused_change_makes_none(steered):
    connections, port, _, hosts = steered
    same, other = f"127.0.0.1:{port}", f"127.0.0.3:{port}"
    assert connections.change([same], []) == [f"drafter {same} was there already"]
    for added, removed, reason in (
        ([other], [f"127.0.0.4:{port}"], f"which has localhost:{port}"),
        ([same], [same], "both added and removed"),
        ([f"127.0.1.{n}:{port}" for n in range(MAX_PEERS)], [], "remove some first"),
    ):
        with pytest.raises(Refusal, match=reason):
            connections.change(added, removed)
        assert hosts() == ["localhost"]
