"""The `hip` backend: AMD GPUs through hip-python. Importing it touches neither ROCm nor a device."""

from __future__ import annotations

from dispatcher.plugin import Backend, hookimpl
from dispatcher_hip.backend import HipBackend

__all__ = ["dispatcher_backends"]


@hookimpl
def dispatcher_backends() -> list[Backend]:
    return [HipBackend()]
