"""A target and a drafter in network namespaces of their own, over CURVE."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from rigs.servers import FORKING, Sglang, assert_whole, eventually
from rigs.traffic import Traffic
from spectre.cli import main
from spectre.link import keys

pytestmark = pytest.mark.server

# From the range set aside for network tests. Each host has a private link to this process for HTTP.
LINK = {"target": "198.18.0.1", "drafter": "198.18.0.2"}
HTTP = {"target": "198.18.1", "drafter": "198.18.2"}
NAMES = {host: f"sp{os.getpid()}{host[0]}" for host in LINK}
STRANGER = """
import sys, zmq
from spectre.link.protocol import Hello, encode
socket = zmq.Context().socket(zmq.DEALER)
socket.linger = 0
if sys.argv[2] != "none":
    socket.curve_serverkey = sys.argv[2].encode()
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
socket.connect(sys.argv[1])
socket.send(encode(Hello("0" * 16, 0, [])), zmq.NOBLOCK)
sys.exit(socket.poll(1500))
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


def inside(host):
    return "ip", "netns", "exec", NAMES[host]


@pytest.fixture
def network():
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    with contextlib.ExitStack() as stack:
        for host, name in NAMES.items():
            try:
                ip(f"netns add {name}")
            except subprocess.CalledProcessError:
                pytest.skip("needs the right to create network namespaces")
            stack.callback(ip, f"netns delete {name}")
            ip(f"link add {name} type veth peer name http netns {name}")
            ip(f"address add {HTTP[host]}.1/30 dev {name}")
            ip(f"link set {name} up")
            ip(f"-n {name} address add {HTTP[host]}.2/30 dev http")
        ip(f"-n {NAMES['target']} link add wire type veth peer name wire netns {NAMES['drafter']}")
        for host, name in NAMES.items():
            ip(f"-n {name} address add {LINK[host]}/30 dev wire")
            for device in ("lo", "http", "wire"):
                ip(f"-n {name} link set {device} up")
        yield


def test_curve_across_hosts_through_a_partition(models, replies, network, tmp_path):
    keys.generate(tmp_path)

    def start(host, model, *flags):
        flags += (
            "--spectre-zmq-addr",
            LINK["drafter"],
            "--spectre-keys",
            tmp_path / host,
            "--enable-metrics",
        )
        place = {"prefix": inside(host), "host": f"{HTTP[host]}.2", "env": {"GLOO_SOCKET_IFNAME": "lo"}}
        return Sglang(f"remote-{host}", model, models.logs, *flags, **place, module=FORKING)

    with (
        start("target", models.target, "--speculative-algorithm=SPECTRE", "--spectre-mode=hybrid") as target,
        start("drafter", models.draft, "--spectre-role=draft") as drafter,
    ):
        drafter.ready()
        with Traffic(target.ready(), replies, 8) as traffic:
            traffic.await_drafts()
            ip(f"-n {NAMES['drafter']} link set wire down")
            eventually(lambda: target.status()["drafters"][0]["state"] == "down")
            traffic.advance(8)
            assert_whole(drafter)
            ip(f"-n {NAMES['drafter']} link set wire up")
            # This process is beyond the target's loopback and has no admin key, so link keys must do.
            for flag in ("--remove-drafter", "--add-drafter"):
                assert main(["control", target.url, flag, f"{LINK['drafter']}:30009"]) == 0
            traffic.await_drafts()
        target_keys = keys.load_target_keys(tmp_path / "target")
        encoded = [keys.z85.encode(key).decode() for key in (target_keys.drafter_key, target_keys.secret_key)]
        for server_key in ("none", encoded[0]):
            failures = drafter.status()["link"]["auth_failures"]
            command = [*inside("target"), sys.executable, "-c", STRANGER, f"tcp://{LINK['drafter']}:30009"]
            # A peer that sees our mechanism first hangs up without naming its own, so it may take a retry.
            for _ in range(12):
                assert subprocess.run([*command, server_key]).returncode == 0
                if drafter.status()["link"]["auth_failures"] > failures:
                    break
            else:
                pytest.fail("the stranger was never counted")
        eventually(lambda: drafter.log.count("refused a connection that is not authorised") == 1)
        for server in (target, drafter):
            shown = server.log + server.get("/metrics").text + server.get("/server_info").text
            assert not any(key in shown for key in encoded)
            assert not any(
                str(tokens[:6])[1:-1] in shown for pair in replies for tokens in pair if tokens[5:]
            )
