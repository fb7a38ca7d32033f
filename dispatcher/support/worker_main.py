"""The main loop of a worker process."""

from __future__ import annotations

import gc
import os
import pickle
import shutil
import signal
import sys
import threading
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from dispatcher.errors import DispatcherError, InputError, LaunchError, UnsupportedError
from dispatcher.support.files import NO_ROOM, explain_os_error
from dispatcher.support.workers import WorkerLostError


def serve() -> None:
    """Answers the calls of a `Worker`."""
    parent = _parent()
    os.set_inheritable(parent.fileno(), False)  # A child that held it open would hide a crash.
    threading.Thread(target=_watch_parent, args=(int(sys.argv[2]), sys.argv[3]), daemon=True).start()
    gc.disable()  # The first call is `setup`, whose imports make much to search and no garbage.
    while True:
        try:
            request = parent.recv_bytes()
        except EOFError:
            threading.Event().wait()  # The parent is gone, and the watcher cleans up.
        try:
            answer = "returned", pickle.loads(request)()
        except Exception as error:
            answer = "raised", _portable(error)
        parent.send(answer)
        if not gc.isenabled():
            gc.freeze()
            gc.enable()


def tell(news: object) -> None:
    """Gives `news` to the `listen` of the call in progress."""
    _parent().send(("told", news))


@cache
def _parent() -> Connection[Any, Any]:
    return Connection(int(sys.argv[1]))


def _watch_parent(lifeline: int, scratch: str) -> None:
    """The pipe closes when the parent dies, even by SIGKILL."""
    os.read(lifeline, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _portable(error: Exception) -> DispatcherError:
    """An error that the parent is sure to unpickle."""
    for kind in (InputError, UnsupportedError, WorkerLostError):
        if isinstance(error, kind):
            return kind(str(error))
    if isinstance(error, MemoryError):
        return UnsupportedError(f"it does not fit in this machine's memory. {error}")
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return LaunchError(explain_os_error(error))
    return LaunchError(f"{type(error).__name__}: {error}")
