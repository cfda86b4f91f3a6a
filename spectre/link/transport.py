"""The link between targets and drafters: opaque messages, moved by a C++ thread that never takes the GIL.

Nothing that a peer does raises here. Every queue is bounded (csrc/bounds.h), and what does not fit is
dropped and counted. All methods are thread-safe.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator, Sequence
from typing import TypeVar

from spectre import _link
from spectre.link.events import Event, EventKind
from spectre.link.keys import DrafterKeys, TargetKeys

MAX_MESSAGE_BYTES = _link.MAX_MESSAGE_BYTES
MAX_PEERS = _link.MAX_PEERS
# A peer is DOWN three intervals after a heartbeat that it did not answer.
HEARTBEAT_SECONDS = 1.0

_FIXES = {
    errno.EADDRINUSE: "stop the process that holds it or choose another --spectre-zmq-port",
    errno.EACCES: "choose a --spectre-zmq-port above 1023",
    errno.EADDRNOTAVAIL: "set --spectre-zmq-addr to an address of this machine",
    errno.ENODEV: "set --spectre-zmq-addr to an address of this machine",
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
    errno.EUSERS: "name fewer in --spectre-drafters",
    errno.EBADF: "create a new one",
    errno.ENOSYS: "install pyzmq from a wheel: pip install --force-reinstall --only-binary pyzmq pyzmq",
}


class LinkError(Exception):
    """The link cannot be set up on this side. The message is one line, with cause and fix."""


_KINDS = tuple(EventKind)
_Self = TypeVar("_Self", bound="_Link")


class _Link:
    _native: _link.Link

    def send(self, peer: int, payload: bytes) -> bool:
        """Queue a message without blocking; False if it was dropped.

        It is dropped if it is empty or too large, if the queue is full, or if the peer is down. After a
        DOWN, the peer counts as down at least until receive() has returned that event.
        """
        return self._native.send(peer, payload)

    def receive(self, timeout: float = 0.0) -> list[Event]:
        """Return all queued events, waiting up to `timeout` seconds for the first."""
        events = self._native.receive(timeout)
        if not events:
            return []
        return [Event(_KINDS[kind], peer, payload, arrived) for kind, peer, payload, arrived in events]

    def fileno(self) -> int:
        """A descriptor that is readable exactly while events are queued. Poll it; never read it."""
        return self._native.fileno()

    def counters(self) -> dict[str, int]:
        return self._native.counters()

    def close(self, linger: float = 0.0) -> None:
        """Flush for at most `linger` seconds and release the sockets. Later calls do nothing."""
        self._native.close(linger)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Router(_Link):
    """The drafter's end. Each connection is a new peer, reported UP just before its first message.

    With `same_user` it serves only its IPC socket. It still holds its port, against a second drafter and so
    that others' targets can tell why they get nothing, but under a key that nobody has.
    """

    def __init__(
        self,
        endpoints: Sequence[str],
        keys: DrafterKeys | None = None,
        *,
        same_user: bool = False,
        heartbeat_seconds: float = HEARTBEAT_SECONDS,
    ) -> None:
        private = [name for name in endpoints if name.startswith("ipc://")]
        self._socket_files = [name.removeprefix("ipc://") for name in private]
        self._locked: _link.Router | None = None
        with _setting_up():
            _prepare(heartbeat_seconds, encrypted=same_user or keys is not None)
            if same_user:
                if not private:
                    raise LinkError("SPECTRE has no private socket to listen on; pass --spectre-keys")
                ports, endpoints = [name for name in endpoints if name not in private], private
                self._locked = _link.Router(ports, _link.RouterKeys(os.urandom(32), set()), heartbeat_seconds)
            native_keys = _link.RouterKeys(keys.secret_key, set(keys.target_keys)) if keys else None
            self._native = _link.Router(list(endpoints), native_keys, heartbeat_seconds)
            for path in self._socket_files:
                os.chmod(path, 0o600)

    def counters(self) -> dict[str, int]:
        counters = super().counters()
        if self._locked is not None:
            counters["auth_failures"] += self._locked.counters()["auth_failures"]
        return counters

    def close(self, linger: float = 0.0) -> None:
        # While we hold the port, no successor can have put its own socket at these paths.
        paths, self._socket_files = self._socket_files, []
        for path in paths:
            with contextlib.suppress(OSError):
                os.unlink(path)
        if self._locked is not None:
            self._locked.close(0.0)
        super().close(linger)


class Dealer(_Link):
    """The target's end: one socket per drafter, all on one I/O thread."""

    _native: _link.Dealer

    def __init__(
        self, keys: TargetKeys | None = None, *, heartbeat_seconds: float = HEARTBEAT_SECONDS
    ) -> None:
        with _setting_up():
            _prepare(heartbeat_seconds, encrypted=keys is not None)
            native_keys = (
                _link.DealerKeys(keys.public_key, keys.secret_key, keys.drafter_key) if keys else None
            )
            self._native = _link.Dealer(native_keys, heartbeat_seconds)

    def connect(self, endpoint: str) -> int:
        """Keep a connection to `endpoint`. The peer id returned stays the same across reconnects."""
        with _setting_up():
            return self._native.connect(endpoint)

    def disconnect(self, peer: int) -> None:
        """Forget a peer, with all that is queued for or from it. No event of it follows, not even DOWN."""
        self._native.disconnect(peer)


@contextlib.contextmanager
def _setting_up() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = _FIXES.get(
            error.errno or 0, "check --spectre-zmq-addr, --spectre-zmq-port and --spectre-drafters"
        )
        raise LinkError(f"SPECTRE {error.strerror}; {fix}") from None


def _prepare(heartbeat_seconds: float, *, encrypted: bool) -> None:
    if not 0.001 <= heartbeat_seconds <= 3600:
        raise LinkError(f"heartbeat_seconds is {heartbeat_seconds}; choose a value from 0.001 to 3600")
    has_curve = _load_libzmq()
    if encrypted and not has_curve:
        raise OSError(errno.ENOSYS, "cannot encrypt the link: this libzmq lacks CURVE")


@functools.cache
def _load_libzmq() -> bool:
    """Share pyzmq's copy of libzmq with the extension, and say whether it has CURVE."""
    import zmq
    from zmq.backend.cython import _zmq

    if zmq.zmq_version_info() < (4, 3):
        raise OSError(errno.ENOSYS, f"needs libzmq 4.3 or later, not {zmq.zmq_version()}")
    _link.load_libzmq(_zmq.__file__)
    return zmq.has("curve")
