"""The main loop of a worker process."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from dispatcher.errors import DispatcherError, InputError, LaunchError, UnsupportedError
from dispatcher.support.files import NO_ROOM, explain_os_error
from dispatcher.validation.pickling import register_packed


def serve() -> None:
    """Answers the calls of a `Worker`."""
    connection: Connection[Any, Any] = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)  # A child that held it open would hide a crash.
    threading.Thread(target=_watch_parent, args=(int(sys.argv[2]), sys.argv[3]), daemon=True).start()
    try:
        register_packed(connection.recv_bytes())
        connection.send((False, None))
    except Exception as error:
        connection.send((True, UnsupportedError(f"a worker cannot load the registered plugins: {error!r}")))
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            threading.Event().wait()  # The parent is gone, and the watcher cleans up.
        try:
            answer = False, function(*arguments)
        except Exception as error:
            answer = True, _portable(error)
        connection.send(answer)


def _watch_parent(lifeline: int, scratch: str) -> None:
    """The pipe closes when the parent dies, even by SIGKILL."""
    os.read(lifeline, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _portable(error: Exception) -> DispatcherError:
    """An error that the parent is sure to unpickle."""
    for kind in (InputError, UnsupportedError):
        if isinstance(error, kind):
            return kind(str(error))
    if isinstance(error, MemoryError):
        return UnsupportedError(f"it does not fit in this machine's memory. {error}")
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return LaunchError(explain_os_error(error))
    return LaunchError(f"{type(error).__name__}: {error}")
