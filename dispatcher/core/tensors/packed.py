"""Weights that were rearranged once."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.plugins.targets import device_at
from dispatcher.core.tensors.base import HOST, Framework, Place
from dispatcher.core.tensors.dlpack import OWN, DLPackTensor
from dispatcher.errors import InputError, UnsupportedError


@dataclass(eq=False, repr=False)
class Packed:
    """What `pack` gives: an ordinary tensor, and a tag that says how it is arranged. Both may be stored."""

    data: Any
    tag: Any

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.data.shape) * self.data.dtype.itemsize)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.data, DLPackTensor):  # It has no library to pickle it.
            return Packed, (np.array(self.data), self.tag), self.data.__dlpack_device__()
        return Packed, (self.data, self.tag)

    def __setstate__(self, place: Place) -> None:
        with suppress(InputError, UnsupportedError):  # With no such device here, it stays on the host.
            self.data = tensor_of(self.data, OWN, device_at(place))

    def __repr__(self) -> str:
        return f"<Packed {self.tag} in a {type(self.data).__name__}>"


Packed.__module__ = "dispatcher"  # Pickles name it so, wherever it is defined.


def tensor_of(array: Array, library: Framework, device: KernelDevice) -> Any:
    """A copy of `array` on the device, as a tensor of that library."""
    on_host = device.dlpack_device == HOST
    stream = 0 if on_host else library.stream_getter(device.dlpack_device)()
    spec = TensorSpec.dense("", array.shape, array.dtype)
    tensor, ptr = library.allocator(spec, None if on_host else device)(stream)
    if array.size:
        device.upload(ptr, np.ascontiguousarray(array).reshape(-1).view(np.uint8), stream)
    return tensor
