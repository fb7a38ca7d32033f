"""Weights that were uploaded and rearranged once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.tensors.base import Layout
from dispatcher.core.tensors.numpy_arrays import NumpyFramework


class Packed:
    """What `pack` gives. It lives on one device, and keeps the raw weight on the host for the check."""

    raw: Array
    target: str
    nbytes: int

    def __init__(self, raw: Array, packed: Array, packing: Hashable, device: KernelDevice) -> None:
        data = np.ascontiguousarray(packed)
        self._allocation = device.allocate(max(data.nbytes, 1), 0)
        if data.size:
            device.upload(self._allocation.ptr, data.reshape(-1).view(np.uint8), 0)
        self._signature = (replace(TensorSpec.dense("", data.shape, data.dtype), packing=packing), device)
        self.raw = raw
        self.target = device.target
        self.nbytes = data.nbytes

    def __copy__(self) -> Packed:
        return self  # It never changes.

    def __deepcopy__(self, memo: Any) -> Packed:
        return self

    def __reduce__(self) -> Any:
        raise TypeError(f"a packed weight lives on {self.target}; store its `raw` array, and pack that again")

    def __repr__(self) -> str:
        return f"<Packed weight of {self.nbytes} bytes on {self.target}>"


@dataclass(frozen=True, kw_only=True)
class PackedLayout(Layout):
    packing: Hashable
    device: KernelDevice

    def spec(self, name: str, ptr: int) -> TensorSpec:
        return replace(super().spec(name, ptr), packing=self.packing)


class PackedFramework(NumpyFramework):
    def probe(self, tensor: Any) -> tuple[Any, int, Any]:
        return tensor._signature, tensor._allocation.ptr, tensor

    def layout(self, name: str, tensor: Any, signature: Any) -> Layout:
        spec, device = signature
        place = device.dlpack_device
        return PackedLayout(
            spec.shape, spec.strides, spec.dtype, place, False, packing=spec.packing, device=device
        )
