"""Tensors of any other library, through DLPack."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.dtypes import ELEMENT_TYPES, Array, DType, element_type
from dispatcher.core.contract.spec import TensorSpec, dense_strides
from dispatcher.core.plugins.gpus import refuse_inherited
from dispatcher.core.plugins.targets import device_at
from dispatcher.core.tensors import transfer
from dispatcher.core.tensors.base import (
    HOST,
    Allocator,
    Finisher,
    Framework,
    Layout,
    Place,
    array_at,
    device_allocator,
    place_of,
)
from dispatcher.core.tensors.lifetimes import Loan
from dispatcher.core.tensors.numpy_arrays import NumpyFramework
from dispatcher.errors import InputError

_HOST_TYPES = (1, 3, 11)  # Plain memory, and memory that a runtime has pinned.
_DTYPES = {(row.dlpack_code, 8 * row.dtype.itemsize): row.dtype for row in ELEMENT_TYPES.values()}
_READ_ONLY, _IS_COPY = 1, 2
_MAJOR = 1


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


def _open(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    """The capsule's tensor, and any header. It stays unconsumed, so it frees the tensor when it goes."""
    name = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise InputError(f"gave {capsule!r:.60} through DLPack; expected a capsule that was not yet used")
    managed = _Versioned.from_address(_capsule_pointer(capsule, name))
    major, minor = managed.version
    if major != _MAJOR:  # Any field after the deleter may have moved.
        raise InputError(f"came as DLPack {major}.{minor}; expected a version {_MAJOR}.x")
    return managed.tensor, managed


def _export(tensor: Any, place: Place) -> Any:
    """The tensor's capsule. Its library makes the default stream wait for the work that fills it."""
    try:
        request = {}
        if place != HOST:
            refuse_inherited(device := device_at(place))
            request["stream"] = device.dlpack_default_stream
        try:
            return tensor.__dlpack__(max_version=(_MAJOR, 0), **request)
        except TypeError:
            return tensor.__dlpack__(**request)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot be taken through DLPack: {error}") from error


@dataclass(frozen=True)
class DLPackTensor:
    """A tensor in the backend's own memory, for work on the default stream. Any `from_dlpack` takes it."""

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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._device is None:
            return np.array(array_at(self._ptr, self._spec, self._owner), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"this tensor is on {self._device.target}, so NumPy needs a copy")
        return np.asarray(transfer.download(self._ptr, self._spec, self._device, 0), dtype)

    def __dlpack_device__(self) -> Place:
        return HOST if self._device is None else self._device.dlpack_device

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        place = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        moves = place != self.__dlpack_device__()
        if moves and (place != HOST or copy is False):
            raise BufferError(
                f"this tensor is on DLPack's device {self.__dlpack_device__()}, and cannot be given on "
                f"{place} with copy={copy}; it can be shared where it is, or copied there or to the CPU"
            )
        if place == HOST and stream not in (None, -1):
            raise BufferError(f"stream is {stream!r}; expected None, as the CPU has no streams")
        given = self._copied(to_host=place == HOST) if copy or moves else self
        owner, device = given._owner, given._device
        if device is not None and stream not in (None, device.dlpack_default_stream):
            owner = Loan(device, given._spec.nbytes, owner)
            if stream != -1:
                device.follow(stream, 0)
        # NumPy's capsule brings a deleter that is safe from any thread. Only its labels are wrong.
        words = replace(given._spec, dtype=np.dtype(f"u{self.dtype.itemsize}"))
        capsule = array_at(given._ptr, words, owner).__dlpack__(max_version=max_version)
        tensor, header = _open(capsule)
        tensor.device_type, tensor.device_index = place
        if not words.size:
            tensor.data = None
        tensor.code = element_type(self.dtype).dlpack_code
        if header is not None and given is not self:
            header.flags |= _IS_COPY
        return capsule

    def _copied(self, to_host: bool) -> DLPackTensor:
        if self._device is not None and not to_host:
            return DLPackTensor(*transfer.gather(self._ptr, self._spec, self._device, 0), self._device)
        array = np.array(self, order="C")
        return DLPackTensor(array, array.ctypes.data, TensorSpec.dense("", self.shape, self.dtype), None)


class DLPackFramework(Framework):
    """Such a library has no current stream that we could know, so its work goes on the default one."""

    def probe(self, tensor: Any) -> tuple[Any, int, Any]:
        kind, index = place_of(tensor)
        place = HOST if kind in _HOST_TYPES else (kind, index)
        capsule = _export(tensor, place)
        found, header = _open(capsule)
        flags = 0 if header is None else header.flags
        shape = tuple(found.shape[: found.ndim]) if found.ndim else ()
        strides = tuple(found.strides[: found.ndim]) if found.strides else dense_strides(shape)
        writeable = not flags & (_READ_ONLY | _IS_COPY)
        signature = (shape, strides, found.code, found.bits, found.lanes, place, writeable)
        return signature, (found.data or 0) + found.byte_offset, capsule

    def layout(self, name: str, tensor: Any, signature: Any) -> Layout:
        shape, strides, code, bits, lanes, place, writeable = signature
        if (code, bits) not in _DTYPES or lanes != 1:
            raise InputError(
                f"{name} has the DLPack type code {code} of {bits} x {lanes}; no kernel takes it"
            )
        return Layout(shape, strides, _DTYPES[code, bits], place, writeable)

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


class OwnFramework(DLPackFramework):
    """For a `DLPackTensor`, which needs no capsule."""

    def probe(self, tensor: Any) -> tuple[Any, int, Any]:
        spec = tensor._spec
        return (spec.shape, spec.strides, spec.dtype, tensor.__dlpack_device__()), tensor._ptr, tensor

    def layout(self, name: str, tensor: Any, signature: Any) -> Layout:
        return Layout(*signature)


DLPACK, OWN = DLPackFramework(), OwnFramework()


def _in_library_of(output: Any, like: Any) -> Any:
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    convert = getattr(like, "from_dlpack", None) or getattr(library, "from_dlpack", None)
    return convert(output) if convert else output
