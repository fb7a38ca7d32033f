"""The way of registered plugins, and of cases that hold code, into a worker process."""

from __future__ import annotations

import pickle
import sys
import threading
import types
from collections.abc import Sequence

import cloudpickle

from dispatcher.core.plugins.registry import register_plugin, registry
from dispatcher.errors import InputError, UnsupportedError

_PACKING = threading.Lock()  # cloudpickle's choice of modules is one for the whole process.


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


def register_packed(packed: bytes) -> None:
    """Registers a packed list of plugins, but for those whose modules register them on being imported."""
    try:
        plugins = pickle.loads(packed)
        present = [_origin(plugin) for plugin in registry().registered]
        for plugin in plugins:
            if _origin(plugin) in present:
                present.remove(_origin(plugin))
            else:
                register_plugin(plugin)
    except Exception as error:
        raise UnsupportedError(f"a worker cannot load the registered plugins: {error!r}") from None


def _origin(plugin: object) -> object:
    """What a copy shares with its original."""
    return plugin if isinstance(plugin, types.ModuleType | type) else type(plugin)


def _is_loose(module: types.ModuleType) -> bool:
    """Whether it was loaded from a file that `import` would not find, as a test or a script may be."""
    top = module.__name__.partition(".")[0]
    if top == "__main__" or sys.modules.get(module.__name__) is not module:
        return False  # cloudpickle sends these by value already.
    return not any(finder.find_spec(top, None) for finder in sys.meta_path)
