"""A process of another local user, who plays a drafter or a target on sockets that the test names."""

import contextlib
import os
import subprocess
import sys

import pytest

from spectre.link.protocol import Hello, encode

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")

_PEER = """
import os, select, sys, zmq
side, hello, *endpoints = sys.argv[1:]
os.setgroups([]), os.setgid(65534), os.setuid(65534)
sockets = [zmq.Context.instance().socket(zmq.ROUTER if side == "drafter" else zmq.DEALER) for _ in endpoints]
for socket, endpoint in zip(sockets, endpoints):
    socket.linger = 0
    if side == "drafter":
        if endpoint.startswith("ipc://"):
            os.makedirs(os.path.dirname(endpoint[6:]), 0o700)
        socket.bind(endpoint)
    else:
        socket.connect(endpoint)
        socket.send(bytes.fromhex(hello), zmq.NOBLOCK)
print("ready", flush=True)
while not select.select([sys.stdin], [], [], 0.02)[0]:
    if zmq.select(sockets, [], [], 0)[0]:
        sys.exit(1)
"""


@contextlib.contextmanager
def other_user(side, *endpoints):
    """Yields a function that says whether a message has reached them."""
    command = [sys.executable, "-c", _PEER, side, encode(Hello("0" * 16, 0, [])).hex(), *endpoints]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        yield lambda: process.poll() is not None
