"""A target finds a drafter's replicas from one address, and trusts no more than it must."""

import contextlib
import time

import pytest

from rigs.servers import eventually
from spectre.link import keys
from spectre.link.endpoints import Directory, bind_endpoints
from spectre.link.events import EventKind
from spectre.link.orders import Refusal
from spectre.link.protocol import Welcome, encode
from spectre.link.transport import MAX_PEERS, Dealer, Router
from spectre.link.vocabulary import Vocabulary
from spectre.plugin.target.connections import Connections
from spectre.target.fleet import Fleet
from tests.doubles.replicas import free_ports

TOKENIZER = "0" * 16


class Site:
    """Drafters that only welcome, and a target that names the first. Ports count from that one's."""

    def __init__(self, stack, folder=None):
        self.first, self._stack, self._drafters, self._folder = free_ports(4), stack, {}, folder
        dealer = stack.enter_context(Dealer(folder and keys.load_target_keys(folder / "target")))
        self.fleet = Fleet(dealer, time.monotonic, Vocabulary(TOKENIZER), 10)
        directory = Directory([("localhost", self.first)])
        stack.callback(directory.close)
        self.connections = Connections(directory, dealer, self.fleet)

    def start(self, place, replicas, folder=None):
        folder = folder or self._folder
        router = Router(
            bind_endpoints("127.0.0.1", self.first + place),
            folder and keys.load_drafter_keys(folder / "drafter"),
        )
        welcome = Welcome(TOKENIZER, 10, 4096, replicas=[self.first + other for other in replicas])
        self._drafters[place] = self._stack.enter_context(router), encode(welcome)

    def stop(self, place):
        self._drafters.pop(place)[0].close()

    def address(self, place):
        return f"127.0.0.1:{self.first + place}"

    def states(self):
        for router, welcome in self._drafters.values():
            for event in router.receive():
                if event.kind == EventKind.MESSAGE:
                    router.send(event.peer, welcome)
        self.fleet.poll()
        self.connections.refresh()
        return {int(d.address.rpartition(":")[2]) - self.first: d.state for d in self.fleet.drafters.values()}

    def reach(self, states):
        """No drafter may be usable on the way that is not so at the end."""
        before = {place for place, state in self.states().items() if state == "up"}

        def has_arrived():
            now = self.states()
            assert all(place in before or states.get(place) == "up" for place in now if now[place] == "up")
            return now == states

        eventually(has_arrived)


@pytest.fixture
def site():
    with contextlib.ExitStack() as stack:
        yield Site(stack)


def test_replicas_outlast_the_named_one_and_follow_what_it_says_after_a_restart(site):
    for place in range(3):
        site.start(place, {0, 1, 2} - {place})
    site.reach({0: "up", 1: "up", 2: "up"})
    site.stop(0)
    site.reach({0: "down", 1: "up", 2: "up"})
    site.start(0, [1])
    site.reach({0: "up", 1: "up"})


def test_a_listed_port_is_used_only_if_it_lists_the_named_one_and_its_own_list_leads_nowhere(site):
    site.start(0, [1, 2])
    site.start(1, [])
    site.start(2, [0, 1, 3])
    site.start(3, [0, 1, 2])
    site.reach({0: "up", 1: "not a replica", 2: "up"})
    site.connections.change([site.address(1)], [])
    site.reach({0: "up", 1: "up", 2: "up"})


@pytest.mark.parametrize("listed", [[2], [1, 1], [0]])
def test_ports_that_are_not_in_a_row_with_the_named_one_are_never_dialled(site, caplog, listed):
    site.start(0, listed)
    site.reach({0: "up"})
    assert site.states() == {0: "up"} and caplog.text.count("name each replica") == 1


def test_a_replica_needs_the_drafters_key(tmp_path):
    for name in ("ours", "theirs"):
        keys.generate(tmp_path / name)
    with contextlib.ExitStack() as stack:
        site = Site(stack, tmp_path / "ours")
        site.start(0, [1, 2])
        site.start(1, [0, 2])
        site.start(2, [0, 1], tmp_path / "theirs")
        site.reach({0: "up", 1: "up", 2: "not authorised"})


def test_a_replica_is_removed_only_with_its_drafter_even_if_it_was_named_too(site):
    site.start(0, [1])
    site.start(1, [0])
    for added in ([], [site.address(1)]):
        site.connections.change(added, [])
        site.reach({0: "up", 1: "up"})
        with pytest.raises(Refusal, match=f"a replica of localhost:{site.first}"):
            site.connections.change([], [site.address(1)])
    site.connections.change([], [site.address(0), site.address(1)])
    assert site.states() == {}


def test_replicas_never_take_a_named_drafters_place():
    named = [(f"192.0.2.{host}", 9000) for host in range(1, 7)]
    directory = Directory(named)
    directory.close()
    directory.follow_replicas({f"{host}:9000": range(9001, 9064) for host, _ in named})
    directory.change([("192.0.2.9", 9000)], [])
    assert len(directory.with_listers()[0]) == MAX_PEERS and "192.0.2.9:9000" in directory.with_listers()[0]
