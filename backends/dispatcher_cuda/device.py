"""One NVIDIA GPU, through CuPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_void_p
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import cupy
from cupy.cuda import driver, runtime

from dispatcher.errors import LaunchError, OutOfMemoryError, UnsupportedError
from dispatcher.plugin import (
    Allocation,
    Array,
    Kernel,
    KernelDevice,
    Launch,
    Launcher,
    Source,
    TensorMap,
    architecture_of_device,
    compile_cached,
    keep_alive,
)
from dispatcher_cuda.driver_calls import (
    encode_tensor_map,
    entry_point,
    failure,
    is_pending,
    launch_config,
    mark_graph,
    retain_primary_context,
    synchronize_context,
)
from dispatcher_cuda.nvrtc import Nvrtc

_OLDEST, _FIRST_WITH_EARLY_START, _PORTABLE_CLUSTER = 75, 90, 8
_MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTER = 8, 14  # Of CUfunction_attribute.

# Keeps the GPU busy while the host queues timed launches, so that the host's pace is not measured.
_PAUSE = Source("pause", 'extern "C" __global__ void pause() { __nanosleep(500000); }', {})


@dataclass(frozen=True)
class _ForeignStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@lru_cache(maxsize=1024)  # The same blocks are launched again and again.
def _argument_list(params: bytes) -> object:
    return byref(c_char_p(params))


class CudaDevice(KernelDevice):
    dlpack_default_stream = 1

    def __init__(self, index: int) -> None:
        self.target = f"cuda:{index}"
        self.dlpack_device = (2, index)
        self._index = index
        properties = runtime.getDeviceProperties(index)
        self.name = properties["name"].decode()
        generation = properties["major"] * 10 + properties["minor"]
        if generation < _OLDEST:
            raise UnsupportedError(
                f"{self.target}, {self.name}, is sm_{generation}; sm_{_OLDEST} or later is needed"
            )
        self.arch = replace(
            architecture_of_device(f"sm_{generation}"), units=properties["multiProcessorCount"]
        )
        self.memory_bytes = properties["totalGlobalMem"]
        self.compiler = Nvrtc(self.arch)

    @property
    def details(self) -> Mapping[str, Any]:
        version = runtime.driverGetVersion()
        return {"driver": f"CUDA {version // 1000}.{version % 1000 // 10}", "cupy": cupy.__version__}

    def allocate(self, nbytes: int, stream: int) -> Allocation:
        with self._current():
            if cupy.cuda.get_current_stream().ptr == stream:
                allocation: Allocation = cupy.cuda.alloc(nbytes)
            else:  # CuPy's pool keeps the memory of each stream apart.
                with (
                    cupy.cuda.Stream.from_external(_ForeignStream(stream))
                    if stream
                    else cupy.cuda.Stream.null
                ):
                    allocation = cupy.cuda.alloc(nbytes)
            if stream and runtime.streamIsCapturing(stream):
                keep_alive(self, stream, [allocation])  # The pool would hand it out under the graph.
        return allocation

    def upload(self, ptr: int, data: Array, stream: int) -> None:
        with self._current():
            runtime.memcpyAsync(ptr, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice, stream)
            runtime.streamSynchronize(stream)

    def download(self, data: Array, ptr: int, stream: int) -> None:
        with self._current():
            runtime.memcpyAsync(data.ctypes.data, ptr, data.nbytes, runtime.memcpyDeviceToHost, stream)
            runtime.streamSynchronize(stream)

    def load(self, kernel: Kernel, binary: bytes) -> int:
        with self._current():
            function: int = driver.moduleGetFunction(driver.moduleLoadData(binary), kernel.entry)
            driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED, kernel.shared_bytes)
            if kernel.cluster > _PORTABLE_CLUSTER:
                driver.funcSetAttribute(function, _NON_PORTABLE_CLUSTER, 1)
        return function

    def launcher(self, function: int, launch: Launch) -> Launcher:
        early = launch.early_start and self.arch.generation >= _FIRST_WITH_EARLY_START
        return self._launcher(function, launch.kernel, early, *launch.grid)

    @lru_cache(maxsize=1024)  # noqa: B019  (Devices last for good. Many shapes have the same grid.)
    def _launcher(self, function: int, kernel: Kernel, early: bool, *grid: int) -> Launcher:
        start, handle, context = entry_point("cuLaunchKernelEx"), c_void_p.from_param(function), self._context
        latest = (-1, b"")

        def launcher(params: bytes, stream: int) -> None:
            nonlocal latest
            known, config = latest
            if known != stream:
                _, config = latest = stream, launch_config(kernel, grid, stream, early)
            if driver.ctxGetCurrent() == context:
                status = start(config, handle, _argument_list(params), None)
            else:
                with self._current():
                    status = start(config, handle, _argument_list(params), None)
            if status:
                raise failure(f"{self.target} cannot launch {kernel.entry}: cuLaunchKernelEx", status)

        return launcher

    def synchronize(self, stream: int) -> None:
        with self._current():
            runtime.streamSynchronize(stream)

    def synchronize_all(self) -> None:
        with self._current():
            synchronize_context()

    def follow(self, stream: int, leader: int) -> None:
        with self._current():
            event = cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(event.ptr, leader)
            runtime.streamWaitEvent(stream, event.ptr)

    def time(self, work: Callable[[], None], stream: int) -> float:
        pause = self._pause
        with self._current():
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            driver.launchKernel(pause, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0)
            runtime.eventRecord(start.ptr, stream)
            work()
            runtime.eventRecord(end.ptr, stream)
            end.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, end))

    def is_capturing(self, stream: int) -> bool:
        if not stream:  # The default stream cannot be captured.
            return False
        with self._current():
            return bool(runtime.streamIsCapturing(stream))

    def mark(self, stream: int) -> Callable[[], bool]:
        with self._current():
            event = cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(event.ptr, stream)

        def has_ended() -> bool:
            with self._current():
                return not is_pending(event.ptr)

        return has_ended

    def mark_graph(self, stream: int) -> Callable[[], bool]:
        with self._current():
            return mark_graph(stream)

    def encode_tensor_map(self, tensor_map: TensorMap, ptr: int) -> bytes:
        if driver.ctxGetCurrent() == self._context:
            return encode_tensor_map(tensor_map, ptr)
        with self._current():
            return encode_tensor_map(tensor_map, ptr)

    @cached_property
    def _context(self) -> int:
        """The device's primary context, which CuPy and PyTorch use too."""
        return retain_primary_context(self._index)

    @cached_property
    def _pause(self) -> int:
        binary = compile_cached(self.compiler, _PAUSE)
        with self._current():
            return int(driver.moduleGetFunction(driver.moduleLoadData(binary), _PAUSE.entry))

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Makes the device current for a while, and turns CuPy's errors into ours."""
        try:
            ours, previous = self._context, driver.ctxGetCurrent()
            if previous != ours:
                driver.ctxSetCurrent(ours)
            try:
                yield
            finally:
                if previous != ours:
                    driver.ctxSetCurrent(previous)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise OutOfMemoryError(f"{self.target}: {error}") from error
        except (driver.CUDADriverError, runtime.CUDARuntimeError) as error:
            raise LaunchError(f"{self.target}: {error}") from error
