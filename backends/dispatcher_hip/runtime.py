"""Checked calls of the HIP runtime."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dispatcher.errors import LaunchError
from dispatcher_hip.libraries import Library

_RELAXED_CAPTURE = 2
_EVENT_WITHOUT_TIMING = 2


class HipError(LaunchError):
    """A HIP call failed."""

    status = ""
    """Such as `hipErrorOutOfMemory`."""


class HipRuntime:
    def __init__(self, library: Library) -> None:
        self.api = library.api
        # hip-python treats this call's argument as a result, and passes an uninitialised mode.
        self._exchange_capture_mode = ctypes.CDLL(str(library.path)).hipThreadExchangeStreamCaptureMode

    def call(self, name: str, *arguments: Any) -> Any:
        """What the call gives beside its status: None, a value, or a list of several."""
        try:
            status, *results = getattr(self.api, name)(*arguments)
        except (RuntimeError, ValueError) as error:  # No such symbol, or a status unknown to hip-python.
            raise HipError(f"{name} failed: {error}") from error
        if status:
            raise self.error(name, status)
        return results[0] if len(results) == 1 else results or None

    def error(self, call: str, status: Any) -> HipError:
        # The thread's last error stays until it is read, and PyTorch would report it as its own.
        with suppress(ValueError):
            self.api.hipGetLastError()
        error = HipError(f"{call} failed: {self.api.hipGetErrorString(status)[-1]} ({status.name})")
        error.status = status.name
        return error

    def capture_id(self, stream: int) -> int | None:
        """Names the graph that the stream is being captured in, if any."""
        if stream == 0:  # It cannot be captured, and to ask is an error while another stream is.
            return None
        status, identifier = self.call("hipStreamGetCaptureInfo", stream)
        return identifier if status else None

    @contextmanager
    def on_device(self, index: int) -> Iterator[None]:
        before = self.call("hipGetDevice")
        if before == index:
            yield
            return
        self.call("hipSetDevice", index)
        try:
            yield
        finally:
            self.call("hipSetDevice", before)

    @contextmanager
    def event(self, timed: bool) -> Iterator[Any]:
        """On the current device. Work that already waits for it is not affected by its end."""
        event = self.call("hipEventCreateWithFlags", 0 if timed else _EVENT_WITHOUT_TIMING)
        try:
            yield event
        finally:
            self.api.hipEventDestroy(event)

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Lets this thread allocate while any stream is being captured, which would otherwise fail."""
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self._exchange(mode)
        try:
            yield
        finally:
            self._exchange(mode)

    def _exchange(self, mode: ctypes.c_int) -> None:
        status = self._exchange_capture_mode(ctypes.byref(mode))
        if status:
            raise self.error("hipThreadExchangeStreamCaptureMode", self.api.hipError_t(status))


class Mark:
    """A place in a stream of the current device. Calling it tells whether the work before it has ended."""

    def __init__(self, runtime: HipRuntime, stream: int) -> None:
        self._runtime, self._stream = runtime, stream
        self._event = runtime.call("hipEventCreateWithFlags", _EVENT_WITHOUT_TIMING)
        weakref.finalize(self, runtime.api.hipEventDestroy, self._event).atexit = False
        runtime.call("hipEventRecord", self._event, stream)

    def __call__(self) -> bool:
        try:
            # HIP invalidates a capture if asked about any event of that stream, even one from before it.
            if self._runtime.capture_id(self._stream) is not None:
                return False
            with self._runtime.beside_captures():
                self._runtime.call("hipEventQuery", self._event)
        except HipError as error:
            # That is a destroyed stream, whose work has ended. In any other doubt, memory must stay alive.
            return error.status == "hipErrorContextIsDestroyed"
        return True


class _FaultsAsErrors:
    """ROCm 7 turns a kernel's fault into an error only if the process may not dump core; else it aborts.

    Containers often allow core dumps. The limit is the whole process's, so the last thread restores it.
    """

    def __init__(self) -> None:
        self._lock, self._threads, self._limits = threading.Lock(), 0, (0, 0)

    def __enter__(self) -> None:
        import resource  # Windows has none, and every process that lists the plugins imports this module.

        with self._lock:
            if not self._threads:
                self._limits = resource.getrlimit(resource.RLIMIT_CORE)
                if os.environ.get("HIP_SKIP_ABORT_ON_GPU_ERROR") != "0":
                    resource.setrlimit(resource.RLIMIT_CORE, (0, self._limits[1]))
            self._threads += 1

    def __exit__(self, *_: object) -> None:
        import resource

        with self._lock:
            self._threads -= 1
            if not self._threads:
                resource.setrlimit(resource.RLIMIT_CORE, self._limits)


faults_as_errors = _FaultsAsErrors()
