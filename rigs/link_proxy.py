"""A TCP proxy on loopback that damages a link on demand."""

import contextlib
import queue
import random
import select
import socket
import threading
import time

_POLL_SECONDS = 0.02
_CHUNK_BYTES = 65536
_CHUNKS_IN_FLIGHT = 256


class LinkProxy:
    """Forwards `port` to `upstream_port`. Each switch acts on both directions and holds until heal()."""

    def __init__(self, upstream_port):
        self._upstream = ("127.0.0.1", upstream_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.corrupted_bytes = 0
        self._lock = threading.Lock()
        self._sockets = set()
        self._closed = False
        self.heal()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def heal(self):
        self._is_cut = False
        self._is_black_hole = False
        self._delay = 0.0
        self._corruption = None

    def cut(self):
        """End every connection, and hang up on new ones."""
        with self._lock:
            self._is_cut = True
            _shut_down(*self._sockets)

    def black_hole(self):
        """Pass nothing on, not even a close. As in a real partition, a stream that survives has no gap."""
        self._is_black_hole = True

    def delay(self, seconds):
        self._delay = seconds

    def corrupt(self, rate, seed=0):
        """Change each byte with probability `rate`."""
        self._corruption = _Corruption(rate, seed) if rate > 0 else None

    def close(self):
        self._closed = True
        self.cut()
        self._acceptor.join()
        self._listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        while not self._closed:
            if select.select([self._listener], [], [], _POLL_SECONDS)[0]:
                with contextlib.suppress(OSError):
                    _spawn(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._upstream) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                if self._is_cut:
                    return
                self._sockets |= {client, server}
            threads = []
            for source, sink in ((client, server), (server, client)):
                chunks = queue.Queue(_CHUNKS_IN_FLIGHT)
                threads += [_spawn(self._read, source, chunks), _spawn(self._write, chunks, sink, source)]
            for thread in threads:
                thread.join()
            with self._lock:
                self._sockets -= {client, server}

    def _read(self, source, chunks):
        with contextlib.suppress(OSError):
            while chunk := source.recv(_CHUNK_BYTES):
                chunks.put((time.monotonic(), chunk))
        chunks.put((time.monotonic(), b""))

    def _write(self, chunks, sink, source):
        while True:
            arrived, chunk = chunks.get()
            self._hold(arrived)
            if not chunk:
                _shut_down(sink, source)
                return
            with self._lock:
                if corruption := self._corruption:
                    chunk, count = corruption.apply(chunk)
                    self.corrupted_bytes += count
            with contextlib.suppress(OSError):
                sink.sendall(chunk)

    def _hold(self, arrived):
        while not self._is_cut:
            left = _POLL_SECONDS if self._is_black_hole else arrived + self._delay - time.monotonic()
            if left <= 0:
                return
            time.sleep(min(left, _POLL_SECONDS))


class _Corruption:
    """Draws the gaps between changed bytes, so that the result does not depend on chunk boundaries."""

    def __init__(self, rate, seed):
        self._rate = rate
        self._random = random.Random(seed)
        self._next = self._gap()

    def apply(self, chunk):
        data, count = bytearray(chunk), 0
        while self._next < len(data):
            data[self._next] ^= self._random.randrange(1, 256)
            self._next += 1 + self._gap()
            count += 1
        self._next -= len(data)
        return data, count

    def _gap(self):
        return int(self._random.expovariate(self._rate) * (1 - self._rate))


def _spawn(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _shut_down(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
