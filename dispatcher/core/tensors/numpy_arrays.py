"""NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.tensors.base import HOST, Allocator, Framework, Layout
from dispatcher.errors import InputError


class NumpyFramework(Framework):
    def probe(self, tensor: Array) -> tuple[Any, int, Any]:
        writeable = tensor.flags.writeable
        if not tensor.flags.aligned:  # Such as a field of a packed record: no kernel can address it.
            tensor, writeable = tensor.copy(), False
        return (tensor.shape, tensor.strides, tensor.dtype, writeable), tensor.ctypes.data, tensor

    def layout(self, name: str, tensor: Array, signature: Any) -> Layout:
        shape, strides, dtype, writeable = signature
        if hasattr(type(tensor), "mask"):
            raise InputError(f"{name} is a masked array, whose mask would be lost; expected a plain one")
        if dtype.kind in "OSU" or not dtype.itemsize:
            raise InputError(f"{name} has dtype {dtype}; expected numbers")
        return Layout(shape, tuple(stride // dtype.itemsize for stride in strides), dtype, HOST, writeable)

    def allocator(self, spec: TensorSpec, device: KernelDevice | None) -> Allocator:
        def allocate(stream: int) -> tuple[Any, int]:
            array = np.empty(spec.shape, spec.dtype)
            return array, array.ctypes.data

        return allocate
