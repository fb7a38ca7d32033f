"""Refuses, before anything starts, a call that could not end well."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.work import Work
from dispatcher.core.tensors.base import HOST
from dispatcher.errors import UnsupportedError

_EMULATED_SECONDS = 3600
_TRIFLING_BYTES = 2**26
# psutil sees neither, and a process that passes its container's limit is killed without a word.
_LIMITS = {"/sys/fs/cgroup/memory.max": r"(\d+)", "/proc/self/limits": r"Max address space\s+(\d+)"}


def refuse_hours(work: Work, emulator: str) -> None:
    if (seconds := work.emulator_seconds) > _EMULATED_SECONDS:
        raise UnsupportedError(
            f"this call would take {emulator} about {seconds / 3600:.1f} hours; use a GPU or smaller sizes"
        )


def refuse_reference_excess(work: Work) -> None:
    """Even a sample computes whole rows, in float64 and with their bounds."""
    if work.working_bytes < _TRIFLING_BYTES:  # Not worth asking the system.
        return
    free = free_host_bytes()
    if work.working_bytes > free:
        raise UnsupportedError(
            f"the reference of this call needs about {work.working_bytes / 2**30:.1f} GiB on the host, and "
            f'{free / 2**30:.1f} GiB are free; use shorter rows, or run with check="off"'
        )


def refuse_device_excess(nbytes: int, device: KernelDevice) -> None:
    if device.memory_bytes is None and device.dlpack_device == HOST:
        refuse_host_excess(nbytes)
    else:
        _refuse_excess(nbytes, device.target, device.memory_bytes)


def refuse_host_excess(nbytes: int) -> None:
    """The system would grant such memory, and kill the process when it is filled."""
    _refuse_excess(nbytes, "the host", host_bytes())


def free_host_bytes() -> int:
    """What this process could still fill: less than all where others run, or under a limit."""
    known = [host_bytes(), _memory().available]
    for path, pattern in _LIMITS.items():
        with suppress(OSError):
            known += map(int, re.findall(pattern, Path(path).read_text()))
    return int(min(known))


def _refuse_excess(nbytes: int, where: str, capacity: int | None) -> None:
    if capacity is not None and nbytes > capacity:
        raise UnsupportedError(
            f"this call needs {nbytes / 2**30:.1f} GiB on {where}, which has {capacity / 2**30:.1f} GiB"
        )


@cache
def host_bytes() -> int:
    return int(_memory().total)


def _memory() -> Any:
    import psutil  # Late, since a call on a GPU seldom asks.

    return psutil.virtual_memory()
