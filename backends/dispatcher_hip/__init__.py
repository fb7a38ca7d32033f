"""The `hip` backend: AMD GPUs through hip-python. Importing it touches neither ROCm nor a device.

Other plugins may use its choice of compiler and its readers of code objects, which need no ROCm.
"""

from __future__ import annotations

from dispatcher.plugin import Backend, hookimpl
from dispatcher_hip.backend import HipBackend
from dispatcher_hip.code_object import kernel_metadata, machine_code, metadata
from dispatcher_hip.compilers import compiler_for, compiler_names

__all__ = [
    "compiler_for", "compiler_names", "dispatcher_backends", "kernel_metadata", "machine_code", "metadata",
]  # fmt: skip


@hookimpl
def dispatcher_backends() -> list[Backend]:
    """The hook by which the library finds this backend."""
    return [HipBackend()]
