"""The `emu` backend: runs kernel source on the CPU as a GPU would, one fiber for each lane."""

from __future__ import annotations

from dispatcher.plugin import Backend, hookimpl
from dispatcher_emu.backend import EmuBackend

__all__: list[str] = []


@hookimpl
def dispatcher_backends() -> list[Backend]:
    return [EmuBackend()]
