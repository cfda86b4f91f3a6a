"""From hosts and ports to ZMQ endpoints: where a drafter listens, and where a target finds it.

With neither keys nor the waiver, the link is only an IPC socket in a folder that no other user can enter.
"""

import contextlib
import hashlib
import ipaddress
import logging
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from spectre.link.transport import MAX_PEERS, LinkError
from spectre.settings import Settings

logger = logging.getLogger(__name__)

Address = tuple[str, int]
# Called as resolve(host, port, type=SOCK_STREAM); answers like socket.getaddrinfo.
Resolver = Callable[..., Sequence[tuple[Any, ...]]]

_MAX_SOCKET_PATH_BYTES = 107  # sun_path, less its terminator.
_NOWHERE = "ipc:///dev/null/nowhere"
_GREETING_SECONDS = 0.5
_held_folders: dict[tuple[int, int], int] = {}  # (device, inode) -> a descriptor that stays open


def is_same_user_only(settings: Settings) -> bool:
    return not settings.keys and not settings.insecure


def require_private_folder(host: str, port: int) -> None:
    folder = _ipc_path(_literal_ip(host) or host, port).parent
    if _hold_private(folder) is None:
        raise LinkError(
            f"a link without keys needs {folder} to be a folder that only this user can open; remove it, "
            "set TMPDIR for both servers, or pass --spectre-keys"
        )


def is_loopback(host: str) -> bool:
    """Whether `host` is `localhost` or a loopback address. No name is looked up."""
    ip = _literal_ip(host)
    return ip is not None and ipaddress.ip_address(ip).is_loopback


def replica_ports(settings: Settings, replicas: int) -> range:
    """Where each replica of a drafter listens."""
    return range(settings.zmq_port, settings.zmq_port + replicas)


def bind_endpoints(host: str, port: int) -> list[str]:
    """TCP comes first, so that a port in use fails before a live drafter's IPC socket is replaced."""
    if not 0 < port < 65536:
        raise LinkError(f"SPECTRE cannot listen on port {port}; choose a --spectre-zmq-port from 1 to 65535")
    ip = _literal_ip(host) or next(iter(_look_up(socket.getaddrinfo, host, port)), None)
    if ip is None:
        raise LinkError(
            f"SPECTRE cannot resolve {host!r}; set --spectre-zmq-addr to an address of this machine"
        )
    endpoints = [f"tcp://{display(ip, port)}"]
    if is_loopback(ip):
        path = _ipc_path(ip, port)
        if _hold_private(path.parent):
            endpoints.append(f"ipc://{path}")
        else:
            logger.warning("SPECTRE uses TCP only, as %s is not a folder private to this user", path.parent)
    return endpoints


class Directory:
    """The endpoints of a target's drafters, kept current by a background thread."""

    def __init__(
        self,
        addresses: Sequence[Address],
        resolve: Resolver = socket.getaddrinfo,
        interval: float = 2.0,
        *,
        same_user: bool = False,
    ) -> None:
        self.same_user = same_user
        # A drafter's "host:port" -> its state, where something that is not this user's drafter has the port
        self.strangers: dict[str, str] = {}
        self._addresses = list(dict.fromkeys((host, port) for host, port in addresses))
        self._resolve = resolve
        self._interval = interval
        self._answers: dict[Address, list[str]] = {}
        self._replicas: dict[str, Sequence[int]] = {}  # by a named drafter's "host:port"
        self._writing = threading.Lock()  # Never held during a look-up.
        self._publish()
        self._closed, self._changed = threading.Event(), threading.Event()
        threading.Thread(target=self._follow, name="spectre-directory", daemon=True).start()

    def unresolved(self) -> list[str]:
        """The "name:port" of each name that has not resolved yet."""
        return list(self._unresolved)

    def close(self) -> None:
        """Stop following. A look-up cannot be interrupted, so this does not wait for the thread."""
        self._closed.set()
        self._changed.set()

    def named(self) -> list[str]:
        """Each "host:port" as it was given."""
        return [display(host, port) for host, port in self._addresses]

    def has(self, address: Address) -> bool:
        return _identity(address) in map(_identity, self._addresses)

    def name_behind(self, address: Address) -> str | None:
        """The "name:port" that has resolved to this address, if one has."""
        ip, port = _identity(address)
        names = (name for name in self._addresses if name[1] == port and ip in self._answers.get(name, ()))
        return next((display(*name) for name in names), None)

    def follow_replicas(self, replicas: Mapping[str, Sequence[int]]) -> None:
        """Takes the ports that some entries list. Those of a named one hold until it lists others."""
        if any(ports != self._replicas.get(entry, ()) for entry, ports in replicas.items()):
            with self._writing:
                self._replicas = {**self._replicas, **replicas}
            self._publish()

    def with_listers(self) -> tuple[dict[str, str], dict[str, int]]:
        """Each drafter's endpoint by its "host:port", and the port that listed each replica. Never blocks."""
        return self._entries

    def lister_of(self, address: Address, removed: Sequence[Address]) -> str | None:
        """The drafter, as it was given, that would still bring this address in as a replica."""
        (ip, port), gone = _identity(address), set(map(_identity, removed))
        named = self._named()
        for given in (given for given in self._addresses if _identity(given) not in gone):
            if ip in self._ips_of(given) and port in self._replicas.get(named.get((ip, given[1]), ""), ()):
                return display(*given)
        return None

    def change(self, added: Sequence[Address], removed: Sequence[Address]) -> None:
        """Never blocks: a new name is looked up in the background."""
        with self._writing:
            gone = set(map(_identity, removed))
            kept = [address for address in self._addresses if _identity(address) not in gone]
            known = set(map(_identity, kept))
            new = {_identity(address): address for address in added if _identity(address) not in known}
            self._addresses = [*kept, *new.values()]
            self._answers = {name: ips for name, ips in self._answers.items() if name in kept}
        self._publish()
        self._changed.set()

    def _follow(self) -> None:
        while not self._closed.is_set():
            self._changed.clear()
            self._publish()
            for name in [address for address in self._addresses if _literal_ip(address[0]) is None]:
                if self._closed.is_set():
                    return
                ips = _look_up(self._resolve, *name)
                if ips and ips != self._answers.get(name):
                    with self._writing:
                        self._answers[name] = ips
                    self._publish()
            if self.same_user:
                states = {name: _stranger_at(*address) for address, name in self._displays().items()}
                self.strangers = {name: state for name, state in states.items() if state}
            if not self._closed.is_set():
                self._changed.wait(self._interval)

    def _publish(self) -> None:
        # Replaced whole, so that readers need no lock.
        with self._writing:
            named = self._named()
            self._replicas = {name: self._replicas[name] for name in named.values() if name in self._replicas}
            listers = {display(*address): port for address, port in self._listed(named).items()}
            self._entries, self._unresolved = (self._list_entries(), listers), self._list_unresolved()

    def _list_unresolved(self) -> list[str]:
        return [
            display(host, port)
            for host, port in self._addresses
            if _literal_ip(host) is None and (host, port) not in self._answers
        ]

    def _list_entries(self) -> dict[str, str]:
        endpoint_of = _own_endpoint if self.same_user else _connect_endpoint
        return {name: endpoint_of(*address) for address, name in self._displays().items()}

    def _displays(self) -> dict[Address, str]:
        named = self._named()
        return named | {address: display(*address) for address in self._listed(named)}

    def _named(self) -> dict[Address, str]:
        # Keyed by address, so that a drafter named twice is one entry.
        named: dict[Address, str] = {}
        for host, port in self._addresses:
            for ip in self._ips_of((host, port)):
                named.setdefault((ip, port), display(host if _literal_ip(host) else ip, port))
        return named

    def _listed(self, named: dict[Address, str]) -> dict[Address, int]:
        """Each replica that is not named itself, and its lister's port. None takes a named one's place."""
        listed: dict[Address, int] = {}
        for (ip, port), name in named.items():
            for other in self._replicas.get(name, ()):
                if (ip, other) not in named and len(named) + len(listed) < MAX_PEERS:
                    listed.setdefault((ip, other), port)
        return listed

    def _ips_of(self, given: Address) -> Sequence[str]:
        literal = _literal_ip(given[0])
        return [literal] if literal else self._answers.get(given, ())


def _literal_ip(host: str) -> str | None:
    if host.lower() == "localhost":
        return "127.0.0.1"
    try:
        ip = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return str(getattr(ip, "ipv4_mapped", None) or ip)


def _identity(address: Address) -> Address:
    """The same for two spellings of one address."""
    return _literal_ip(address[0]) or address[0].lower(), address[1]


def _look_up(resolve: Resolver, host: str, port: int) -> list[str]:
    """The addresses of a name, IPv4 first; none if the look-up fails."""
    try:
        answers = resolve(host, port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return []
    ips = {ip for answer in answers if (ip := _literal_ip(answer[4][0]))}
    return sorted(ips, key=lambda ip: (":" in ip, ip))


def display(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _connect_endpoint(ip: str, port: int) -> str:
    if is_loopback(ip) and _has_listener(endpoint := _own_endpoint(ip, port)):
        return endpoint
    return f"tcp://{display(ip, port)}"


def _own_endpoint(ip: str, port: int) -> str:
    """Where only this user can listen."""
    path = _ipc_path(ip, port)
    folder = _hold_private(path.parent)
    return f"ipc://{folder / path.name}" if folder else _NOWHERE


def _stranger_at(ip: str, port: int) -> str | None:
    """Only to tell the operator why there is no drafter. It sends nothing."""
    if not is_loopback(ip) or _has_listener(_own_endpoint(ip, port)):
        return None
    heard = b""
    with contextlib.suppress(OSError), socket.create_connection((ip, port), _GREETING_SECONDS) as probe:
        try:
            heard = probe.recv(1)
        except TimeoutError:
            return "wrong port"
    # Our own drafter takes its port a moment before its socket.
    time.sleep(_GREETING_SECONDS if heard else 0)
    if not heard or _has_listener(_own_endpoint(ip, port)):
        return None
    return "not authorised" if heard == b"\xff" else "wrong port"  # So begins ZMQ's greeting.


def _ipc_path(ip: str, port: int) -> Path:
    # Hosts and containers may share a temporary folder while each has a loopback of its own.
    scope = [ip]
    with contextlib.suppress(OSError):
        scope.append(os.readlink("/proc/self/ns/net"))
        scope.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    digest = hashlib.sha256(" ".join(scope).encode()).hexdigest()[:12]
    name = Path(f"spectre-{os.geteuid()}", f"{port}-{digest}.sock")
    path = tempfile.gettempdir() / name
    return path if len(bytes(path)) <= _MAX_SOCKET_PATH_BYTES else "/tmp" / name


def _hold_private(folder: Path) -> Path | None:
    """Makes the folder, and if no other user can enter it, returns a path that will lead to no other.

    A socket is dialled again and again, and by then another user may have replaced a deleted folder.
    """
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700)
    try:
        descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    status, held = os.fstat(descriptor), None
    if status.st_uid == os.geteuid() and not status.st_mode & 0o077:
        held = _held_folders.setdefault((status.st_dev, status.st_ino), descriptor)
    if held != descriptor:
        os.close(descriptor)
    return None if held is None else Path(f"/proc/self/fd/{held}")


def _has_listener(endpoint: str) -> bool:
    """A killed drafter leaves its file behind, so only a connection can tell."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(endpoint.removeprefix("ipc://"))
    except BlockingIOError:
        return True  # Its backlog is full: paused, but there.
    except OSError:
        return False
    return True
