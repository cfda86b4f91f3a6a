"""Without keys or the waiver, each end of a link talks only to a process of its own user."""

import contextlib
import os
import shutil
import socket
import tempfile
import time

import pytest

from spectre.link.endpoints import Directory, bind_endpoints, require_private_folder
from spectre.link.transport import Dealer, LinkError, Router
from spectre.link.vocabulary import Vocabulary
from spectre.plugin.target.connections import Connections
from spectre.target.fleet import Fleet
from tests.doubles.other_user import needs_root, other_user
from tests.link.rig import free_port, wait_until


@pytest.fixture(autouse=True)
def shared_folder(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield f"{folder}/spectre-{os.geteuid()}"


@contextlib.contextmanager
def target_of(port, same_user=True, interval=0.02):
    """Yields a function that gives the state of its one drafter."""
    directory = Directory([("127.0.0.1", port)], interval=interval, same_user=same_user)
    with contextlib.closing(directory), Dealer() as dealer:
        fleet = Fleet(dealer, time.monotonic, Vocabulary("0" * 16), 10)
        connections = Connections(directory, dealer, fleet)

        def state():
            connections.refresh()
            fleet.poll()
            (drafter,) = fleet.drafters.values()
            return drafter.state

        yield state


def states_for_a_while(state):
    return {time.sleep(0.02) or state() for _ in range(40)}


@needs_root
def test_another_user_on_the_drafters_port_gets_nothing_and_is_named(caplog):
    port = free_port()
    with target_of(port) as state:
        with other_user("drafter", f"tcp://127.0.0.1:{port}") as has_heard:
            wait_until(lambda: state() == "not authorised")
            assert not has_heard() and "not authorised" in caplog.text
            with target_of(port, same_user=False) as waived:
                wait_until(lambda: waived() and has_heard())
        wait_until(lambda: state() == "down")
        with Router(bind_endpoints("127.0.0.1", port), same_user=True):
            wait_until(lambda: state() == "connecting")


@needs_root
def test_a_deleted_folder_that_another_user_replaces_is_not_dialled(shared_folder):
    _, ipc = bind_endpoints("127.0.0.1", port := free_port())
    with target_of(port, interval=60) as state:
        assert states_for_a_while(state) == {"down"}
        shutil.rmtree(shared_folder)
        with other_user("drafter", ipc) as has_heard, target_of(port) as later:
            assert states_for_a_while(state) == states_for_a_while(later) == {"down"} and not has_heard()
            with pytest.raises(LinkError, match=f"needs {shared_folder} .*TMPDIR"):
                require_private_folder("localhost", port)
            with pytest.raises(LinkError, match="no private socket"):
                Router(bind_endpoints("127.0.0.1", port), same_user=True)


@needs_root
@pytest.mark.parametrize("same_user", [True, False])
def test_another_user_reaches_a_drafter_only_with_the_waiver(same_user):
    endpoints = bind_endpoints("127.0.0.1", free_port())
    with Router(endpoints, same_user=same_user) as router, other_user("target", *endpoints):
        assert bool(router.receive(1 if same_user else 20)) != same_user


def test_a_target_that_comes_by_tcp_is_counted_and_a_second_drafter_finds_the_port_in_use():
    endpoints = bind_endpoints("127.0.0.1", port := free_port())
    with Router(endpoints, same_user=True) as router, Dealer() as dealer, target_of(port) as state:
        with pytest.raises(LinkError, match="--spectre-zmq-port"):
            Router(endpoints, same_user=True)
        wait_until(lambda: state() == "connecting")
        assert not router.counters()["auth_failures"]
        dealer.connect(endpoints[0])
        wait_until(lambda: router.counters()["auth_failures"])


def test_a_link_outlives_its_folder(shared_folder):
    with Router(bind_endpoints("127.0.0.1", port := free_port()), same_user=True), target_of(port) as state:
        wait_until(lambda: state() == "connecting")
        shutil.rmtree(shared_folder)
        assert states_for_a_while(state) == {"connecting"}


def test_a_port_that_is_no_links_is_named_as_that():
    with socket.create_server(("127.0.0.1", 0)) as silent, target_of(silent.getsockname()[1]) as state:
        wait_until(lambda: state() == "wrong port")
