"""A child process that may die or hang, and its messages."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import signal
import threading
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from dispatcher.bench.messages import Lost
from dispatcher.bench.results import reason
from dispatcher.errors import InputError, UnsupportedError


class Child:
    """Runs `module.function(send, *arguments)`. Leaving the `with` block ends it and whatever it started."""

    def __init__(self, function: str, *arguments: Any) -> None:
        # PyTorch is imported once, by the server, so a child that replaces a lost one is up in a moment.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["dispatcher.bench.child"])
        self._messages, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(sender, function, arguments))
        self._process.start()
        sender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.kill()
        self._process.join()
        self._messages.close()

    def kill(self) -> None:
        if self._process.is_alive() and self._process.pid:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()

    def receive(self, seconds: float) -> Any:
        """The next message, or `Lost`. A mistake of the user's that the child found is raised here."""
        if not self._messages.poll(seconds):
            return Lost(f"hung: no answer in {seconds:g} s")
        try:
            message = self._messages.recv()
        except (EOFError, OSError):
            self._process.join(seconds)
            return Lost(f"the process ended with status {self._process.exitcode}")
        if isinstance(message, InputError | UnsupportedError):
            raise message
        return message


def _main(sender: Connection, function: str, arguments: tuple[Any, ...]) -> None:
    os.setpgid(0, 0)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_follow_parent, daemon=True).start()
    os.dup2(2, 1)  # What a peer prints must stay out of the JSON.
    # Under any other start method a peer's lock is a named semaphore, which outlives a killed process.
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    module, _, name = function.rpartition(".")
    try:
        getattr(importlib.import_module(module), name)(sender.send, *arguments)
    except (InputError, UnsupportedError) as error:
        sender.send(error)
    except Exception as error:
        sender.send(Lost(reason(error)))
    os._exit(0)  # Tidying up a broken context can hang.


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
