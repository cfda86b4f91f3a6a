"""Bad frames, floods and peers without the right key."""

import contextlib
import random
import resource
import socket

import pytest
import zmq
from zmq.utils import z85

from spectre.link import keys
from spectre.link.events import EventKind
from spectre.link.transport import MAX_MESSAGE_BYTES, MAX_PEERS, LinkError
from tests.link.rig import PATIENCE, Rig, greet, wait_until

NULL_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
BAD_MESSAGES = [[b""], [b"two", b"parts"], [b""] * 50, [bytes(MAX_MESSAGE_BYTES + 1)]]


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("needs 4096 open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def new_keys(directory):
    keys.generate(directory)
    return keys.load_drafter_keys(directory), keys.load_target_keys(directory)


def handled(link):
    counters = link.counters()
    return counters["received"] + counters["dropped_inbound"]


def test_router_drops_and_counts_bad_messages(rig):
    endpoint = rig.endpoint()
    router, inbox = rig.router(endpoint)
    client = rig.pyzmq(zmq.DEALER, endpoint)
    for frames in [*BAD_MESSAGES, [b"good"]]:
        client.send_multipart(frames)
    inbox.expect(EventKind.UP)
    assert inbox.payload() == b"good"
    assert router.counters()["dropped_inbound"] == len(BAD_MESSAGES)


def test_dealer_drops_bad_messages_and_reconnects_after_an_absurd_one(rig):
    endpoint = rig.endpoint()
    server = rig.pyzmq(zmq.ROUTER, endpoint)
    dealer, inbox, drafter = rig.dealer(endpoint)
    inbox.expect(EventKind.UP)
    dealer.send(drafter, b"hello")
    identity, _ = server.recv_multipart()
    for frames in [*BAD_MESSAGES, [b"good"]]:
        server.send_multipart([identity, *frames])
    assert inbox.payload() == b"good"
    assert dealer.counters()["dropped_inbound"] == len(BAD_MESSAGES)
    server.send_multipart([identity, bytes(2 * MAX_MESSAGE_BYTES + 1)])
    inbox.expect(EventKind.DOWN)
    inbox.expect(EventKind.UP)


def test_send_refuses_what_the_peer_would_drop(rig):
    endpoint = rig.endpoint()
    rig.router(endpoint)
    dealer, inbox, drafter = rig.dealer(endpoint)
    inbox.expect(EventKind.UP)
    assert not dealer.send(drafter, b"")
    assert not dealer.send(drafter, bytes(MAX_MESSAGE_BYTES + 1))
    assert not dealer.send(drafter + 1, b"x")
    assert dealer.counters()["dropped_outbound"] == 3


def test_router_survives_bytes_that_are_not_zmtp(rig):
    endpoint = rig.endpoint()
    _, inbox = rig.router(endpoint)
    noise = random.Random(0)
    for prefix in (b"", b"GET / HTTP/1.1\r\n\r\n", NULL_GREETING[:10], NULL_GREETING) * 10:
        address = ("127.0.0.1", int(endpoint.rpartition(":")[2]))
        with socket.create_connection(address) as raw, contextlib.suppress(ConnectionError):
            raw.sendall(prefix + noise.randbytes(noise.randrange(200)))
    greet(*rig.dealer(endpoint), inbox)


@pytest.mark.parametrize(("size", "count", "kept"), [(1, 10_000, 4096), (2**20, 48, 32)])
def test_a_flood_is_bounded_and_crowds_out_neither_peers_nor_its_own_down(rig, size, count, kept):
    endpoint = rig.endpoint()
    router, _ = rig.router(endpoint)
    flooder = rig.pyzmq(zmq.DEALER, endpoint)
    for _ in range(count):
        flooder.send(bytes(size))
    wait_until(lambda: handled(router) == count)
    flooder.close()
    rig.pyzmq(zmq.DEALER, endpoint).send(b"polite")
    wait_until(lambda: handled(router) == count + 1 and router.counters()["disconnects"] == 1)
    events = router.receive()
    assert [event.payload for event in events if event.payload] == [bytes(size)] * kept + [b"polite"]
    assert EventKind.DOWN in [event.kind for event in events]
    assert router.counters()["dropped_inbound"] == count - kept


def flood_until_cut_off(raw):
    """Send one-byte messages faster than any ZMQ socket could."""
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    raw.settimeout(PATIENCE)
    raw.sendall(NULL_GREETING + bytes([4, len(ready)]) + ready)
    answer = b""
    while b"READY" not in answer:
        answer += raw.recv(1000) or pytest.fail("no handshake")
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            raw.sendall(b"\0\1x" * 30_000)


def test_router_cuts_off_a_flood_that_outruns_it(rig):
    endpoint = rig.endpoint("ipc")
    _, inbox = rig.router(endpoint)
    with socket.socket(socket.AF_UNIX) as raw:
        raw.connect(endpoint.removeprefix("ipc://"))
        flood_until_cut_off(raw)
    inbox.skip_to(EventKind.DOWN)
    greet(*rig.dealer(endpoint), inbox)


def test_dealer_cuts_off_a_flood_that_outruns_it(rig):
    endpoint = rig.endpoint("ipc")
    with socket.create_server(endpoint.removeprefix("ipc://"), family=socket.AF_UNIX) as listener:
        _, inbox, _ = rig.dealer(endpoint)
        with listener.accept()[0] as raw:
            flood_until_cut_off(raw)
    inbox.skip_to(EventKind.DOWN)


def test_a_flooder_that_hangs_up_as_a_heartbeat_falls_due_does_not_abort_libzmq(rig):
    source = """
import contextlib, socket, sys, time
from spectre.link.transport import Router
router = Router([sys.argv[1]], heartbeat_seconds=0.005)
ready = b"\\x05READY\\x0bSocket-Type\\0\\0\\0\\x06DEALER"
while router.counters()["connects"] < 30:
    with socket.socket(socket.AF_UNIX) as raw, contextlib.suppress(ConnectionError):
        raw.connect(sys.argv[1].removeprefix("ipc://"))
        raw.sendall(bytes.fromhex(sys.argv[2]) + bytes([4, len(ready)]) + ready)
        time.sleep(0.002)
        raw.sendall(b"\\0\\1x" * 30_000)
    time.sleep(0.03)
    router.receive()
"""
    assert rig.process(source, rig.endpoint("ipc"), NULL_GREETING.hex()).wait(PATIENCE) == 0


def test_peers_are_bounded_and_a_freed_place_is_taken(many_descriptors, rig):
    endpoint = rig.endpoint("ipc")
    router, router_inbox = rig.router(endpoint)
    crowd, crowd_inbox, first = rig.dealer(endpoint)
    for _ in range(MAX_PEERS - 1):
        crowd.connect(endpoint)
    with pytest.raises(LinkError, match="--spectre-drafters"):
        crowd.connect(endpoint)
    for _ in range(MAX_PEERS):
        crowd.send(crowd_inbox.expect(EventKind.UP).peer, b"x")
    wait_until(lambda: handled(router) == MAX_PEERS)
    router.receive()
    late, late_inbox, drafter = rig.dealer(endpoint, heartbeat_seconds=0.5)
    wait_until(lambda: router.counters()["peers_turned_away"] > 0)
    assert late_inbox.is_quiet(0)
    crowd.disconnect(first)
    router_inbox.expect(EventKind.DOWN)
    greet(late, late_inbox, drafter, router_inbox)


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_allowed_targets_talk_over_curve(rig, tmp_path, scheme):
    drafter_keys, target_keys = new_keys(tmp_path)
    endpoint = rig.endpoint(scheme)
    router, router_inbox = rig.router(endpoint, drafter_keys)
    dealer, dealer_inbox, drafter = rig.dealer(endpoint, target_keys)
    router.send(greet(dealer, dealer_inbox, drafter, router_inbox), bytes(MAX_MESSAGE_BYTES))
    assert len(dealer_inbox.payload()) == MAX_MESSAGE_BYTES
    client = rig.pyzmq(
        zmq.DEALER,
        endpoint,
        curve_serverkey=z85.encode(target_keys.drafter_key),
        curve_publickey=z85.encode(target_keys.public_key),
        curve_secretkey=z85.encode(target_keys.secret_key),
    )
    client.send(b"from pyzmq")
    assert router_inbox.skip_to(EventKind.MESSAGE).payload == b"from pyzmq"
    assert router.counters()["auth_failures"] == 0


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
@pytest.mark.parametrize("fault", ["no key", "unlisted key", "wrong drafter key", "drafter without keys"])
def test_keys_that_do_not_fit_get_nothing_and_are_counted(rig, tmp_path, fault, scheme):
    drafter_keys, target_keys = new_keys(tmp_path / "ours")
    _, other = new_keys(tmp_path / "theirs")
    router_keys, dealer_keys = {
        "no key": (drafter_keys, None),
        "unlisted key": (drafter_keys, keys.TargetKeys(other.secret_key, target_keys.drafter_key)),
        "wrong drafter key": (drafter_keys, keys.TargetKeys(target_keys.secret_key, other.drafter_key)),
        "drafter without keys": (None, target_keys),
    }[fault]
    endpoint = rig.endpoint(scheme)
    router, router_inbox = rig.router(endpoint, router_keys)
    dealer, dealer_inbox, drafter = rig.dealer(endpoint, dealer_keys)
    assert dealer_inbox.expect(EventKind.REFUSED).peer == drafter
    assert not dealer.send(drafter, b"prompt")
    wait_until(lambda: router.counters()["auth_failures"] > 0)
    assert router_inbox.is_quiet(0)


def test_a_refusal_is_reported_once_and_ends_when_the_key_is_allowed(rig, tmp_path):
    before, _ = new_keys(tmp_path)
    keys.generate(tmp_path, ["late"])
    endpoint = rig.endpoint()
    router, _ = rig.router(endpoint, before)
    dealer, dealer_inbox, drafter = rig.dealer(endpoint, keys.load_target_keys(tmp_path / "late"))
    dealer_inbox.expect(EventKind.REFUSED)
    wait_until(lambda: dealer.counters()["auth_failures"] >= 2)
    router.close()
    _, router_inbox = rig.router(endpoint, keys.load_drafter_keys(tmp_path))
    greet(dealer, dealer_inbox, drafter, router_inbox)


@pytest.mark.parametrize("tunnelled", [False, True])
def test_a_refusal_ends_with_its_listener_and_the_next_is_reported_again(rig, tmp_path, tunnelled):
    drafter_keys, _ = new_keys(tmp_path)
    endpoint = rig.endpoint()
    router, _ = rig.router(endpoint, drafter_keys)
    dealer, inbox, drafter = rig.dealer(rig.proxy(endpoint)[1] if tunnelled else endpoint)
    inbox.expect(EventKind.REFUSED)
    router.close()
    assert inbox.expect(EventKind.DOWN).peer == drafter
    assert inbox.is_quiet()
    rig.router(endpoint, drafter_keys)
    inbox.expect(EventKind.REFUSED)
    assert dealer.counters()["disconnects"] == 0


def test_corruption_never_passes_curve(rig, tmp_path):
    drafter_keys, target_keys = new_keys(tmp_path)
    endpoint = rig.endpoint()
    _, router_inbox = rig.router(endpoint, drafter_keys)
    proxy, through_proxy = rig.proxy(endpoint)
    dealer, dealer_inbox, drafter = rig.dealer(through_proxy, target_keys)
    greet(dealer, dealer_inbox, drafter, router_inbox)
    proxy.corrupt(0.001)
    dealer.send(drafter, bytes(100_000))
    router_inbox.expect(EventKind.DOWN)


def test_a_tunnel_with_nobody_behind_it_is_no_refusal(rig, tmp_path):
    drafter_keys, target_keys = new_keys(tmp_path)
    endpoint = rig.endpoint()
    _, through_proxy = rig.proxy(endpoint)
    dealer, dealer_inbox, drafter = rig.dealer(through_proxy, target_keys)
    assert dealer_inbox.is_quiet(0.8)
    _, router_inbox = rig.router(endpoint, drafter_keys)
    greet(dealer, dealer_inbox, drafter, router_inbox)
