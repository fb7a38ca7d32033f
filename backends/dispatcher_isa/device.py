"""An AMD GPU whose machine code the CPU executes. A launch ends before it returns: streams mean nothing."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from dispatcher_emu import HostAllocation
from dispatcher_hip import compiler_for

from dispatcher.errors import UnsupportedError
from dispatcher.plugin import Architecture, Array, Kernel, KernelDevice, Launch, Launcher
from dispatcher_isa.executable import Executable

_regions: ContextVar[Mapping[str, tuple[int, int]] | None] = ContextVar("regions", default=None)


class IsaDevice(KernelDevice):
    emulated = True
    dlpack_device = (1, 0)  # The CPU: host arrays are used in place.

    def __init__(self, arch: Architecture) -> None:
        self.arch = arch
        self.target = f"isa:{arch.name}"
        self.name = f"{arch.name} machine code on the CPU"
        self.compiler = compiler_for(arch)
        self._sizes: WeakKeyDictionary[HostAllocation, int] = WeakKeyDictionary()

    @property
    def details(self) -> Mapping[str, Any]:
        return {"compiler": self.compiler.name}

    def allocate(self, nbytes: int, stream: int) -> HostAllocation:
        allocation = HostAllocation(nbytes)
        self._sizes[allocation] = nbytes
        return allocation

    def upload(self, ptr: int, data: Array, stream: int) -> None:
        ctypes.memmove(ptr, data.ctypes.data, data.nbytes)

    def download(self, data: Array, ptr: int, stream: int) -> None:
        ctypes.memmove(data.ctypes.data, ptr, data.nbytes)

    def load(self, kernel: Kernel, binary: bytes) -> Executable:
        return Executable(binary, kernel.entry)

    def launcher(self, function: Executable, launch: Launch) -> Launcher:
        kernel = launch.kernel
        if kernel.cluster != 1:
            raise UnsupportedError(f"{kernel.entry} needs clusters, which {self.arch.name} does not have")

        def start(params: bytes, stream: int) -> None:
            function.run(launch.grid, (kernel.threads, 1, 1), kernel.shared_bytes, params, self._buffers())

        return start

    @contextmanager
    def regions(self, spans: Mapping[str, tuple[int, int]]) -> Iterator[None]:
        token = _regions.set(spans)
        try:
            yield
        finally:
            _regions.reset(token)

    def synchronize(self, stream: int) -> None:
        pass

    def time(self, work: Callable[[], None], stream: int) -> float:
        work()
        return math.nan

    def _buffers(self) -> Mapping[str, tuple[int, int]]:
        """What a launch may touch: its plan's buffers, or outside a plan whatever is allocated."""
        if (spans := _regions.get()) is not None:
            return spans
        return {
            f"the allocation at {at.ptr:#x}": (at.ptr, at.ptr + size)
            for at, size in self._sizes.copy().items()
        }
