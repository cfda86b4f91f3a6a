import os
import socket
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from spectre.link.endpoints import Directory, bind_endpoints, is_loopback
from spectre.link.transport import LinkError, Router
from tests.link.rig import PATIENCE, Inbox, Rig, free_port, greet, wait_until


@pytest.fixture(autouse=True)
def private_folder(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder, f"spectre-{os.geteuid()}")


class Names:
    """A resolver whose answers the test sets."""

    def __init__(self, **answers):
        self.answers = answers
        self.calls = 0

    def __call__(self, host, port, **_):
        self.calls += 1
        if host not in self.answers:
            raise socket.gaierror
        return [(0, 0, 0, "", (ip, port)) for ip in self.answers[host]]


def socket_path(host, port):
    return Path(bind_endpoints(host, port)[1].removeprefix("ipc://"))


def test_is_loopback():
    assert all(map(is_loopback, ["localhost", "LOCALHOST", "127.0.0.1", "127.9.9.9", "::1", "[::1]"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "192.0.2.1", "localhost.example", "127.example", ""]))


def test_only_loopback_gets_an_ipc_socket():
    assert bind_endpoints("0.0.0.0", 9) == ["tcp://0.0.0.0:9"]
    assert bind_endpoints("2001:db8::1", 9) == ["tcp://[2001:db8::1]:9"]
    assert bind_endpoints("localhost", 9) == ["tcp://127.0.0.1:9", f"ipc://{socket_path('127.0.0.1', 9)}"]


def test_bind_resolves_a_name_and_explains_bad_addresses(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", Names(pod=["2001:db8::1", "192.0.2.1"]))
    assert bind_endpoints("pod", 9) == ["tcp://192.0.2.1:9"]
    with pytest.raises(LinkError, match="--spectre-zmq-addr"):
        bind_endpoints("typo", 9)
    with pytest.raises(LinkError, match="--spectre-zmq-port"):
        bind_endpoints("pod", 65536)


def test_socket_path_differs_wherever_the_tcp_address_does(monkeypatch):
    paths = {socket_path("127.0.0.1", 9), socket_path("127.0.0.1", 10), socket_path("::1", 9)}
    monkeypatch.setattr(os, "readlink", lambda _: "net:[another]")
    assert len(paths | {socket_path("127.0.0.1", 9)}) == 4


def test_a_long_temporary_folder_still_gives_a_usable_path(monkeypatch, private_folder):
    monkeypatch.setattr(tempfile, "tempdir", str(private_folder / ("x" * 100)))
    assert len(bytes(socket_path("127.0.0.1", 9))) <= 107


def test_socket_is_private_survives_a_rival_and_is_removed_on_close():
    port = free_port()
    path = socket_path("127.0.0.1", port)
    with Rig() as rig, Router(bind_endpoints("127.0.0.1", port)) as router:
        assert path.stat().st_mode & 0o777 == 0o600
        assert path.parent.stat().st_mode & 0o777 == 0o700
        with pytest.raises(LinkError, match="--spectre-zmq-port"):
            Router(bind_endpoints("127.0.0.1", port))
        greet(*rig.dealer(f"ipc://{path}"), Inbox(router))
    assert not path.exists()


@pytest.mark.parametrize("flaw", ["open to others", "a symlink", "another owner"])
def test_an_unsafe_folder_is_used_by_neither_side(flaw, private_folder, monkeypatch, caplog):
    port = free_port()
    with Router(bind_endpoints("127.0.0.1", port)):
        if flaw == "open to others":
            private_folder.chmod(0o755)
        elif flaw == "a symlink":
            private_folder.symlink_to(private_folder.rename(private_folder.with_name("elsewhere")))
        else:
            user = os.geteuid() + 1
            private_folder.rename(private_folder.with_name(f"spectre-{user}"))
            monkeypatch.setattr(os, "geteuid", lambda: user)
        assert bind_endpoints("127.0.0.1", port) == [f"tcp://127.0.0.1:{port}"]
        assert "TCP only" in caplog.text
        with closing(Directory([("127.0.0.1", port)])) as directory:
            assert list(directory.with_listers()[0].values()) == [f"tcp://127.0.0.1:{port}"]


def test_loopback_uses_ipc_only_while_a_drafter_listens():
    port = free_port()
    tcp, ipc = bind_endpoints("localhost", port)
    with socket.socket(socket.AF_UNIX) as killed_drafter:
        killed_drafter.bind(ipc.removeprefix("ipc://"))
    with closing(Directory([("localhost", port)], interval=0.01)) as directory:
        assert directory.with_listers()[0] == {f"localhost:{port}": tcp}
        with Router([tcp, ipc]) as router:
            wait_until(lambda: directory.with_listers()[0] != {f"localhost:{port}": tcp})
            (dialled,) = directory.with_listers()[0].values()
            assert os.path.samefile(dialled.removeprefix("ipc://"), ipc.removeprefix("ipc://"))
            assert router.receive(0.1) == []
            assert not any(router.counters().values())
        wait_until(lambda: directory.with_listers()[0] == {f"localhost:{port}": tcp})


def test_literals_are_listed_at_once_while_a_look_up_hangs():
    answered = threading.Event()
    addresses = [("slow", 9), ("192.0.2.1", 9), ("2001:db8::1", 9), ("192.0.2.1", 9)]
    with closing(Directory(addresses, lambda *_, **__: answered.wait(PATIENCE) and [])) as directory:
        assert directory.with_listers()[0] == {
            "192.0.2.1:9": "tcp://192.0.2.1:9",
            "[2001:db8::1]:9": "tcp://[2001:db8::1]:9",
        }
        assert directory.unresolved() == ["slow:9"]
    answered.set()


def test_a_name_is_followed_and_keeps_its_last_answer():
    names, others = Names(), set(threading.enumerate())
    with closing(Directory([("service", 9)], names, interval=0.01)) as directory:
        (follower,) = set(threading.enumerate()) - others
        wait_until(lambda: names.calls >= 2)
        assert (directory.with_listers()[0], directory.unresolved()) == ({}, ["service:9"])
        for ips in (["192.0.2.1", "192.0.2.2"], ["192.0.2.2", "192.0.2.3", "192.0.2.3"]):
            names.answers = {"service": ips}
            expected = {f"{ip}:9": f"tcp://{ip}:9" for ip in ips}
            wait_until(lambda expected=expected: directory.with_listers()[0] == expected)
        names.answers, names.calls = {}, 0
        wait_until(lambda: names.calls >= 3)
        assert (directory.with_listers()[0], directory.unresolved()) == (expected, [])
    wait_until(lambda: not follower.is_alive())
