"""Round trip and message rate of the transport, beside plain pyzmq.

    python -m benchmarks.transport

A client sends to an echo server in another process. In the "busy" rows a second Python thread spins in
the client, as a scheduler would, so every call that gives up the GIL has to win it back. "Arrival" ends
the round trip when the reply is stamped: by the I/O thread for spectre, by Python for pyzmq.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import socket
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zmq
from rich.console import Console
from rich.table import Table

from spectre.bench.results import describe_machine
from spectre.link.endpoints import bind_endpoints
from spectre.link.events import EventKind
from spectre.link.transport import Dealer, Router

FORMAT_VERSION = 1
BATCHES = (1, 128)
IN_FLIGHT = 64
PATIENCE_SECONDS = 30.0
COLUMNS = {
    "p50_us": "p50 µs",
    "p99_us": "p99 µs",
    "arrival_p50_us": "arrival p50 µs",
    "messages_per_second": "messages/s",
}


def payload_bytes(batch: int) -> int:
    return 32 + 24 * batch


class SpectreClient:
    def __init__(self, endpoint: str) -> None:
        self._dealer = Dealer()
        self._peer = self._dealer.connect(endpoint)
        self._await(EventKind.UP)

    def send(self, payload: bytes) -> None:
        if not self._dealer.send(self._peer, payload):
            raise RuntimeError("the link dropped a message")

    def receive(self) -> list[float]:
        """Wait for one or more replies, and return when each arrived."""
        return self._await(EventKind.MESSAGE)

    def close(self) -> None:
        self._dealer.close()

    def _await(self, kind: EventKind) -> list[float]:
        arrivals = [event.arrived for event in self._dealer.receive(PATIENCE_SECONDS) if event.kind is kind]
        if not arrivals:
            raise RuntimeError("the echo server does not answer")
        return arrivals

    @staticmethod
    def echo(endpoints: list[str]) -> None:
        router = Router(endpoints)
        while True:
            for event in router.receive(PATIENCE_SECONDS):
                if event.kind is EventKind.MESSAGE:
                    router.send(event.peer, event.payload)


class PyzmqClient:
    def __init__(self, endpoint: str) -> None:
        self._socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.setsockopt(zmq.RCVTIMEO, int(PATIENCE_SECONDS * 1000))
        self._socket.connect(endpoint)

    def send(self, payload: bytes) -> None:
        self._socket.send(payload)

    def receive(self) -> list[float]:
        self._socket.recv()
        return [time.monotonic()]

    def close(self) -> None:
        self._socket.close(linger=0)

    @staticmethod
    def echo(endpoints: list[str]) -> None:
        router: zmq.Socket = zmq.Context.instance().socket(zmq.ROUTER)
        for endpoint in endpoints:
            router.bind(endpoint)
        while True:
            router.send_multipart(router.recv_multipart())


Client = SpectreClient | PyzmqClient
CLIENTS: dict[str, type[Client]] = {"spectre": SpectreClient, "pyzmq": PyzmqClient}


@contextlib.contextmanager
def connected_clients(client_type: type[Client]) -> Iterator[dict[str, Client]]:
    """Start an echo server, and yield a client for each scheme."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoints = bind_endpoints(*listener.getsockname())
    server = multiprocessing.get_context("spawn").Process(target=client_type.echo, args=(endpoints,))
    with contextlib.ExitStack() as stack:
        server.start()
        stack.callback(Path(endpoints[-1].removeprefix("ipc://")).unlink, missing_ok=True)
        stack.callback(server.join)
        stack.callback(server.terminate)
        clients = {endpoint.partition(":")[0]: client_type(endpoint) for endpoint in endpoints}
        for client in clients.values():
            stack.callback(client.close)
            client.send(b"warm-up")
            client.receive()
        yield clients


@contextlib.contextmanager
def spinning_thread() -> Iterator[None]:
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def measure_round_trips(client: Client, payload: bytes, seconds: float) -> dict[str, float]:
    round_trips, arrivals = [], []
    end = time.monotonic() + seconds
    while (sent := time.monotonic()) < end:
        client.send(payload)
        arrivals.append(client.receive()[0] - sent)
        round_trips.append(time.monotonic() - sent)
    round_trips.sort()
    return {
        "round_trips": len(round_trips),
        "p50_us": 1e6 * statistics.median(round_trips),
        "p99_us": 1e6 * round_trips[int(0.99 * len(round_trips))],
        "arrival_p50_us": 1e6 * statistics.median(arrivals),
    }


def measure_rate(client: Client, payload: bytes, seconds: float) -> float:
    """Echoed messages per second, with up to IN_FLIGHT under way."""
    started = time.monotonic()
    sent = echoed = 0
    while (sending := time.monotonic() - started < seconds) or echoed < sent:
        if sending and sent - echoed < IN_FLIGHT:
            client.send(payload)
            sent += 1
        else:
            echoed += len(client.receive())
    return echoed / (time.monotonic() - started)


def measure(repeats: int, seconds: float) -> list[dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        clients = {name: stack.enter_context(connected_clients(kind)) for name, kind in CLIENTS.items()}
        cells = itertools.product(("idle", "busy"), sorted(clients["spectre"]), BATCHES, CLIENTS)
        rows: list[dict[str, Any]] = [
            {"python": python, "scheme": scheme, "batch": batch, "library": library, "runs": []}
            for python, scheme, batch, library in cells
        ]
        # Repeats are interleaved, so that a noisy moment spoils one run of a row and not all of them.
        for row in rows * repeats:
            client, payload = clients[row["library"]][row["scheme"]], bytes(payload_bytes(row["batch"]))
            with spinning_thread() if row["python"] == "busy" else contextlib.nullcontext():
                run = measure_round_trips(client, payload, 2 * seconds / 3)
                run["messages_per_second"] = measure_rate(client, payload, seconds / 3)
            row["runs"].append(run)
    for row in rows:
        row["payload_bytes"] = payload_bytes(row["batch"])
        for column in COLUMNS:
            values = [run[column] for run in row["runs"]]
            row[column] = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return rows


def print_table(rows: list[dict[str, Any]]) -> None:
    labels = ("python", "scheme", "batch", "library")
    table = Table(*labels, *COLUMNS.values(), caption="Median of the repeats (least–most)")
    for row in rows:
        figures = ("{median:,.0f} ({min:,.0f}–{max:,.0f})".format(**row[column]) for column in COLUMNS)
        table.add_row(*(str(row[label]) for label in labels), *figures)
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.6, help="length of one run of one row")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "transport.json")
    args = parser.parse_args()
    if args.repeats < 1 or args.seconds < 0.01:
        parser.error("--repeats must be at least 1 and --seconds at least 0.01")
    rows = measure(args.repeats, args.seconds)
    print_table(rows)
    settings = {"repeats": args.repeats, "seconds": args.seconds, "in_flight": IN_FLIGHT}
    settings |= {"switch_interval_seconds": sys.getswitchinterval(), "libzmq": zmq.zmq_version()}
    settings["pyzmq"] = zmq.pyzmq_version()
    report = {"version": FORMAT_VERSION, **describe_machine(), "settings": settings, "rows": rows}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(report, indent=1) + "\n")
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
