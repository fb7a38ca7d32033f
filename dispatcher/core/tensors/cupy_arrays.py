"""CuPy arrays. Only made once the caller has imported CuPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.tensors.base import Allocator, Framework, Layout, Place, place_of
from dispatcher.errors import InputError


class CupyFramework(Framework):
    knows_streams = True

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def probe(self, tensor: Any) -> tuple[Any, int, Any]:
        data = tensor.data
        return (tensor.shape, tensor.strides, tensor.dtype, data.device_id), data.ptr, tensor

    def layout(self, name: str, tensor: Any, signature: Any) -> Layout:
        shape, strides, dtype, index = signature
        if any(step % dtype.itemsize for step in strides):
            raise InputError(f"{name} has elements that are not aligned to their own size, {dtype.itemsize}")
        place = (place_of(tensor)[0], index)
        return Layout(shape, tuple(stride // dtype.itemsize for stride in strides), dtype, place)

    def allocator(self, spec: TensorSpec, device: KernelDevice | None) -> Allocator:
        assert device is not None
        cupy, index = self._cupy, device.dlpack_device[1]

        def allocate(stream: int) -> tuple[Any, int]:
            if cupy.cuda.runtime.getDevice() == index:
                array = cupy.ndarray(spec.shape, spec.dtype)
            else:
                with cupy.cuda.Device(index):
                    array = cupy.ndarray(spec.shape, spec.dtype)
            return array, array.data.ptr

        return allocate

    def stream_getter(self, place: Place) -> Callable[[], int]:
        current = self._cupy.cuda.get_current_stream
        return lambda: int(current(place[1]).ptr)
