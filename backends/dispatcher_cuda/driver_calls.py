"""The driver calls that CuPy lacks: contexts, tensor maps, launches with attributes, and lifetimes.

Launches and tensor maps go by ctypes: the bindings' objects cost several microseconds for each new shape.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache
from struct import Struct, pack
from typing import Any

from cuda.bindings import driver

from dispatcher.errors import LaunchError
from dispatcher.plugin import Kernel, TensorMap
from dispatcher_cuda.backend import FORK_HINT

_Axes = tuple[int, ...]
_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64
_MapMemory = ctypes.c_char * (_TENSOR_MAP_BYTES + _TENSOR_MAP_ALIGNMENT)
# CUtensorMapDataType by the element's bytes, and CUtensorMapSwizzle by its span.
_UNSIGNED, _SWIZZLES = {1: 0, 2: 1, 4: 2, 8: 4}, {0: 0, 32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _PROMOTE_128_BYTES, _FILL_ZEROS = 0, 2, 0
_LAUNCH_CONFIG = Struct("7IPPI0P")
"""CUlaunchConfig: the grid, the block, shared bytes, the stream, the attributes and their count."""

# The driver reports a graph's end to a C function, on a thread of its own, perhaps as Python exits. Python's
# plain C locks need no interpreter, and releasing one has the right signature.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_RELEASE_LOCK = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


def _checked(call: str, answer: tuple[Any, ...]) -> Any:
    if answer[0] != driver.CUresult.CUDA_SUCCESS:
        raise failure(call, answer[0])
    return answer[-1]


def retain_primary_context(index: int) -> int:
    return int(_checked("cuDevicePrimaryCtxRetain", driver.cuDevicePrimaryCtxRetain(index)))


def synchronize_context() -> None:
    _checked("cuCtxSynchronize", driver.cuCtxSynchronize())


def is_pending(event: int) -> bool:
    """Asking spoils any capture, unless the thread's mode is relaxed. After a fault nothing is pending."""
    exchange = driver.cuThreadExchangeStreamCaptureMode
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = _checked("cuThreadExchangeStreamCaptureMode", exchange(relaxed))
    try:
        return bool(driver.cuEventQuery(event)[0] == driver.CUresult.CUDA_ERROR_NOT_READY)
    finally:
        exchange(mode)


def mark_graph(stream: int) -> Callable[[], bool]:
    """A test of whether the graph being captured, its executables and their launches are all gone."""
    answer = driver.cuStreamGetCaptureInfo(stream)
    _checked("cuStreamGetCaptureInfo", answer)
    lock = _new_lock()
    _take_lock(lock, 0)
    no_sync = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    move = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    token = _checked("cuUserObjectCreate", driver.cuUserObjectCreate(lock, _RELEASE_LOCK, 1, no_sync))
    _checked("cuGraphRetainUserObject", driver.cuGraphRetainUserObject(answer[3], token, 1, move))

    def is_gone() -> bool:
        if released := _take_lock(lock, 0):
            _free_lock(lock)
        return bool(released)

    return is_gone


@cache
def entry_point(name: str) -> Any:
    """The driver's function as of CUDA 12. It takes an `int` as C's, and `bytes` by their address."""
    answer = driver.cuGetProcAddress(name.encode(), 12000, 0)
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(_checked("cuGetProcAddress", answer[:2])))


def failure(call: str, status: int) -> LaunchError:
    forked = status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
    name = next((result.name for result in driver.CUresult if result == status), status)
    return LaunchError(f"{call} failed: {name}" + (f". {FORK_HINT}" if forked else ""))


@lru_cache(maxsize=1024)  # K and V share an entry, and so do a model's layers.
def _map_arrays(shape: _Axes, strides: _Axes, box: _Axes, size: int) -> tuple[bytes, ...]:
    """The driver lists axes innermost first, and leaves out that one's stride."""
    rank = len(shape)
    # An axis of one element may have any stride, but the driver still wants a multiple of 16.
    steps = [strides[axis] * size if shape[axis] > 1 else 16 for axis in range(rank - 2, -1, -1)]
    wide, narrow = f"{rank}Q", f"{rank}I"
    return pack(wide, *shape[::-1]), pack(wide, *steps, 0), pack(narrow, *box[::-1]), pack("I", 1) * rank


def encode_tensor_map(tensor_map: TensorMap, ptr: int) -> bytes:
    tensor, size, memory = tensor_map.tensor, tensor_map.tensor.dtype.itemsize, _MapMemory()
    start = -ctypes.addressof(memory) % _TENSOR_MAP_ALIGNMENT
    status = entry_point("cuTensorMapEncodeTiled")(
        ctypes.byref(memory, start), _UNSIGNED[size], len(tensor.shape), ctypes.c_void_p(ptr),
        *_map_arrays(tensor.shape, tensor.strides, tensor_map.box, size),
        _NOT_INTERLEAVED, _SWIZZLES[tensor_map.swizzle_bytes], _PROMOTE_128_BYTES, _FILL_ZEROS,
    )  # fmt: skip
    if status:
        raise failure("cuTensorMapEncodeTiled", status)
    return memory.raw[start : start + _TENSOR_MAP_BYTES]


@cache
def _early_start() -> Any:
    """The attribute of a programmatic dependent launch."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def launch_config(kernel: Kernel, grid: _Axes, stream: int, early: bool) -> bytes:
    block = kernel.threads, 1, 1, kernel.shared_bytes
    return _LAUNCH_CONFIG.pack(*grid, *block, stream, _early_start().getPtr(), early)
