"""The `emu` backend: runs kernel source on the CPU as a GPU would, one fiber for each lane."""

from __future__ import annotations

from dispatcher.plugin import Backend, hookimpl
from dispatcher_emu.backend import EmuBackend
from dispatcher_emu.device import HostAllocation, HostDevice, check_launch
from dispatcher_emu.host import host_compiler_name, host_library
from dispatcher_emu.sanitizer import Location, SanitizerError, SanitizerReport, SharedAccess, sanitize

__all__ = [
    "HostAllocation", "HostDevice", "Location", "SanitizerError", "SanitizerReport", "SharedAccess",
    "check_launch", "host_compiler_name", "host_library", "sanitize",
]  # fmt: skip


@hookimpl
def dispatcher_backends() -> list[Backend]:
    return [EmuBackend()]
