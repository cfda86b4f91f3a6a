"""Restarts, pauses and damaged links."""

import signal
import time

import pytest
import zmq

from spectre.link.events import EventKind
from spectre.link.transport import MAX_MESSAGE_BYTES
from tests.link.rig import PATIENCE, QUICK_HEARTBEAT, Rig, greet, pause, wait_until

# Both print the start of each message, and send no heartbeats of their own.
PYZMQ_ROUTER = """
import sys, zmq
peer = zmq.Context().socket(zmq.ROUTER)
peer.bind(sys.argv[1])
while True:
    print(peer.recv_multipart()[1][:5].decode(), flush=True)
"""
PYZMQ_DEALER = """
import sys, zmq
peer = zmq.Context().socket(zmq.DEALER)
peer.connect(sys.argv[1])
peer.send(b"hello")
while True:
    print(peer.recv()[:5].decode(), flush=True)
"""


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_dealer_may_start_first_and_outlives_its_routers(rig, scheme):
    endpoint = rig.endpoint(scheme)
    dealer, dealer_inbox, drafter = rig.dealer(endpoint)
    assert dealer_inbox.is_quiet()
    for _ in range(3):
        assert not dealer.send(drafter, b"stale")
        router, router_inbox = rig.router(endpoint)
        greet(dealer, dealer_inbox, drafter, router_inbox)
        router.close()
        assert dealer_inbox.expect(EventKind.DOWN).peer == drafter


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_dealer_follows_a_killed_and_restarted_process(rig, scheme):
    endpoint = rig.endpoint(scheme)
    dealer, inbox, drafter = rig.dealer(endpoint)
    for _ in range(2):
        process = rig.process(PYZMQ_ROUTER, endpoint)
        inbox.expect(EventKind.UP)
        dealer.send(drafter, b"hello")
        assert process.stdout.readline() == "hello\n"
        process.kill()
        process.wait()
        inbox.expect(EventKind.DOWN)


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_router_never_reuses_a_peer_id_or_misses_a_departure(rig, scheme):
    endpoint = rig.endpoint(scheme)
    router, inbox = rig.router(endpoint)
    for _ in range(50):  # Quick enough that descriptors are reused while old messages wait.
        dealer, dealer_inbox, drafter = rig.dealer(endpoint)
        dealer_inbox.expect(EventKind.UP)
        dealer.send(drafter, b"x")
        dealer.close(linger=PATIENCE)
    lives = {}
    for _ in range(150):
        event = inbox.next()
        lives.setdefault(event.peer, []).append(event.kind)
    assert list(lives.values()) == [[EventKind.UP, EventKind.MESSAGE, EventKind.DOWN]] * 50
    assert not any(router.send(peer, b"x") for peer in lives)


def test_a_twin_cannot_take_over_a_peer(rig):
    endpoint = rig.endpoint("ipc")
    router, inbox = rig.router(endpoint, heartbeat_seconds=QUICK_HEARTBEAT)
    original = rig.pyzmq(zmq.DEALER, endpoint, identity=b"fixed")
    original.send(b"first")
    peer = inbox.skip_to(EventKind.MESSAGE).peer
    rig.pyzmq(zmq.DEALER, endpoint, identity=b"fixed")
    assert inbox.is_quiet()
    router.send(peer, b"private")
    assert original.recv() == b"private"


def test_each_connection_has_a_fresh_identity_and_no_message_meant_for_the_last(rig):
    endpoint = rig.endpoint()
    server = rig.pyzmq(zmq.ROUTER, endpoint)
    proxy, through_proxy = rig.proxy(endpoint)
    dealer, inbox, drafter = rig.dealer(through_proxy)
    inbox.expect(EventKind.UP)
    dealer.send(drafter, b"first")
    first_identity, _ = server.recv_multipart()
    proxy.cut()
    proxy.heal()
    wait_until(lambda: dealer.counters()["connects"] == 2)
    assert not dealer.send(drafter, b"sent before the DOWN was seen")
    inbox.expect(EventKind.DOWN)
    inbox.expect(EventKind.UP)
    dealer.send(drafter, b"second")
    identity, payload = server.recv_multipart()
    assert payload == b"second" and identity != first_identity


def test_default_heartbeat_reports_a_partition_on_both_sides_and_it_heals(rig):
    endpoint = rig.endpoint()
    _, router_inbox = rig.router(endpoint)
    proxy, through_proxy = rig.proxy(endpoint)
    dealer, dealer_inbox, drafter = rig.dealer(through_proxy)
    first = greet(dealer, dealer_inbox, drafter, router_inbox)
    started = time.monotonic()
    proxy.black_hole()
    for inbox in (dealer_inbox, router_inbox):
        assert inbox.expect(EventKind.DOWN).arrived - started < 8  # 4 s on a quiet machine.
    proxy.heal()
    assert greet(dealer, dealer_inbox, drafter, router_inbox) != first


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
@pytest.mark.parametrize("backlog", [0, 200])
def test_paused_router_goes_down_and_gets_no_backlog_on_resuming(rig, scheme, backlog):
    endpoint = rig.endpoint(scheme)
    process = rig.process(PYZMQ_ROUTER, endpoint)
    dealer, inbox, drafter = rig.dealer(endpoint, heartbeat_seconds=QUICK_HEARTBEAT)
    inbox.expect(EventKind.UP)
    pause(process)
    # No whole message of this size fits the kernel's buffers, and no ping fits behind it.
    stale = b"stale".ljust(MAX_MESSAGE_BYTES)
    accepted = sum(dealer.send(drafter, stale) for _ in range(backlog))
    assert accepted <= 4 + 16 + 1  # Our queue, libzmq's queue and the message under way.
    inbox.expect(EventKind.DOWN)
    process.send_signal(signal.SIGCONT)
    inbox.expect(EventKind.UP)
    dealer.send(drafter, b"fresh")
    assert process.stdout.readline() == "fresh\n"


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
@pytest.mark.parametrize("backlog", [0, 3])
def test_paused_dealer_goes_down_and_holds_up_no_other(rig, scheme, backlog):
    endpoint = rig.endpoint(scheme)
    router, inbox = rig.router(endpoint, heartbeat_seconds=QUICK_HEARTBEAT)
    healthy = rig.pyzmq(zmq.DEALER, endpoint)
    healthy.send(b"hello")
    healthy_peer = inbox.skip_to(EventKind.MESSAGE).peer
    process = rig.process(PYZMQ_DEALER, endpoint)
    paused_peer = inbox.skip_to(EventKind.MESSAGE).peer
    pause(process)
    for _ in range(backlog):
        router.send(paused_peer, bytes(MAX_MESSAGE_BYTES))
    router.send(healthy_peer, b"x")
    assert healthy.recv() == b"x"
    assert inbox.expect(EventKind.DOWN).peer == paused_peer


def test_linger_is_a_limit(rig):
    endpoint = rig.endpoint("ipc")
    process = rig.process(PYZMQ_ROUTER, endpoint)
    dealer, inbox, drafter = rig.dealer(endpoint, heartbeat_seconds=600)
    inbox.expect(EventKind.UP)
    pause(process)
    accepted = sum(dealer.send(drafter, bytes(1000)) for _ in range(20_000))
    assert accepted < 10_000
    assert dealer.counters()["dropped_outbound"] == 20_000 - accepted
    started = time.monotonic()
    dealer.close(linger=0.2)
    assert 0.2 <= time.monotonic() - started < PATIENCE


def test_a_slow_link_stays_up(rig):
    endpoint = rig.endpoint()
    _, router_inbox = rig.router(endpoint)
    proxy, through_proxy = rig.proxy(endpoint)
    dealer, dealer_inbox, drafter = rig.dealer(through_proxy)
    greet(dealer, dealer_inbox, drafter, router_inbox)
    proxy.delay(0.3)
    sent = time.monotonic()
    dealer.send(drafter, b"x")
    assert router_inbox.expect(EventKind.MESSAGE).arrived - sent >= 0.3


def test_link_recovers_from_corruption(rig):
    endpoint = rig.endpoint()
    router, _ = rig.router(endpoint, heartbeat_seconds=QUICK_HEARTBEAT)
    proxy, through_proxy = rig.proxy(endpoint)
    dealer, _, drafter = rig.dealer(through_proxy, heartbeat_seconds=QUICK_HEARTBEAT)

    def echo(payload):
        dealer.send(drafter, payload)
        for event in router.receive():
            router.send(event.peer, event.payload)
        return payload in [event.payload for event in dealer.receive()]

    wait_until(lambda: echo(b"before"))
    proxy.corrupt(0.05, seed=1)
    wait_until(lambda: not echo(b"hurt") and dealer.counters()["disconnects"] > 0)
    assert proxy.corrupted_bytes > 0
    proxy.heal()
    wait_until(lambda: echo(b"after"))
