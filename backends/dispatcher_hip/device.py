"""One AMD GPU, through HIP's module API."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Mapping
from ctypes import POINTER, Structure, addressof, c_char_p, c_size_t, c_void_p, pointer
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from dispatcher.errors import LaunchError, UnsupportedError
from dispatcher.plugin import (
    ARCHITECTURES,
    Allocation,
    Array,
    Kernel,
    KernelDevice,
    Launch,
    Launcher,
    compile_cached,
)
from dispatcher_hip.compilers import compiler_for
from dispatcher_hip.libraries import UnavailableError
from dispatcher_hip.memory import Pool
from dispatcher_hip.runtime import HipRuntime, Mark, faults_as_errors

DLPACK_ROCM = 10

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # HIP_LAUNCH_PARAM_*

# Keeps the GPU busy while the host queues timed launches, so that the host's pace is not measured.
_PAUSE = "KD_KERNEL(pause) { for (int i = 0; i < p.naps; ++i) __builtin_amdgcn_s_sleep(127); }"
_NAPS = 160
"""Of 127 x 64 cycles each: half a millisecond at 2.6 GHz."""


class OwnGraphicsError(UnavailableError):
    """A processor's own graphics that has no kernels. Nobody means to compute on it."""


class _Extra(Structure):
    """The list that gives `hipModuleLaunchKernel` its arguments as one buffer."""

    _fields_ = (
        ("buffer_tag", c_void_p),
        ("buffer", c_char_p),
        ("size_tag", c_void_p),
        ("size", POINTER(c_size_t)),
        ("end", c_void_p),
    )


class HipDevice(KernelDevice):
    dlpack_default_stream = 0

    def __init__(self, runtime: HipRuntime, index: int) -> None:
        properties = runtime.call("hipGetDeviceProperties", index)
        self.target, self.dlpack_device = f"hip:{index}", (DLPACK_ROCM, index)
        self._isa = properties.gcnArchName
        name = self._isa.partition(":")[0]  # Such as gfx942:sramecc+:xnack-.
        self.name = properties.name or f"AMD {name}"
        self.integrated = bool(properties.integrated)
        known = [arch.name for arch in ARCHITECTURES.values() if arch.vendor == "amd"]
        if name not in known:
            problem = f"{self.target} is {self.name}, a {name}, which has no kernels"
            kind = OwnGraphicsError if self.integrated else UnavailableError
            raise kind(problem, f"use one of {', '.join(known)}, or an emulated target")
        # HIP counts work-group processors on RDNA, as `Architecture` does.
        self.arch = replace(ARCHITECTURES[name], units=properties.multiProcessorCount)
        self.memory_bytes = properties.totalGlobalMem
        self.compiler = compiler_for(self.arch)
        self._runtime, self._index, self._pool = runtime, index, Pool(runtime, index)
        self._images: list[bytes] = []

    @property
    def details(self) -> Mapping[str, Any]:
        version = self._runtime.call("hipRuntimeGetVersion")
        return {
            "isa": self._isa,
            "hip_runtime": f"{version // 10**7}.{version // 10**5 % 100}.{version % 10**5}",
            "hip_python": importlib.metadata.version("hip-python"),
        }

    def allocate(self, nbytes: int, stream: int) -> Allocation:
        return self._pool.allocate(nbytes, stream)

    def upload(self, ptr: int, data: Array, stream: int) -> None:
        self._copy(ptr, data.ctypes.data, data.nbytes, "hipMemcpyHostToDevice", stream)

    def download(self, data: Array, ptr: int, stream: int) -> None:
        self._copy(data.ctypes.data, ptr, data.nbytes, "hipMemcpyDeviceToHost", stream)

    def load(self, kernel: Kernel, binary: bytes) -> Any:
        self._images.append(binary)  # The runtime may keep pointing into it.
        with self._runtime.on_device(self._index):
            module = self._runtime.call("hipModuleLoadData", binary)
            return self._runtime.call("hipModuleGetFunction", module, kernel.entry.encode())

    def launcher(self, function: Any, launch: Launch) -> Launcher:
        kernel = launch.kernel
        if kernel.cluster != 1:
            raise UnsupportedError(f"{kernel.entry} needs clusters, which {self.arch.name} does not have")
        fixed = (function, *launch.grid, kernel.threads, 1, 1, kernel.shared_bytes)
        runtime, index = self._runtime, self._index
        get_device, launch_kernel = runtime.api.hipGetDevice, runtime.api.hipModuleLaunchKernel

        def run(params: bytes, stream: int) -> None:
            # hip-python would pack a tuple by rules of its own. The runtime copies these bytes at once.
            extra = _Extra(_BUFFER_POINTER, params, _BUFFER_SIZE, pointer(c_size_t(len(params))), _END)
            if get_device() == (0, index):
                (status,) = launch_kernel(*fixed, stream, None, addressof(extra))
            else:
                with runtime.on_device(index):
                    (status,) = launch_kernel(*fixed, stream, None, addressof(extra))
            if status:
                raise LaunchError(f"{kernel.entry}: {runtime.error('hipModuleLaunchKernel', status)}")

        return run

    def synchronize(self, stream: int) -> None:
        with self._runtime.on_device(self._index):
            self._runtime.call("hipStreamSynchronize", stream)

    def synchronize_all(self) -> None:
        with self._runtime.on_device(self._index):
            self._runtime.call("hipDeviceSynchronize")

    def follow(self, stream: int, leader: int) -> None:
        runtime = self._runtime
        with runtime.on_device(self._index), runtime.event(timed=False) as event:
            runtime.call("hipEventRecord", event, leader)
            runtime.call("hipStreamWaitEvent", stream, event, 0)

    def mark(self, stream: int) -> Callable[[], bool]:
        with self._runtime.on_device(self._index):
            return Mark(self._runtime, stream)

    def time(self, work: Callable[[], None], stream: int) -> float:
        runtime, pause = self._runtime, self._pause
        with (
            runtime.on_device(self._index),
            runtime.event(timed=True) as start,
            runtime.event(timed=True) as end,
            faults_as_errors,
        ):
            pause(stream)
            runtime.call("hipEventRecord", start, stream)
            work()
            runtime.call("hipEventRecord", end, stream)
            runtime.call("hipEventSynchronize", end)
            return float(runtime.call("hipEventElapsedTime", start, end))

    def is_capturing(self, stream: int) -> bool:
        return self._runtime.capture_id(stream) is not None

    @cached_property
    def _pause(self) -> Callable[[int], None]:
        kernel = Kernel(
            "pause.cpp", "pause", self.arch.wave_size, {"naps": "i32"}, headers={"pause.cpp": _PAUSE}
        )
        function = self.load(kernel, compile_cached(self.compiler, kernel.source(self.arch)))
        launcher = self.launcher(function, Launch(kernel, (1, 1, 1), {}))
        return partial(launcher, _NAPS.to_bytes(kernel.layout.size, "little"))

    def _copy(self, target: int, source: int, nbytes: int, kind: str, stream: int) -> None:
        if nbytes:
            direction = getattr(self._runtime.api.hipMemcpyKind, kind)
            with self._runtime.on_device(self._index):
                self._runtime.call("hipMemcpyAsync", target, source, nbytes, direction, stream)
                self._runtime.call("hipStreamSynchronize", stream)
