"""Messages, waiting and closing on a healthy link."""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import zmq

from spectre.link.events import EventKind
from spectre.link.transport import MAX_MESSAGE_BYTES, Dealer, LinkError, Router
from tests.link.rig import PATIENCE, QUICK_HEARTBEAT, Rig, greet, wait_until


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def is_readable(link, timeout=0.0):
    return bool(select.select([link], [], [], timeout)[0])


@pytest.mark.parametrize(
    "scheme", ["ipc", "tcp", pytest.param("tcp6", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6"))]
)
def test_messages_arrive_whole_and_in_order_both_ways(rig, scheme):
    endpoint = rig.endpoint(scheme)
    router, router_inbox = rig.router(endpoint)
    dealer, dealer_inbox, drafter = rig.dealer(endpoint)
    target = greet(dealer, dealer_inbox, drafter, router_inbox)
    payloads = [b"\0", os.urandom(MAX_MESSAGE_BYTES), *(os.urandom(size) for size in range(1, 1000))]
    for link, peer, inbox in ((dealer, drafter, router_inbox), (router, target, dealer_inbox)):
        assert all(link.send(peer, payload) for payload in payloads)
        assert all(inbox.payload() == payload for payload in payloads)
    assert router.counters()["received"] == len(payloads) + 1
    wait_until(lambda: router.counters()["sent"] == len(payloads))


def test_router_keeps_pyzmq_dealers_apart(rig):
    endpoint = rig.endpoint()
    router, inbox = rig.router(endpoint)
    clients = {}
    for _ in range(3):
        client = rig.pyzmq(zmq.DEALER, endpoint)
        client.send(b"same")
        clients[inbox.expect(EventKind.UP).peer] = client
        assert inbox.payload() == b"same"
    assert len(clients) == 3
    for peer, client in clients.items():
        router.send(peer, b"for %d" % peer)
        assert client.recv_multipart() == [b"for %d" % peer]


def test_dealer_keeps_pyzmq_routers_apart(rig):
    dealer, inbox, _ = rig.dealer(rig.endpoint())  # One drafter that is absent holds up no other.
    for scheme in ("tcp", "ipc"):
        endpoint = rig.endpoint(scheme)
        server = rig.pyzmq(zmq.ROUTER, endpoint)
        peer = dealer.connect(endpoint)
        assert inbox.expect(EventKind.UP).peer == peer
        dealer.send(peer, b"ping")
        identity, payload = server.recv_multipart()
        assert payload == b"ping"
        server.send_multipart([identity, b"pong"])
        assert inbox.next()[:3] == (EventKind.MESSAGE, peer, b"pong")


def test_descriptor_is_readable_exactly_while_events_wait(rig):
    endpoint = rig.endpoint()
    router, _ = rig.router(endpoint)
    assert not is_readable(router)
    client = rig.pyzmq(zmq.DEALER, endpoint)
    for count in (1, 2):
        client.send(b"x")
        wait_until(lambda count=count: router.counters()["received"] == count)
        assert is_readable(router) and is_readable(router)
        assert router.receive()[-1].payload == b"x"
        assert not is_readable(router)


def test_receive_waits_out_its_timeout_without_the_gil(rig):
    endpoint = rig.endpoint()
    router, _ = rig.router(endpoint)
    started = time.monotonic()
    assert router.receive(0.15) == []
    assert time.monotonic() - started >= 0.15
    threading.Timer(0.05, rig.pyzmq(zmq.DEALER, endpoint).send, [b"from a Python thread"]).start()
    assert router.receive(PATIENCE)


def test_link_lives_and_stamps_arrivals_while_python_holds_the_gil(rig):
    endpoint = rig.endpoint()
    _, router_inbox = rig.router(endpoint, heartbeat_seconds=QUICK_HEARTBEAT)
    dealer, dealer_inbox, drafter = rig.dealer(endpoint, heartbeat_seconds=QUICK_HEARTBEAT)
    greet(dealer, dealer_inbox, drafter, router_inbox)
    sleep_holding_the_gil = ctypes.PyDLL(None).sleep
    sent = time.monotonic()
    dealer.send(drafter, b"x")
    sleep_holding_the_gil(2)
    assert sent <= router_inbox.expect(EventKind.MESSAGE).arrived < sent + 2
    assert router_inbox.is_quiet(0) and dealer_inbox.is_quiet(0)


def test_close_wakes_a_waiting_thread_and_may_be_repeated(rig):
    dealer, _, drafter = rig.dealer(rig.endpoint())
    waiter = threading.Thread(target=dealer.receive, args=[float("inf")], daemon=True)
    waiter.start()
    dealer.close()
    dealer.close()
    waiter.join(PATIENCE)
    assert not waiter.is_alive()
    assert not dealer.send(drafter, b"x")
    with pytest.raises(LinkError, match="closed"):
        dealer.connect(rig.endpoint())


@pytest.mark.parametrize("closing", ["router", "dealer"])
def test_close_with_linger_delivers_the_last_words_before_down(rig, closing):
    endpoint = rig.endpoint("ipc")
    router, router_inbox = rig.router(endpoint)
    dealer, dealer_inbox, drafter = rig.dealer(endpoint)
    target = greet(dealer, dealer_inbox, drafter, router_inbox)
    link, peer, inbox = (
        (router, target, dealer_inbox) if closing == "router" else (dealer, drafter, router_inbox)
    )
    payloads = [b"%d" % index * 1000 for index in range(500)]
    assert all(link.send(peer, payload) for payload in payloads)
    link.close(linger=PATIENCE)
    assert all(inbox.payload() == payload for payload in payloads)
    inbox.expect(EventKind.DOWN)


def test_disconnect_forgets_the_peer_and_its_events(rig):
    endpoint = rig.endpoint()
    router, router_inbox = rig.router(endpoint)
    dealer, dealer_inbox, drafter = rig.dealer(endpoint)
    router.send(greet(dealer, dealer_inbox, drafter, router_inbox), b"unread")
    assert is_readable(dealer, PATIENCE)
    dealer.disconnect(drafter)
    assert not is_readable(dealer)
    assert not dealer.send(drafter, b"x")
    router_inbox.expect(EventKind.DOWN)
    assert dealer_inbox.is_quiet()
    assert dealer.connect(endpoint) != drafter


def test_links_leak_no_descriptors_or_threads(rig):
    def use_a_link():
        with Rig() as inner:
            endpoint = inner.endpoint()
            _, router_inbox = inner.router(endpoint)
            greet(*inner.dealer(endpoint), router_inbox)

    def held():
        return len(os.listdir("/proc/self/fd")) + len(os.listdir("/proc/self/task"))

    before = held()
    for _ in range(20):
        use_a_link()
    wait_until(lambda: held() < before + 20)


def test_setup_errors_are_one_line_with_the_fix(rig):
    endpoint = rig.endpoint()
    rig.router(endpoint)
    with pytest.raises(LinkError, match=f"^.*{endpoint}.*in use.*--spectre-zmq-port$"):
        Router([endpoint])
    with Dealer() as dealer, pytest.raises(LinkError, match=r"^.*nonsense.*--spectre-drafters$"):
        dealer.connect("nonsense")
    with pytest.raises(LinkError, match="heartbeat_seconds"):
        Dealer(heartbeat_seconds=0)


def test_ctrl_c_ends_a_wait_and_open_links_do_not_upset_the_exit(rig):
    source = """
import signal, sys, threading
from spectre.link.transport import Router
signal.signal(signal.SIGINT, signal.default_int_handler)
router = Router([sys.argv[1]])
threading.Thread(target=router.receive, args=[600], daemon=True).start()
try:
    print(flush=True)
    router.receive(600)
except KeyboardInterrupt:
    sys.exit(7)
"""
    process = rig.process(source, rig.endpoint())
    process.stdout.readline()
    time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 7


def test_transport_imports_neither_torch_nor_sglang():
    source = "import sys, spectre.link.endpoints; sys.exit('torch' in sys.modules or 'sglang' in sys.modules)"
    subprocess.run([sys.executable, "-c", source], check=True)
