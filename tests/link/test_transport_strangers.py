"""A target pointed at something that is no drafter's link. Cases share a dealer, since most wait seconds."""

import contextlib
import select
import signal
import socket
import threading

import pytest
import uvicorn
import zmq

from spectre.link import keys
from spectre.link.events import EventKind
from spectre.link.transport import Dealer
from tests.link.rig import QUICK_HEARTBEAT, Inbox, Rig, greet, pause, wait_until

ROUTER = """
import signal, sys
from spectre.link.transport import Router
router = Router([sys.argv[1]])
signal.pause()
"""


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


class Stranger(contextlib.AbstractContextManager):
    """Says `banner` to each caller, and then nothing."""

    def __init__(self, banner=b""):
        self.calls = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._thread = threading.Thread(target=self._serve, args=[banner], daemon=True)
        self._thread.start()

    def _serve(self, banner):
        with contextlib.suppress(OSError):
            while True:
                self.calls.append(self._listener.accept()[0])
                self.calls[-1].sendall(banner)

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for end in (self._listener, *self.calls):
            end.close()


@contextlib.contextmanager
def http_server():
    async def application(scope, receive, send):
        raise AssertionError("a link is no HTTP request")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(application, lifespan="off", log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def next_events(inbox, count):
    return sorted(inbox.next()[:2] for _ in range(count))


def test_strangers_are_reported_once_left_in_peace_and_down_when_they_go(rig, tmp_path, caplog):
    keys.generate(tmp_path)
    dealers = [
        rig.enter_context(Dealer(target_keys, heartbeat_seconds=QUICK_HEARTBEAT))
        for target_keys in (None, keys.load_target_keys(tmp_path))
    ]
    inboxes = [Inbox(dealer) for dealer in dealers]
    with contextlib.ExitStack() as listeners:
        mute, talker = (listeners.enter_context(Stranger(banner)) for banner in (b"", b"SSH-2.0-x\r\n"))
        endpoints = [mute.endpoint, talker.endpoint, listeners.enter_context(http_server())]
        peers = [[dealer.connect(endpoint) for endpoint in endpoints] for dealer in dealers]
        for inbox, ids in zip(inboxes, peers, strict=True):
            assert next_events(inbox, len(ids)) == [(EventKind.FOREIGN, peer) for peer in ids]
        wait_until(lambda: len(mute.calls) >= 3 * len(dealers))  # Each has come back after its report.
        assert all(inbox.is_quiet(0) for inbox in inboxes)
        assert len(talker.calls) <= 8 * len(dealers)
        # Only a dealer's first call says anything that a server could log.
        assert sum(bool(select.select([call], [], [], 0)[0] and call.recv(1)) for call in mute.calls) == 2
        assert len([record for record in caplog.records if record.levelname != "INFO"]) <= len(dealers)
    for dealer, inbox, ids in zip(dealers, inboxes, peers, strict=True):
        assert next_events(inbox, len(ids)) == [(EventKind.DOWN, peer) for peer in ids]
        assert dealer.counters()["auth_failures"] == dealer.counters()["disconnects"] == 0


def test_another_kind_of_zmq_socket_is_foreign_until_a_drafter_takes_its_port(rig):
    endpoint = rig.endpoint()
    with zmq.Context() as context, context.socket(zmq.PULL) as stranger:
        stranger.bind(endpoint)
        dealer, dealer_inbox, drafter = rig.dealer(endpoint)
        dealer_inbox.expect(EventKind.FOREIGN)
    _, router_inbox = rig.router(endpoint)
    greet(dealer, dealer_inbox, drafter, router_inbox)


def test_a_paused_drafter_and_an_empty_tunnel_are_no_strangers(rig):
    endpoint = rig.endpoint()
    process = rig.process(ROUTER, endpoint)
    dealer, inbox, _ = rig.dealer(endpoint, heartbeat_seconds=QUICK_HEARTBEAT)
    inbox.expect(EventKind.UP)
    pause(process)
    inbox.expect(EventKind.DOWN)
    dealer.connect(rig.proxy(rig.endpoint())[1])
    mute = rig.enter_context(Stranger())
    clock = dealer.connect(mute.endpoint)  # By its verdict, the others have been as silent for as long.
    assert inbox.expect(EventKind.FOREIGN).peer == clock
    assert inbox.is_quiet()
    process.send_signal(signal.SIGCONT)
    inbox.expect(EventKind.UP)


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
@pytest.mark.parametrize("encrypted", [False, True])
def test_the_first_news_of_a_healthy_drafter_is_up(rig, tmp_path, scheme, encrypted):
    keys.generate(tmp_path)
    dealer = rig.enter_context(Dealer(keys.load_target_keys(tmp_path) if encrypted else None))
    drafter_keys = keys.load_drafter_keys(tmp_path) if encrypted else None
    peers, routers = [], []
    for _ in range(10):  # Before each drafter listens, and after.
        endpoint = rig.endpoint(scheme)
        peers.append(dealer.connect(endpoint))
        routers.append(rig.router(endpoint, drafter_keys)[0])
        peers.append(dealer.connect(endpoint))
    assert next_events(Inbox(dealer), len(peers)) == [(EventKind.UP, peer) for peer in peers]
    assert not any(router.counters()["auth_failures"] for router in routers)
