"""An AMD GPU whose machine code the CPU executes. A launch ends before it returns: streams mean nothing."""

from __future__ import annotations

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from dispatcher_emu import HostAllocation, HostDevice
from dispatcher_hip import compiler_for

from dispatcher.errors import UnsupportedError
from dispatcher.plugin import Architecture, Kernel, Launch, Launcher
from dispatcher_isa.executable import Executable


class IsaDevice(HostDevice):
    def __init__(self, arch: Architecture) -> None:
        self.arch = arch
        self.target = f"isa:{arch.name}"
        self.name = f"{arch.name} machine code on the CPU"
        self.compiler = compiler_for(arch)
        self._sizes: WeakKeyDictionary[HostAllocation, int] = WeakKeyDictionary()

    def allocate(self, nbytes: int, stream: int) -> HostAllocation:
        allocation = HostAllocation(nbytes)
        self._sizes[allocation] = nbytes
        return allocation

    def load(self, kernel: Kernel, binary: bytes) -> Executable:
        return Executable(binary, kernel.entry)

    def launcher(self, function: Executable, launch: Launch) -> Launcher:
        kernel = launch.kernel
        if kernel.cluster != 1:
            raise UnsupportedError(f"{kernel.entry} needs clusters, which {self.arch.name} does not have")

        def start(params: bytes, stream: int) -> None:
            function.run(launch.grid, (kernel.threads, 1, 1), kernel.shared_bytes, params, self._buffers())

        return start

    def _buffers(self) -> Mapping[str, tuple[int, int]]:
        """What a launch may touch: its plan's buffers, or outside a plan whatever is allocated."""
        if self.spans is not None:
            return self.spans
        return {
            f"the allocation at {at.ptr:#x}": (at.ptr, at.ptr + size)
            for at, size in self._sizes.copy().items()
        }
