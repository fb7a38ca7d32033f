"""A worker process that can crash or hang without harm, and that never outlives its parent."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, TypeVar

from dispatcher.errors import LaunchError
from dispatcher.validation.report import Status

T = TypeVar("T")

_START_SECONDS = 120
# Not `multiprocessing`: its spawn would run the user's script again, and a fork would inherit a GPU context.
_MAIN = "import sys; sys.path[:] = sys.argv[4:]; from dispatcher.validation.worker import serve; serve()"


class WorkerLostError(LaunchError):
    """The process died or was too slow. The next call starts another."""

    def __init__(self, message: str, status: Status = "crashed") -> None:
        super().__init__(message)
        self.status = status


class Worker:
    """Runs one call at a time. It leads a session of its own: Ctrl-C reaches the parent alone, and killing
    the worker also kills the compilers that it started."""

    def __init__(self, scratch: Path, plugins: bytes, environment: Mapping[str, str]) -> None:
        self._scratch, self._plugins = scratch, plugins
        self._environment = {**environment, **os.environ, "TMPDIR": str(scratch)}
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def call(self, timeout: float, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)` in the process. What it raises there is raised here."""
        if self._process is None:
            self._start()
            self._exchange(self._plugins, _START_SECONDS)
        result: T = self._exchange(pickle.dumps((function, arguments)), timeout)
        return result

    def stop(self) -> None:
        """Ends the process. For the thread that calls."""
        with self._lock:
            if self._process is not None:
                self._kill()
                self._process.wait()
                self._process = None
                self._connection.close()
                self._log.close()
                os.close(self._lifeline)

    def abort(self) -> None:
        """Ends the process for good, from any thread. A call in progress raises `WorkerLostError`."""
        with self._lock:
            self._closed = True
            self._kill()

    def _kill(self) -> None:
        # Nothing but `stop` reaps the process, so its id cannot have gone to another.
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _start(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerLostError("the validation was stopped")
            self._connection, theirs = Pipe()
            watched, self._lifeline = os.pipe()
            self._log = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
            descriptors = (theirs.fileno(), watched)
            arguments = [*map(str, descriptors), str(self._scratch), *map(str, sys.path)]
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-X", "faulthandler", "-c", _MAIN, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=descriptors,
                    env=self._environment,
                    start_new_session=True,
                )
            finally:
                theirs.close()
                os.close(watched)

    def _exchange(self, request: bytes, timeout: float) -> Any:
        log_start = os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send_bytes(request)
            if not self._connection.poll(min(timeout, 1e6)):  # It takes milliseconds as a C int.
                self.stop()
                raise WorkerLostError(f"no result within {timeout:g} s; --timeout sets that limit", "timeout")
            raised, value = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerLostError(self._cause_of_death(log_start)) from None
        if raised:
            raise value
        return value

    def _cause_of_death(self, log_start: int) -> str:
        process = self._process
        assert process is not None
        size = os.fstat(self._log.fileno()).st_size
        output = os.pread(self._log.fileno(), 16384, max(log_start, size - 16384)).decode(errors="replace")
        time.sleep(0.1)  # The connection closes just before the process has its own exit status.
        self.stop()
        code = process.returncode
        cause = (
            f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        )
        before, fatal, stack = output.partition("Fatal Python error")
        where = [line for line in stack.partition("Current thread")[2].splitlines() if "File" in line][:2]
        lines = before.strip().splitlines()[-5:] + (where if fatal else [])
        return "\n".join([f"the process {cause}", *(line[:300] for line in lines)])
