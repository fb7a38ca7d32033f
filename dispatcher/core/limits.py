"""Refuses, before anything starts, a call that could not end well."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from dispatcher.core.backend import KernelDevice
from dispatcher.core.op import Work
from dispatcher.core.tensors.base import HOST
from dispatcher.errors import UnsupportedError

# Generous rates for one core, so that only what would truly take hours is refused.
_EMULATED_FLOPS, _EMULATED_BYTES, _EMULATED_SECONDS = 5e9, 2e9, 3600
_MEMORY_FILES = (
    ("/proc/meminfo", r"MemAvailable:\s*(\d+) kB", 1024),
    ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
)


def refuse_hours(work: Work, emulator: str) -> None:
    seconds = work.flops / _EMULATED_FLOPS + work.bytes / _EMULATED_BYTES
    if seconds > _EMULATED_SECONDS:
        raise UnsupportedError(
            f"this call would take {emulator} {seconds / 3600:.1f} hours or more; use a GPU or smaller sizes"
        )


def refuse_device_excess(nbytes: int, device: KernelDevice) -> None:
    if device.memory_bytes is None and device.dlpack_device == HOST:
        refuse_host_excess(nbytes)
    else:
        _refuse_excess(nbytes, device.target, device.memory_bytes)


def refuse_host_excess(nbytes: int) -> None:
    """The system would grant such memory, and kill the process when it is filled."""
    _refuse_excess(nbytes, "the host", host_bytes())


def free_host_bytes() -> int | None:
    """What this process could still fill: less than all where others run, or in a container."""
    known = [host_bytes()]
    for path, pattern, unit in _MEMORY_FILES:
        with suppress(OSError):
            if found := re.search(pattern, Path(path).read_text()):
                known.append(int(found[1]) * unit)
    return min((nbytes for nbytes in known if nbytes is not None), default=None)


def _refuse_excess(nbytes: int, where: str, capacity: int | None) -> None:
    if capacity is not None and nbytes > capacity:
        raise UnsupportedError(
            f"this call needs {nbytes / 2**30:.1f} GiB on {where}, which has {capacity / 2**30:.1f} GiB"
        )


@cache
def host_bytes() -> int | None:
    """All of the host's memory, where the system tells."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None
