"""Slows a server that we started, by pausing it for part of every few milliseconds."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

import psutil

from spectre.launch.servers import Server

RUN_SLICE_SECONDS = 0.004  # Well under a CPU draft step, and long enough for the timer to be accurate.


def _signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@contextlib.contextmanager
def throttled(server: Server, slowdown: float) -> Iterator[None]:
    family = psutil.Process(server.process.pid).children(recursive=True)
    # Waking the idle HTTP processes as well would take time from the scheduler.
    schedulers = [child.pid for child in family if "scheduler" in " ".join(child.cmdline())]
    pids = schedulers or [server.process.pid, *(child.pid for child in family)]
    finished = threading.Event()

    def cycle() -> None:
        while not finished.wait(RUN_SLICE_SECONDS):
            _signal_all(pids, signal.SIGSTOP)
            finished.wait(RUN_SLICE_SECONDS * (slowdown - 1))
            _signal_all(pids, signal.SIGCONT)

    thread = threading.Thread(target=cycle, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
