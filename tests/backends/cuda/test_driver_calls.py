"""What goes to the driver by ctypes, held against NVIDIA's own bindings. It needs no GPU."""

import ctypes

import numpy as np
import pytest

from dispatcher import LaunchError
from dispatcher.plugin import Kernel, TensorMap, TensorSpec

driver = pytest.importorskip("cuda.bindings.driver")
calls = pytest.importorskip("dispatcher_cuda.driver_calls")


@pytest.mark.parametrize("early", [False, True])
def test_a_launch_config_is_the_drivers_struct(early):
    kernel, grid = Kernel("k.cpp", "k", 96, {}, shared_bytes=4096), (2**31 - 1, 3, 5)
    memory = ctypes.create_string_buffer(calls.launch_config(kernel, grid, 2**40 + 8, early))
    config = driver.CUlaunchConfig(_ptr=ctypes.addressof(memory))
    assert (config.gridDimX, config.gridDimY, config.gridDimZ) == grid
    assert (config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes) == (96, 1, 1, 4096)
    assert (int(config.hStream), config.numAttrs) == (2**40 + 8, early)
    attribute = driver.CUlaunchAttribute(_ptr=ctypes.c_void_p.from_buffer(memory, 40).value)
    assert attribute.value.programmaticStreamSerializationAllowed == 1


@pytest.mark.parametrize(("size", "swizzle"), [(1, 0), (2, 128), (4, 64), (8, 32)])
def test_a_tensor_map_reaches_the_driver_innermost_first(monkeypatch, size, swizzle):
    wide, narrow, seen = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32), []
    pointer, enum = ctypes.c_void_p, ctypes.c_int

    @ctypes.CFUNCTYPE(enum, pointer, enum, enum, pointer, wide, wide, narrow, narrow, *[enum] * 4)
    def encode(out, element, rank, ptr, shape, strides, box, steps, *options):
        seen[:] = out % 64, element, ptr, shape[:rank], strides[: rank - 1], box[:rank], steps[:rank], options
        ctypes.memmove(out, bytes(range(128)), 128)
        return ptr % 16

    untyped = ctypes.cast(encode, ctypes.CFUNCTYPE(enum))
    monkeypatch.setattr(calls, "entry_point", lambda name: untyped)
    tensor = TensorSpec("k", (5, 1, 7, 32), (2**34, -3, 64, 1), np.dtype(f"u{size}"))
    tensor_map = TensorMap(tensor, (1, 1, 4, 16), swizzle)
    assert calls.encode_tensor_map(tensor_map, 2**45) == bytes(range(128))
    element = driver.CUtensorMapDataType[f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"]
    options = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle["CU_TENSOR_MAP_SWIZZLE_" + (f"{swizzle}B" if swizzle else "NONE")],
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    strides = [64 * size, 16, 2**34 * size]
    assert seen == [0, element, 2**45, [32, 7, 1, 5], strides, [16, 4, 1, 1], [1] * 4, options]
    with pytest.raises(LaunchError, match="cuTensorMapEncodeTiled failed: CUDA_ERROR_INVALID_VALUE"):
        calls.encode_tensor_map(tensor_map, 2**45 + 1)
