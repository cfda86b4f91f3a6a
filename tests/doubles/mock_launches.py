"""Makes launched servers the mock, by putting a fake `sglang` package first on the children's path."""

import json
import os
import random
import shutil
import socket
import sys
import time
from pathlib import Path

import psutil

from tests.doubles import mock_server


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def _first_of_ten_free_ports():
    while True:
        first = random.SystemRandom().randrange(12000, 20000, 10)
        try:
            for port in range(first, first + 10):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first


class MockLaunches:
    def __init__(self, folder: Path, monkeypatch):
        package = folder / "fake" / "sglang"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        script = shutil.copyfile(mock_server.__file__, package / "launch_server.py")
        self.llama_server = folder / "llama-server"
        self.llama_server.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n')
        self.llama_server.chmod(0o755)
        self._events = folder / "events.jsonl"
        self._events.touch()
        monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
        monkeypatch.setenv("MOCK_EVENTS", str(self._events))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        self.port = _first_of_ten_free_ports()
        self.flags = ["--port", str(self.port), "--log-dir", str(folder / "logs")]

    def events(self, kind):
        return [e for e in map(json.loads, self._events.read_text().splitlines()) if e["event"] == kind]

    def pids(self, role):
        return next(start["pids"] for start in self.events("start") if start["role"] == role)

    def assert_all_stopped(self):
        wait_until(
            lambda: not any(is_running(pid) for start in self.events("start") for pid in start["pids"]), 5
        )
