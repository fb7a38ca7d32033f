"""Describes a tensor to the emulated TMA, and refuses what NVIDIA's driver would."""

from __future__ import annotations

import struct

from dispatcher.errors import LaunchError
from dispatcher.plugin import TensorMap

_LAYOUT = struct.Struct("Q3i5i5i5q24x")  # `TensorMap` of native/underway.h, in 128 bytes.


def encode_tensor_map(tensor_map: TensorMap, ptr: int) -> bytes:
    tensor, box, swizzle = tensor_map.tensor, tensor_map.box, tensor_map.swizzle_bytes
    size, axes = tensor.dtype.itemsize, tensor.ndim
    strides = [stride * size * (n > 1) for n, stride in zip(tensor.shape, tensor.strides, strict=True)]
    row = sum(box[-1:]) * size
    rules = {
        "1 to 5 axes, with an extent of 1 to 256 in the box for each": 1 <= len(box) == axes <= 5
        and all(1 <= extent <= 256 for extent in box),
        "1 to 2^31 - 1 elements along each axis": all(0 < n < 2**31 for n in tensor.shape),
        "contiguous rows": strides[-1:] in ([0], [size]),
        "an address and strides that are multiples of 16 bytes, below 2^40": ptr % 16 == 0
        and all(stride % 16 == 0 and 0 <= stride < 2**40 for stride in strides[:-1]),
        "a box whose rows are a multiple of 16 bytes": row % 16 == 0,
        "no swizzle, or one of 32, 64 or 128 bytes that the box's rows fill": swizzle == 0
        or swizzle == row in (32, 64, 128),
    }
    for rule, holds in rules.items():
        if not holds:
            raise LaunchError(f"TMA needs {rule}, but got {tensor_map}")
    rest = (0,) * (5 - axes)
    return _LAYOUT.pack(ptr, axes, size, swizzle, *tensor.shape, *rest, *box, *rest, *strides, *rest)
