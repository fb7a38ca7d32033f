"""Write a GPU kernel once, run it on NVIDIA and AMD, and know that it is right."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dispatcher.errors import (
    CompileError,
    DispatcherError,
    InconclusiveError,
    InputError,
    LaunchError,
    MismatchError,
    UnsupportedError,
)
from dispatcher.support.forks import delays_forks

if TYPE_CHECKING:
    from dispatcher.authoring import kernel
    from dispatcher.core.call.dispatcher import Dispatcher, setup_dispatcher
    from dispatcher.core.call.result import Result
    from dispatcher.core.call.routing import Explanation
    from dispatcher.core.check.verdict import Check
    from dispatcher.core.plugins.registry import register_plugin
    from dispatcher.core.tensors.packed import Packed
    from dispatcher.ops.fmha import FmhaKernelConfig, FmhaProblem
    from dispatcher.ops.fmha_bwd import FmhaBackwardConfig
    from dispatcher.ops.gemv import GemvConfig
    from dispatcher.ops.reduce import ReduceConfig
    from dispatcher.ops.rope import RopeConfig
    from dispatcher.tracing import fn
    from dispatcher.validation import capture, validate

# Each name is imported on first use, so that importing the package is quick.
_HOMES = {
    "Check": "core.check.verdict",
    "Dispatcher": "core.call.dispatcher",
    "Explanation": "core.call.routing",
    "FmhaBackwardConfig": "ops.fmha_bwd",
    "FmhaKernelConfig": "ops.fmha",
    "FmhaProblem": "ops.fmha",
    "GemvConfig": "ops.gemv",
    "Packed": "core.tensors.packed",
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

__all__ = [
    "Check",
    "CompileError",
    "Dispatcher",
    "DispatcherError",
    "Explanation",
    "FmhaBackwardConfig",
    "FmhaKernelConfig",
    "FmhaProblem",
    "GemvConfig",
    "InconclusiveError",
    "InputError",
    "LaunchError",
    "MismatchError",
    "Packed",
    "ReduceConfig",
    "Result",
    "RopeConfig",
    "UnsupportedError",
    "capture",
    "fn",
    "kernel",
    "register_plugin",
    "setup_dispatcher",
    "validate",
]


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
