"""Weights that were rearranged once."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dispatcher.core.compile.program import launch_once
from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.builder import PlanBuilder
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.op import Op
from dispatcher.core.contract.plan import Plan
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.plugins.targets import device_at
from dispatcher.core.tensors.base import HOST, Framework, Place
from dispatcher.core.tensors.dlpack import OWN, DLPackTensor
from dispatcher.core.tensors.transfer import upload, uploaded_spec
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


def pack_on_device(
    op: Op[Any, Any],
    config: OpConfig,
    weight: tuple[int, TensorSpec],
    on_host: bool,
    library: Framework,
    device: KernelDevice,
) -> Packed | None:
    """Packs the weight at that address by a kernel, and waits. None where the host is the place for it."""
    ptr, spec = weight
    if device.dlpack_device == HOST or (on_host and spec.packing is not None):
        return None
    seen = uploaded_spec(spec) if on_host else spec
    planned = op.plan_packing(config, seen, device.arch) if spec.packing is None else _copy_of(spec)
    if planned is None:
        return None
    (plan, packed), stream = planned, library.stream_getter(device.dlpack_device)()
    tensor, target = library.allocator(packed, device)(stream)
    if on_host:
        _allocation, ptr = upload(ptr, spec, device, stream)
    launch_once(plan, device, {seen.buffer: (ptr, seen), packed.buffer: (target, packed)}, stream)
    device.synchronize(stream)  # So that any stream may use the result.
    return Packed(tensor, packed.packing)


def _copy_of(packed: TensorSpec) -> tuple[Plan, TensorSpec]:
    copy, builder = TensorSpec.dense("<copy>", packed.shape, packed.dtype), PlanBuilder()
    builder.copy(packed, copy)
    return builder.build(), replace(copy, packing=packed.packing)
