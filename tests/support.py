"""What the tests of every op share."""

import ctypes
import mmap
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from dispatcher import DispatcherError, UnsupportedError
from dispatcher.core.call.request import Tensors
from dispatcher.core.contract.spec import ALIGNMENT
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import get_device
from dispatcher.core.tensors.base import HOST
from dispatcher.core.tensors.dlpack import DLPackTensor
from dispatcher.plugin import Variant

LAYER12 = Path(__file__).parent / "data" / "smollm2-layer12.safetensors"
_WHOLE_BUFFER_BYTES = 2**28


@cache
def gpu_problem(target):
    try:
        get_device(target)
    except DispatcherError as error:
        return str(error)
    return None


def lacking(need, reason):
    """Skips the test, or fails it where .ci/run has provided that need."""
    __tracebackhide__ = True
    if need in os.environ.get("DISPATCHER_TEST_PROVIDED", "").split():
        pytest.fail(f"CI provides the {need}, and yet: {reason}")
    pytest.skip(reason)


class _Planted(Variant):
    def __init__(self, variant, file, old, new):
        self.op, self.name = variant.op, variant.name
        self._variant, self._fault = variant, (file, old, new)

    def refusal(self, call, arch):
        return self._variant.refusal(call, arch)

    def plan(self, call, arch):
        file, old, new = self._fault
        plan = self._variant.plan(call, arch)
        launches, found = [], False
        for launch in plan.launches:
            text = launch.kernel.source(arch).headers.get(file, "")
            if old in text:
                found = True
                headers = {**launch.kernel.headers, file: text.replace(old, new)}
                launch = replace(launch, kernel=replace(launch.kernel, headers=headers))
            launches.append(launch)
        assert found, f"no kernel of this plan has {old!r} in {file}"
        return replace(plan, launches=tuple(launches))


def planted(variant, file, old, new):
    """The variant (an instance, or "op/name") with `old` replaced by `new` in a file of its source."""
    if isinstance(variant, str):
        op, name = variant.split("/")
        variant = next(known for known in registry().variants(op) if known.name == name)
    return _Planted(variant, file, old, new)


def compiler_or_skip(arch):
    """The vendor's own compiler, which needs no GPU."""
    try:
        return registry().backend("cuda" if arch.vendor == "nvidia" else "hip").compiler(arch)
    except UnsupportedError as error:
        pytest.skip(str(error))


def compile_cleanly(kernel, arch):
    """The compiler's account of a kernel that must stay in registers."""
    _, resources = compiler_or_skip(arch).inspect(kernel.source(arch))
    assert (resources.spill_bytes, resources.scratch_bytes, resources.warnings) == (0, 0, ()), (
        kernel.constants
    )
    return resources


def shifted(array, guard=0):
    """A copy that starts one element into its buffer, with `guard` all around it."""
    view = np.full(array.size + 32, guard, array.dtype)[1 : 1 + array.size].reshape(array.shape)
    view[...] = array
    return view


def on_target(array, target):
    """A NumPy view where the target runs, with its strides and alignment: on `cuda`, a CuPy array.

    All of the buffer under the view goes along, and with it any guard bytes.
    """
    device = get_device(target)
    if getattr(device, "dlpack_device", HOST) == HOST or not isinstance(array, np.ndarray):
        return array
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    low, high = np.lib.array_utils.byte_bounds(array)
    root_low, root_high = np.lib.array_utils.byte_bounds(root)
    low, high = min(low, root_low), max(high, root_high)
    start = low - low % ALIGNMENT
    allocation = device.allocate(high - start + 1, 0)
    # Of a huge, mostly untouched buffer only the view's own rows go.
    huge = high - low > _WHOLE_BUFFER_BYTES and array.nbytes < (high - low) // 16
    pieces = _dense_pieces(array) if huge else [(low, high)]
    for first, end in pieces:
        if end > first:
            device.upload(allocation.ptr + first - start, _bytes_at(first, end), 0)
    offset = array.ctypes.data - start
    if target.startswith("cuda"):
        import cupy

        return cupy.ndarray(array.shape, array.dtype, allocation + offset, array.strides)
    spec = Tensors(["array"], [array]).described["array"]
    return DLPackTensor(allocation, allocation.ptr + offset, spec, device)


def to_host(tensor):
    """A NumPy copy of a tensor of any kind, or a tuple of them."""
    if isinstance(tensor, tuple):
        return tuple(map(to_host, tensor))
    return np.array(Tensors(["tensor"], [tensor]).on_host("tensor"))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _dense_pieces(array):
    low, high = np.lib.array_utils.byte_bounds(array)
    if high - low <= 2**20 or array.ndim == 0:
        return [(low, high)]
    widest = np.moveaxis(array, int(np.argmax(np.abs(array.strides) * (np.array(array.shape) > 1))), 0)
    return [piece for index in range(len(widest)) for piece in _dense_pieces(widest[index, ...])]


def _bytes_at(first, end):
    return np.frombuffer((ctypes.c_char * (end - first)).from_address(first), np.uint8)
