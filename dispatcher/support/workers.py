"""Worker processes that can crash or hang without harm, and that never outlive their parent."""

from __future__ import annotations

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, TypeVar

from dispatcher.errors import LaunchError

T = TypeVar("T")

_START_SECONDS = 120
# Not `multiprocessing`: its spawn would run the user's script again, and a fork would inherit a GPU context.
_MAIN = "import sys; sys.path[:] = sys.argv[4:]; from dispatcher.support.worker_main import serve; serve()"


class WorkerLostError(LaunchError):
    """The process died, or cannot go on. Once it is stopped, the next call starts another."""


class WorkerTimeoutError(WorkerLostError):
    """The process was too slow, and has been stopped."""


class Workers:
    """Workers that share a temporary folder, and end together. Each starts on its first call.

    A new process first runs `setup`. `overdue` is the message of a timeout, with a field for the seconds.
    """

    def __init__(self, environment: Mapping[str, str], setup: Callable[[], object], overdue: str) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="dispatcher-workers-"))
        self.environment = {**os.environ, "TMPDIR": str(self.scratch), **environment}
        self.setup, self.overdue = setup, overdue
        self.members: list[Worker] = []

    def add(self) -> Worker:
        self.members.append(Worker(self))
        return self.members[-1]

    def pool(self, count: int) -> queue.LifoQueue[Worker]:
        """Last in, first out: a worker's process starts only when the running ones are all busy."""
        pool: queue.LifoQueue[Worker] = queue.LifoQueue()
        for _ in range(count):
            pool.put(self.add())
        return pool

    def abort(self) -> None:
        """Makes every call return at once, for good."""
        for worker in self.members:
            worker.abort()

    def close(self) -> None:
        """For when no call is in progress."""
        self.abort()
        for worker in self.members:
            worker.stop()
        shutil.rmtree(self.scratch, ignore_errors=True)


class Worker:
    """Runs one call at a time. It leads a session of its own: Ctrl-C reaches the parent alone, and killing
    the worker also kills the compilers that it started."""

    def __init__(self, group: Workers) -> None:
        self._group = group
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = self._is_starting = False

    def call(self, timeout: float, function: Callable[..., T], *arguments: Any, listen: Any = None) -> T:
        """`function(*arguments)` in the process. What it raises there is raised here.

        `listen` gets what the function `tell`s on the way, and gives the timeout from then on.
        """
        self.start()
        if self._is_starting:
            self._is_starting = False
            self._exchange(None, _START_SECONDS, None)
        result: T = self._exchange(partial(function, *arguments), timeout, listen)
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

    def start(self) -> None:
        """Has the process start and run `setup`, unless it has, and does not wait for that."""
        if self._process is not None:
            return
        with self._lock:
            if self._closed:
                raise WorkerLostError("the work was stopped")
            self._connection, theirs = Pipe()
            watched, self._lifeline = os.pipe()
            self._log = tempfile.TemporaryFile(dir=self._group.scratch)  # noqa: SIM115
            descriptors = (theirs.fileno(), watched)
            arguments = [*map(str, descriptors), str(self._group.scratch), *map(str, sys.path)]
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-X", "faulthandler", "-c", _MAIN, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=descriptors,
                    env=self._group.environment,
                    start_new_session=True,
                )
            finally:
                theirs.close()
                os.close(watched)
        self._is_starting = True
        with suppress(OSError):  # The first call tells why it died.
            self._connection.send(self._group.setup)

    def _exchange(self, job: Callable[[], object] | None, timeout: float, listen: Any) -> Any:
        """With no `job`, takes the answer to `setup`."""
        request = pickle.dumps(job)
        log_start = 0 if job is None else os.fstat(self._log.fileno()).st_size
        try:
            if job is not None:
                self._connection.send_bytes(request)
            while self._connection.poll(min(timeout, 1e6)):  # It takes milliseconds as a C int.
                kind, value = self._connection.recv()
                if kind == "returned":
                    return value
                if kind == "raised":
                    raise value
                timeout = listen(value)
        except (EOFError, OSError):
            raise WorkerLostError(self._cause_of_death(log_start)) from None
        self.stop()
        raise WorkerTimeoutError(self._group.overdue.format(timeout))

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


@contextmanager
def borrowed(pool: queue.Queue[T] | queue.SimpleQueue[T]) -> Iterator[T]:
    item = pool.get()
    try:
        yield item
    finally:
        pool.put(item)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
