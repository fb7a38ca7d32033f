"""Moves strided tensors between the host and a device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.core.compile.program import launch_once
from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.builder import PlanBuilder
from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.spec import ALIGNMENT, TensorSpec
from dispatcher.core.tensors.base import array_at, device_allocator

_BYTE = np.dtype(np.uint8)
_CHEAP_BYTES = 2**24


def _span_bytes(spec: TensorSpec) -> int:
    low, high = spec.span
    return high - low


def uploaded_spec(spec: TensorSpec) -> TensorSpec:
    """A host tensor as it will lie on a device: transposed or broadcast as it is, but without gaps."""
    if _span_bytes(spec) > spec.nbytes:
        return TensorSpec.dense(spec.buffer, spec.shape, spec.dtype)
    return replace(spec, misalignment=-spec.span[0] % ALIGNMENT)


def upload(ptr: int, spec: TensorSpec, device: KernelDevice, stream: int) -> tuple[Any, int]:
    """Copies the host tensor at `ptr`. Gives the allocation, and the address for its `uploaded_spec`."""
    staged = uploaded_spec(spec)
    low, nbytes = staged.span[0], _span_bytes(staged)
    allocation, base = device_allocator(nbytes, device)(stream)
    if staged.strides != spec.strides:
        device.upload(base, np.ascontiguousarray(array_at(ptr, spec)).reshape(-1).view(_BYTE), stream)
    elif nbytes:
        device.upload(base, array_at(ptr + low, TensorSpec.of_bytes("", nbytes)), stream)
    return allocation, base - low


def gather(ptr: int, spec: TensorSpec, device: KernelDevice, stream: int) -> tuple[Any, int, TensorSpec]:
    """Queues a dense copy of the device tensor at `ptr`. Gives its allocation, address and spec."""
    dense = TensorSpec.dense("<gathered>", spec.shape, spec.dtype)
    allocation, base = device_allocator(dense.nbytes, device)(stream)
    builder = PlanBuilder()
    builder.copy(spec, dense)
    launch_once(builder.build(), device, {spec.buffer: (ptr, spec), dense.buffer: (base, dense)}, stream)
    return allocation, base, dense


def download(ptr: int, spec: TensorSpec, device: KernelDevice, stream: int) -> Array:
    """A host copy of the device tensor at `ptr`."""
    low, nbytes = spec.span[0], _span_bytes(spec)
    if nbytes > max(4 * spec.nbytes, _CHEAP_BYTES):  # Mostly gaps: gather it on the device first.
        _allocation, base, dense = gather(ptr, spec, device, stream)
        return download(base, dense, device, stream)
    data = np.empty(nbytes, _BYTE)
    if nbytes:
        device.download(data, ptr + low, stream)
    return array_at(data.ctypes.data - low, spec, data)
