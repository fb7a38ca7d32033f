"""Tensors of any other library, through DLPack."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dispatcher.core.backend import KernelDevice
from dispatcher.core.dtypes import DTYPES_BY_NAME, DType
from dispatcher.core.spec import TensorSpec, dense_strides
from dispatcher.core.targets import device_at
from dispatcher.core.tensors.base import (
    HOST,
    Allocator,
    Finisher,
    Framework,
    Layout,
    Place,
    array_at,
    device_allocator,
)
from dispatcher.core.tensors.numpy_arrays import NumpyFramework
from dispatcher.errors import InputError

_HOST_TYPES = (1, 3, 11)  # Plain memory, and memory that a runtime has pinned.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_READ_ONLY, _IS_COPY = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """The capsule's tensor and flags. It stays unconsumed, so it frees the tensor when it goes."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(address)
        return managed.tensor, managed.flags
    return _Tensor.from_address(address), 0


def _export(tensor: Any, place: Place) -> Any:
    """The tensor's capsule. Its library makes the default stream wait for the work that fills it."""
    try:
        request = {} if place == HOST else {"stream": device_at(place).dlpack_default_stream}
        try:
            return tensor.__dlpack__(max_version=(1, 0), **request)
        except TypeError:
            return tensor.__dlpack__(**request)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot be taken through DLPack: {error}") from error


@dataclass(frozen=True)
class DLPackTensor:
    """An output for a library that we know only through DLPack; its `from_dlpack` takes this."""

    _owner: Any
    _ptr: int
    _spec: TensorSpec
    _device: KernelDevice | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    def __dlpack_device__(self) -> Place:
        return HOST if self._device is None else self._device.dlpack_device

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this tensor can only be shared where it is")
        if self._device is not None and stream not in (None, -1, self._device.dlpack_default_stream):
            self._device.follow(stream, 0)
        # NumPy's capsule brings a deleter that is safe from any thread. Only its labels are wrong.
        words = replace(self._spec, dtype=np.dtype(f"u{self.dtype.itemsize}"))
        capsule = array_at(self._ptr, words, self._owner).__dlpack__(max_version=max_version)
        tensor, _ = _open(capsule)
        tensor.device_type, tensor.device_index = self.__dlpack_device__()
        if not words.size:
            tensor.data = None
        tensor.code = next(code for code, kind in _KINDS.items() if self.dtype.name.startswith(kind))
        return capsule


class DLPackFramework(Framework):
    """Such a library has no current stream that we could know, so its work goes on the default one."""

    def probe(self, tensor: Any) -> tuple[Any, int, Any]:
        kind, index = map(int, tensor.__dlpack_device__())
        place = HOST if kind in _HOST_TYPES else (kind, index)
        capsule = _export(tensor, place)
        found, flags = _open(capsule)
        shape = tuple(found.shape[: found.ndim]) if found.ndim else ()
        strides = tuple(found.strides[: found.ndim]) if found.strides else dense_strides(shape)
        name = _KINDS.get(found.code, f"code {found.code} of ") + ("" if found.code == 6 else str(found.bits))
        signature = (shape, strides, name, found.lanes, place, not flags & (_READ_ONLY | _IS_COPY))
        return signature, (found.data or 0) + found.byte_offset, capsule

    def layout(self, name: str, tensor: Any, signature: Any) -> Layout:
        shape, strides, dtype, lanes, place, writeable = signature
        if dtype not in DTYPES_BY_NAME or lanes != 1:
            raise InputError(f"{name} has the DLPack type {dtype} x {lanes}, which no kernel takes")
        return Layout(shape, strides, DTYPES_BY_NAME[dtype], place, writeable)

    def allocator(self, spec: TensorSpec, device: KernelDevice | None) -> Allocator:
        memory = (
            NumpyFramework().allocator(spec, None)
            if device is None
            else device_allocator(spec.nbytes, device)
        )

        def allocate(stream: int) -> tuple[Any, int]:
            owner, ptr = memory(stream)
            return DLPackTensor(owner, ptr, spec, device), ptr

        return allocate

    def finisher(self, fresh: bool) -> Finisher | None:
        return _in_library_of if fresh else None


def _in_library_of(output: Any, like: Any) -> Any:
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    convert = getattr(like, "from_dlpack", None) or getattr(library, "from_dlpack", None)
    return convert(output) if convert else output
