"""The main loop of a worker process, and the way of plugins and cases into it."""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import sys
import threading
import types
from collections.abc import Sequence
from importlib.metadata import entry_points
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from dispatcher.core.hookspecs import PROJECT
from dispatcher.core.registry import register_plugin, registry
from dispatcher.errors import DispatcherError, InputError, LaunchError, UnsupportedError


def serve() -> None:
    """Answers the calls of a `Worker`."""
    connection: Connection[Any, Any] = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)  # A child that held it open would hide a crash.
    threading.Thread(target=_watch_parent, args=(int(sys.argv[2]), sys.argv[3]), daemon=True).start()
    try:
        for plugin in pickle.loads(connection.recv_bytes()):
            register_plugin(plugin)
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
    return LaunchError(f"{type(error).__name__}: {error}")


def registered_plugins() -> list[object]:
    """Those from `register_plugin`. A worker finds the installed ones itself."""
    installed = entry_points(group=PROJECT).names
    return [plugin for name, plugin in registry()._manager.list_name_plugin() if name not in installed]


def pack(value: object, plugins: Sequence[object]) -> bytes:
    """`value` for a worker. The code of a plugin that the worker could not import travels with it."""
    modules = {
        plugin if isinstance(plugin, types.ModuleType) else sys.modules.get(getattr(plugin, "__module__", ""))
        for plugin in plugins
    }
    loose = [module for module in modules if module and _is_loose(module)]
    with _PACKING:
        known = cloudpickle.list_registry_pickle_by_value()
        by_value = [module for module in loose if module.__name__ not in known]
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            packed: bytes = cloudpickle.dumps(value)
        except Exception as error:
            raise InputError(
                f"cannot send a registered plugin or a config to a worker process: {error}"
            ) from None
        finally:
            for module in by_value:
                cloudpickle.unregister_pickle_by_value(module)
    return packed


_PACKING = threading.Lock()


def _is_loose(module: types.ModuleType) -> bool:
    """Whether it was loaded from a file that `import` would not find, as a test or a script may be."""
    top = module.__name__.partition(".")[0]
    if top == "__main__" or sys.modules.get(module.__name__) is not module:
        return False  # cloudpickle sends these by value already.
    return not any(finder.find_spec(top, None) for finder in sys.meta_path)
