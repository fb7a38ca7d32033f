"""What the core needs of an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.dtypes import Array, DType
from dispatcher.core.contract.spec import ALIGNMENT, TensorSpec
from dispatcher.errors import UnsupportedError

Place = tuple[int, int]
"""DLPack's device type and index."""

HOST: Place = (1, 0)

Allocator = Callable[[int], tuple[Any, int]]
"""Given a stream, gives a fresh tensor and its address."""

Finisher = Callable[[Any, Any], Any]
"""Given an output that was written and the call's first tensor, gives what the caller gets."""


@dataclass(slots=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    place: Place
    writeable: bool = True

    def spec(self, name: str, ptr: int, packing: Any = None) -> TensorSpec:
        return TensorSpec(name, self.shape, self.strides, self.dtype, ptr % ALIGNMENT, 0, packing)


class Framework(ABC):
    """`probe` and the functions that the others return are the hot path."""

    knows_streams = False
    """Whether `stream_getter` gives the stream on which the library itself works."""

    @abstractmethod
    def probe(self, tensor: Any) -> tuple[Any, int, Any]:
        """A hashable signature that decides the layout; the address; and what keeps that address valid.

        The signature is a tuple, and starts with the shape and the strides. The message of an `InputError`
        reads on from the argument's name.
        """

    @abstractmethod
    def layout(self, name: str, tensor: Any, signature: Any) -> Layout:
        """Raises `InputError` for a tensor that no kernel can take."""

    @abstractmethod
    def allocator(self, spec: TensorSpec, device: KernelDevice | None) -> Allocator:
        """For dense outputs on `device`, or with None on the host."""

    def scratch_allocator(self, nbytes: int, device: KernelDevice) -> Allocator:
        return device_allocator(nbytes, device)

    def stream_getter(self, place: Place) -> Callable[[], int]:
        """For the caller's current stream."""
        return lambda: 0

    def guard(self) -> Callable[[list[Any]], None] | None:
        """Given a call's values, raises `InputError` where the library's present state forbids a launch."""
        return None

    def finisher(self, fresh: bool) -> Finisher | None:
        """For an output that is `fresh`, or else the caller's own; None where there is nothing to do."""
        return None


def place_of(tensor: Any) -> Place:
    """A library may ask its GPU's runtime for this, which is the first thing to fail in a forked child."""
    try:
        kind, index = tensor.__dlpack_device__()
    except RuntimeError as error:
        raise UnsupportedError(
            f"a tensor's library cannot tell its device: {error}. "
            "If this process was forked after its parent used the GPU, start it with 'spawn' instead."
        ) from error
    return int(kind), int(index)


def device_allocator(nbytes: int, device: KernelDevice) -> Allocator:
    def allocate(stream: int) -> tuple[Any, int]:
        allocation = device.allocate(max(nbytes, 1), stream)
        return allocation, allocation.ptr

    return allocate


def array_at(ptr: int, spec: TensorSpec, owner: Any = None) -> Array:
    """A NumPy view of the memory at `ptr` that keeps `owner` alive. Making it touches no element."""
    if spec.size == 0:
        return np.empty(spec.shape, spec.dtype)
    size = spec.dtype.itemsize
    interface = {
        "version": 3,
        "data": (ptr, False),
        "shape": spec.shape,
        "strides": tuple(stride * size for stride in spec.strides),
        "typestr": f"=u{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(spec.dtype)
