"""Starts server processes, waits until they answer, and stops them with all their children."""

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from spectre.launch.machine import Placement

START_TIMEOUT_SECONDS = 3600.0  # A first start downloads the model.
STOP_GRACE_SECONDS = 10.0
POLL_SECONDS = 0.1

_NAMES_A_CAUSE = re.compile(r"^[\w.]*(Error|Exception)\b|\berror:|^spectre\b", re.IGNORECASE)
_FOLLOWS_FROM_A_CAUSE = re.compile(r"EOFError|sigquit|Ignore import error|Exception ignored|CancelledError")


class LaunchError(RuntimeError):
    """A server could not be started."""


@dataclass(frozen=True)
class ServerSpec:
    name: str
    command: tuple[str, ...]
    port: int
    placement: Placement
    host: str = "127.0.0.1"
    ready_path: str = "/ready"  # SGLang's /health generates a token and sleeps for a second.
    other_ports: tuple[int, ...] = ()

    @property
    def reachable_host(self) -> str:
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    @property
    def url(self) -> str:
        host = self.reachable_host
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


def sglang_spec(
    name: str,
    model: str,
    port: int,
    placement: Placement,
    flags: Sequence[str] = (),
    *,
    host: str = "127.0.0.1",
    other_ports: tuple[int, ...] = (),
) -> ServerSpec:
    """`flags` come last, so they override what the placement implies."""
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model]
    command += ["--host", host, "--port", str(port), *placement.sglang_flags(), *flags]
    return ServerSpec(name, tuple(command), port, placement, host, other_ports=other_ports)


def check_ports(specs: Iterable[ServerSpec]) -> None:
    owners: dict[int, str] = {}
    for spec in specs:
        for host, port in [(spec.host, spec.port), *(("127.0.0.1", port) for port in spec.other_ports)]:
            if port in owners:
                raise LaunchError(f"port {port} is wanted twice, by the {owners[port]} and the {spec.name}")
            owners[port] = spec.name
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind((host, port))
                except (OSError, OverflowError) as error:
                    raise LaunchError(f"the {spec.name} cannot use port {port} on {host}: {error}") from None


class Server:
    """A server in a process group of its own, so Ctrl-C reaches it only through us."""

    def __init__(
        self, spec: ServerSpec, log_folder: Path, variables: Mapping[str, str] | None = None
    ) -> None:
        self.spec = spec
        log_folder.mkdir(parents=True, exist_ok=True)
        self.log_path = log_folder / f"{spec.name}.log"
        environment = {
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            **spec.placement.environment(),
            **(variables or {}),
        }
        own_cores = os.sched_getaffinity(0)
        # The child inherits this thread's affinity, so it is pinned from its first instruction.
        os.sched_setaffinity(0, spec.placement.cores or own_cores)
        try:
            with self.log_path.open("wb") as log:
                self.process = subprocess.Popen(
                    spec.command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
        except OSError as error:
            raise LaunchError(f"cannot run the {spec.name}: {error}") from None
        finally:
            os.sched_setaffinity(0, own_cores)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def is_ready(self) -> bool:
        connection = http.client.HTTPConnection(self.spec.reachable_host, self.spec.port, timeout=2)
        try:
            connection.request("GET", self.spec.ready_path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    def log_tail(self, size: int = 65536) -> list[str]:
        with self.log_path.open("rb") as log:
            log.seek(max(0, self.log_path.stat().st_size - size))
            return [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]

    def cause_of_exit(self) -> str:
        lines = [line for line in self.log_tail() if not _FOLLOWS_FROM_A_CAUSE.search(line)]
        causes = [line for line in lines if not line[0].isspace() and _NAMES_A_CAUSE.search(line)]
        if causes:
            cause = causes[-1]
        elif self.process.returncode == -signal.SIGKILL:
            cause = "it was killed, perhaps for lack of memory"
        else:
            cause = f"exit status {self.process.returncode}" + "".join(f" after: {x}" for x in lines[-1:])
        return f"{cause.strip()[:500]} (log: {self.log_path})"

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def stop_servers(servers: Sequence[Server]) -> None:
    try:
        for server in servers:
            server.signal_group(signal.SIGCONT)
            # The leader alone: SGLang takes a child's death for a crash.
            server.process.terminate()
        deadline = time.monotonic() + STOP_GRACE_SECONDS
        while any(server.is_running() for server in servers) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)
    finally:
        for server in servers:
            server.signal_group(signal.SIGKILL)
        for server in servers:
            server.process.wait()


def start_servers(
    specs: Sequence[ServerSpec],
    log_folder: Path,
    on_wait: Callable[[Sequence[Server]], None] = lambda waiting: None,
    timeout: float = START_TIMEOUT_SECONDS,
    variables: Mapping[str, str] | None = None,
) -> list[Server]:
    """Return once all are ready. If one fails, or on Ctrl-C, none is left running."""
    check_ports(specs)
    deadline = time.monotonic() + timeout
    servers: list[Server] = []
    try:
        for spec in specs:
            # Servers that share a GPU size their pools from its free memory, so they take turns.
            if any(set(spec.placement.gpus) & set(other.spec.placement.gpus) for other in servers):
                _await_ready(servers, on_wait, deadline)
            servers.append(Server(spec, log_folder, variables))
        _await_ready(servers, on_wait, deadline)
    except BaseException:
        stop_servers(servers)
        raise
    return servers


def _await_ready(servers: list[Server], on_wait: Callable[[Sequence[Server]], None], deadline: float) -> None:
    waiting = servers
    while waiting := [server for server in waiting if not server.is_ready()]:
        for server in servers:
            if not server.is_running():
                raise LaunchError(f"the {server.spec.name} failed to start: {server.cause_of_exit()}")
        if time.monotonic() > deadline:
            raise LaunchError(
                f"the {waiting[0].spec.name} was not ready in time (log: {waiting[0].log_path})"
            )
        on_wait(waiting)
        time.sleep(POLL_SECONDS)
