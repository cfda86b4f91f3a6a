"""Links, pyzmq peers and peer processes for the transport's tests, all closed when the test ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import zmq

from rigs.link_proxy import LinkProxy
from spectre.link.events import EventKind
from spectre.link.transport import Dealer, Router

# Only a failing test waits this long.
PATIENCE = 20.0
QUICK_HEARTBEAT = 0.15


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


class Inbox:
    """Hands out a link's events one at a time."""

    def __init__(self, link):
        self.link = link
        self._events = []

    def next(self):
        self._events = self._events or self.link.receive(PATIENCE)
        assert self._events, "no event arrived"
        return self._events.pop(0)

    def expect(self, kind):
        event = self.next()
        assert event.kind is kind
        return event

    def skip_to(self, kind):
        deadline = time.monotonic() + PATIENCE
        while (event := self.next()).kind is not kind:
            assert time.monotonic() < deadline, f"no {kind.name} arrived"
        return event

    def payload(self):
        return self.expect(EventKind.MESSAGE).payload

    def is_quiet(self, seconds=0.2):
        return not self._events and not self.link.receive(seconds)


class Rig(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._context = zmq.Context()
        self.callback(self._context.destroy, linger=0)

    def endpoint(self, scheme="tcp"):
        if scheme == "ipc":
            return f"ipc://{self.enter_context(tempfile.TemporaryDirectory())}/link"
        return f"tcp://{'[::1]' if scheme == 'tcp6' else '127.0.0.1'}:{free_port()}"

    def router(self, endpoint, keys=None, **options):
        router = self.enter_context(Router([endpoint], keys, **options))
        return router, Inbox(router)

    def dealer(self, endpoint, keys=None, **options):
        dealer = self.enter_context(Dealer(keys, **options))
        return dealer, Inbox(dealer), dealer.connect(endpoint)

    def proxy(self, endpoint):
        proxy = self.enter_context(LinkProxy(int(endpoint.rpartition(":")[2])))
        return proxy, f"tcp://127.0.0.1:{proxy.port}"

    def pyzmq(self, kind, endpoint, **options):
        peer = self._context.socket(kind)
        self.callback(peer.close)
        peer.linger = 0
        peer.rcvtimeo = peer.sndtimeo = int(PATIENCE * 1000)
        for name, value in options.items():
            setattr(peer, name, value)
        (peer.bind if kind == zmq.ROUTER else peer.connect)(endpoint)
        return peer

    def process(self, source, *arguments):
        process = self.enter_context(
            subprocess.Popen([sys.executable, "-c", source, *arguments], stdout=subprocess.PIPE, text=True)
        )
        self.callback(process.kill)
        return process


def pause(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def greet(dealer, dealer_inbox, peer, router_inbox):
    """Wait until both ends are up, and return the router's id for the dealer."""
    assert dealer_inbox.expect(EventKind.UP).peer == peer
    assert dealer.send(peer, b"hello")
    target = router_inbox.expect(EventKind.UP).peer
    assert router_inbox.payload() == b"hello"
    return target
