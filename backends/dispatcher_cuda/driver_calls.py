"""The driver calls that CuPy lacks: contexts, tensor maps, launches with attributes, and lifetimes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import driver

from dispatcher.errors import LaunchError
from dispatcher.plugin import TensorMap
from dispatcher_cuda.backend import FORK_HINT

_TENSOR_MAP_BYTES = 128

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
        forked = answer[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
        raise LaunchError(f"{call} failed: {answer[0].name}" + (f". {FORK_HINT}" if forked else ""))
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


@lru_cache(maxsize=1024)
def _map_arguments(tensor_map: TensorMap) -> tuple[Any, ...]:
    """The driver lists axes innermost first, and leaves out that one's stride."""
    tensor, size = tensor_map.tensor, tensor_map.tensor.dtype.itemsize
    # An axis of one element may have any stride, but the driver still wants a multiple of 16.
    strides = [
        stride * size if extent > 1 else 16
        for extent, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    swizzle = f"{tensor_map.swizzle_bytes}B" if tensor_map.swizzle_bytes else "NONE"
    return (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
        [driver.cuuint64_t(extent) for extent in reversed(tensor.shape)],
        [driver.cuuint64_t(stride) for stride in reversed(strides[:-1])],
        [driver.cuuint32_t(extent) for extent in reversed(tensor_map.box)],
        [driver.cuuint32_t(1)] * tensor.ndim,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def encode_tensor_map(tensor_map: TensorMap, ptr: int) -> bytes:
    element, *rest = _map_arguments(tensor_map)
    answer = driver.cuTensorMapEncodeTiled(element, tensor_map.tensor.ndim, ptr, *rest)
    encoded = _checked("cuTensorMapEncodeTiled", answer)
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)


@cache
def _early_start() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


@lru_cache(maxsize=1024)
def early_launcher(
    function: int, grid: tuple[int, int, int], threads: int, shared_bytes: int
) -> Callable[[int, int, int], None]:
    """A programmatic dependent launch, given a stream, the address of the parameter pointers, and 0."""
    handle = driver.CUfunction(function)

    @lru_cache(maxsize=64)
    def configuration(stream: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.hStream = driver.CUstream(stream)
        config.attrs = [_early_start()]
        config.numAttrs = 1
        return config

    def start(stream: int, params: int, extra: int) -> None:
        _checked("cuLaunchKernelEx", driver.cuLaunchKernelEx(configuration(stream), handle, params, extra))

    return start
