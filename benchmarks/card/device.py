"""A device that works off a queue in real time, with the streams and events of `torch.cuda`.

Results are computed at once, but the host may have them only when the device would. It finds no race
between streams, and no wait for a copy from memory that is not pinned.
"""

from __future__ import annotations

import math
import os
import time
from typing import Any, BinaryIO

import torch

from benchmarks.card.log import ENTRY

_NAP_SECONDS, _SPIN_SECONDS = 2e-5, 2e-4  # A nap may overshoot by the second.
_MOST_UNWRITTEN = 16


class EarlyRead(RuntimeError):
    """On a card, the host would have read memory that is not written yet."""


class _Device:
    def __init__(self) -> None:
        self.log: BinaryIO | None = None
        self.schedule = -1  # the open file of the kernel's statistics for the scheduler's thread
        self.nap = _NAP_SECONDS
        self.free_at = 0.0
        self.reached = 0.0  # the latest of its times that the host has waited for
        self.blocking_reads = 0
        self._unwritten: list[tuple[float, ...]] = []
        self._waiting_cpu = self._woke_cpu = 0.0

    def launch(self, now: float, seconds: float, requests: int, cached: int, rows: int) -> None:
        stream, host = torch.cpu.current_stream(), time.thread_time() - self._waiting_cpu
        start = max(now, stream.free_at, self.free_at)
        exposed = min(start - self.free_at, host - self._woke_cpu)
        self.free_at = stream.free_at = start + seconds
        self._unwritten.append(
            (start, self.free_at, requests, cached, rows, exposed, host, self.blocking_reads)
        )
        if len(self._unwritten) >= _MOST_UNWRITTEN:
            self.write_log()

    def write_log(self) -> None:
        """If it can be, while the host has nothing else to do."""
        if self.log and self._unwritten:
            queued = int(os.pread(self.schedule, 64, 0).split()[1]) / 1e9
            self.log.write(b"".join(ENTRY.pack(*entry, queued) for entry in self._unwritten))
        self._unwritten.clear()

    def wait_until(self, moment: float) -> None:
        """CUDA would spin. Naps keep the core awake too, and leave it to the link's threads."""
        self.reached = max(self.reached, moment)
        if moment > time.monotonic():
            began = time.thread_time()
            if moment - time.monotonic() > 2 * _SPIN_SECONDS:
                self.write_log()
            while (left := moment - time.monotonic() - _SPIN_SECONDS) > 0:
                time.sleep(min(left, self.nap))
            while time.monotonic() < moment:
                pass
            self._woke_cpu = began - self._waiting_cpu
            self._waiting_cpu += time.thread_time() - began


DEVICE = _Device()


class Stream:
    def __init__(self, priority: int = 0) -> None:
        self.free_at = 0.0

    def wait_stream(self, stream: Stream) -> None:
        self.free_at = max(self.free_at, stream.free_at)

    def wait_event(self, event: Event) -> None:
        self.free_at = max(self.free_at, event.at)

    def synchronize(self) -> None:
        DEVICE.wait_until(self.free_at)


class Event:
    def __init__(self, enable_timing: bool = False, **_: Any) -> None:
        self.at = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self.at = max(time.monotonic(), (stream or torch.cpu.current_stream()).free_at)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or torch.cpu.current_stream()).wait_event(self)

    def synchronize(self) -> None:
        DEVICE.wait_until(self.at)

    def query(self) -> bool:
        if is_done := self.at <= time.monotonic():
            self.synchronize()
        return is_done

    def elapsed_time(self, end: Event) -> float:
        if not (self.query() and end.query()):
            raise EarlyRead("an event was timed before the device reached it")
        return 1e3 * (end.at - self.at)


_Tensor = torch.Tensor
_READS = {
    *(_Tensor.tolist, _Tensor.item, _Tensor.numpy, _Tensor.cpu, _Tensor.__array__),
    *(_Tensor.__bool__, _Tensor.__int__, _Tensor.__index__, _Tensor.__float__),
    *(_Tensor.nonzero, torch.nonzero, _Tensor.unique, torch.unique, torch.equal),
}


class OnDevice(torch.Tensor):
    """A forward's result, or what was computed from one. To read it is to wait for the current stream."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is _Tensor.to and "cpu" in (*args[1:2], kwargs.get("device")):
                return _copy_to_host(func(*args, **kwargs), kwargs.get("non_blocking", False))
            result = func(*args, **kwargs)
            if func in _READS:
                _block()
                return result.clone() if func is _Tensor.cpu else result
        if func is _Tensor.__setitem__:
            result = args[0]
        for part in result if isinstance(result, tuple) else (result,):
            if type(part) is _Tensor:
                part.__class__ = cls
        return None if func is _Tensor.__setitem__ else result


class _Arriving(torch.Tensor):
    """The host's end of a copy that did not block."""

    at: float

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        is_early = any(isinstance(arg, cls) and arg.at > DEVICE.reached for arg in args)
        if is_early and not isinstance(result, torch.Size | torch.dtype | torch.device):
            raise EarlyRead("the host read a copy from the device without waiting for an event after it")
        return result


def _block() -> None:
    stream = torch.cpu.current_stream()
    DEVICE.blocking_reads += stream.free_at > time.monotonic()
    DEVICE.wait_until(stream.free_at)


def _copy_to_host(tensor: torch.Tensor, non_blocking: bool) -> torch.Tensor:
    copy = tensor.clone()
    if non_blocking:
        copy.__class__, copy.at = _Arriving, max(time.monotonic(), torch.cpu.current_stream().free_at)
    else:
        _block()
    return copy


def install(log: BinaryIO, shares_core: bool) -> None:
    """Makes it this process's `torch.cpu`."""
    DEVICE.log, DEVICE.schedule = log, os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    if shares_core:  # Naps would take it from the others.
        DEVICE.nap = math.inf
    torch.cpu.Stream, torch.cpu.Event = Stream, Event
    torch.cpu._default_cpu_stream = torch.cpu._current_stream = Stream()
    torch.cpu.synchronize = lambda device=None: DEVICE.wait_until(DEVICE.free_at)
    torch.cpu.is_current_stream_capturing = lambda: False
