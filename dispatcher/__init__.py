"""Write a GPU kernel once, run it on NVIDIA and AMD, and know that it is right."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dispatcher import errors
from dispatcher.errors import *  # noqa: F403
from dispatcher.support.forks import delays_forks

if TYPE_CHECKING:
    from dispatcher.authoring import kernel as kernel
    from dispatcher.core.call.dispatcher import Dispatcher as Dispatcher
    from dispatcher.core.call.dispatcher import setup_dispatcher as setup_dispatcher
    from dispatcher.core.call.result import Result as Result
    from dispatcher.core.call.routing import Explanation as Explanation
    from dispatcher.core.check.verdict import Check as Check
    from dispatcher.core.plugins.registry import register_plugin as register_plugin
    from dispatcher.core.tensors.packed import Packed as Packed
    from dispatcher.ops.dequantize import DequantizeConfig as DequantizeConfig
    from dispatcher.ops.fmha import FmhaKernelConfig as FmhaKernelConfig
    from dispatcher.ops.fmha import FmhaProblem as FmhaProblem
    from dispatcher.ops.fmha_bwd import FmhaBackwardConfig as FmhaBackwardConfig
    from dispatcher.ops.gemv import GemvConfig as GemvConfig
    from dispatcher.ops.kv_append import KvAppendConfig as KvAppendConfig
    from dispatcher.ops.reduce import ReduceBackwardConfig as ReduceBackwardConfig
    from dispatcher.ops.reduce import ReduceConfig as ReduceConfig
    from dispatcher.ops.rope import RopeConfig as RopeConfig
    from dispatcher.tracing import fn as fn
    from dispatcher.validation import capture as capture
    from dispatcher.validation import validate as validate

# Each name is imported on first use, so that importing the package is quick.
_HOMES = {
    "Check": "core.check.verdict",
    "DequantizeConfig": "ops.dequantize",
    "Dispatcher": "core.call.dispatcher",
    "Explanation": "core.call.routing",
    "FmhaBackwardConfig": "ops.fmha_bwd",
    "FmhaKernelConfig": "ops.fmha",
    "FmhaProblem": "ops.fmha",
    "GemvConfig": "ops.gemv",
    "KvAppendConfig": "ops.kv_append",
    "Packed": "core.tensors.packed",
    "ReduceBackwardConfig": "ops.reduce",
    "ReduceConfig": "ops.reduce",
    "Result": "core.call.result",
    "RopeConfig": "ops.rope",
    "capture": "validation",
    "fn": "tracing",
    "kernel": "authoring",
    "register_plugin": "core.plugins.registry",
    "setup_dispatcher": "core.call.dispatcher",
    "validate": "validation",
}

__all__ = [*errors.__all__, *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        with delays_forks():
            return import_module("importlib.metadata").version("kernel-dispatcher")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with delays_forks():
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
