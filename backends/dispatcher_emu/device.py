"""The CPU as a GPU of some architecture. Launches are over when they return, so streams mean nothing."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from dispatcher.errors import LaunchError, OutOfMemoryError
from dispatcher.plugin import Architecture, Array, Kernel, KernelDevice, Launch, Launcher, TensorMap
from dispatcher_emu.abi import MAX_CLUSTER, MAX_PARAMS_BYTES, MAX_THREADS, Job
from dispatcher_emu.compiler import kernel_compiler
from dispatcher_emu.runtime import load_kernel, runtime
from dispatcher_emu.sanitizer import is_sanitizing, reruns_failures, sanitize_own_launches
from dispatcher_emu.tensor_map import encode_tensor_map
from dispatcher_emu.toolchain import Toolchain

_ALIGNMENT = 256
_POISON = 0xFF
_MAX_GRID_YZ = 65535

_regions: ContextVar[Mapping[str, tuple[int, int]] | None] = ContextVar("regions", default=None)


def check_launch(
    entry: str, arch: Architecture, grid: Sequence[int], threads_x: int, *limits: tuple[str, int, int, int]
) -> None:
    """Refuses a grid that the hardware would, and a value outside its limit: name, value, least and most."""
    most = (min(arch.max_threads_x // max(threads_x, 1), 2**31 - 1), _MAX_GRID_YZ, _MAX_GRID_YZ)
    axes = ((f"grid {axis}", blocks, 1, high) for axis, blocks, high in zip("xyz", grid, most, strict=True))
    for name, value, low, high in (*limits, *axes):
        if not low <= value <= high:
            raise LaunchError(f"kernel {entry}: {name} is {value}; {arch.name} takes {low} to {high}")


class HostAllocation:
    """Starts as NaN in every float type, so that a read of unwritten memory spoils the result."""

    def __init__(self, nbytes: int) -> None:
        try:
            self._memory = np.full(nbytes + _ALIGNMENT, _POISON, np.uint8)
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(f"out of memory: the emulator cannot allocate {nbytes} bytes") from error
        start: int = self._memory.ctypes.data
        self.ptr = start + -start % _ALIGNMENT


class HostDevice(KernelDevice):
    """A GPU whose work the CPU does, on host arrays in place. A subclass loads and launches."""

    emulated = True
    dlpack_device = (1, 0)

    @property
    def details(self) -> Mapping[str, Any]:
        return {"compiler": self.compiler.name}

    @property
    def spans(self) -> Mapping[str, tuple[int, int]] | None:
        """The buffers of the plan that this thread is launching, if any."""
        return _regions.get()

    def allocate(self, nbytes: int, stream: int) -> HostAllocation:
        return HostAllocation(nbytes)

    def upload(self, ptr: int, data: Array, stream: int) -> None:
        ctypes.memmove(ptr, data.ctypes.data, data.nbytes)

    def download(self, data: Array, ptr: int, stream: int) -> None:
        ctypes.memmove(data.ctypes.data, ptr, data.nbytes)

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


class EmulatedDevice(HostDevice):
    def __init__(self, arch: Architecture, toolchain: Toolchain) -> None:
        self.arch = arch
        self.target = f"emu:{arch.name}"
        self.name = f"{arch.name} emulated on the CPU"
        self.compiler = kernel_compiler(toolchain)

    def load(self, kernel: Kernel, binary: bytes) -> int:
        return load_kernel(kernel, binary)

    def launcher(self, function: int, launch: Launch) -> Launcher:
        self._check_limits(launch)
        kernel, run = launch.kernel, runtime().run
        flushes = "matrix_flushes_subnormals" in self.arch.features
        block = (kernel.threads, kernel.shared_bytes, self.arch.wave_size)
        job = Job(function, launch.grid, *block, flushes, kernel.cluster, kernel.min_blocks)
        job.shared_limit = self.arch.shared_per_block

        def start(params: bytes, stream: int) -> None:
            if is_sanitizing():
                # Imported late: the reader of debug information is slow to import.
                from dispatcher_emu.inspection import run_sanitized

                run_sanitized(kernel, self.arch, job, params, self.spans)
            else:
                run(kernel.entry, job, params)

        return start

    def encode_tensor_map(self, tensor_map: TensorMap, ptr: int) -> bytes:
        if "tma" not in self.arch.features:
            return super().encode_tensor_map(tensor_map, ptr)
        return encode_tensor_map(tensor_map, ptr)

    def sanitizing(self, poisons: Mapping[str, int]) -> AbstractContextManager[None]:
        return sanitize_own_launches(poisons)

    @property
    def reruns_failures(self) -> bool:
        return reruns_failures()

    def _check_limits(self, launch: Launch) -> None:
        kernel = launch.kernel
        limits = (
            ("threads", kernel.threads, 1, MAX_THREADS),
            ("shared_bytes", kernel.shared_bytes, 0, self.arch.shared_per_block),
            ("cluster", kernel.cluster, 1, MAX_CLUSTER if "clusters" in self.arch.features else 1),
            ("the size of Params", kernel.layout.size, 0, MAX_PARAMS_BYTES),
        )
        check_launch(kernel.entry, self.arch, launch.grid, kernel.threads, *limits)
        if launch.grid[0] % kernel.cluster:
            raise LaunchError(
                f"kernel {kernel.entry}: grid x is no multiple of the cluster, {kernel.cluster}"
            )
