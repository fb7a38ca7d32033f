"""A plan made ready for one device: kernels loaded, and parameters packed but for their addresses."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dispatcher.core.backend import KernelDevice
from dispatcher.core.cache import compile_cached
from dispatcher.core.kernel import Kernel
from dispatcher.core.plan import Launch, Plan, TensorMap
from dispatcher.core.spec import TensorSpec
from dispatcher.errors import CompileError, UnsupportedError

_POINTER = struct.Struct("<Q")
_MAX_GRID_X, _MAX_GRID_Y_Z = 2**31 - 1, 65535
_REMEMBERED_ADDRESSES = 128

_functions: dict[tuple[KernelDevice, object], Any] = {}


def load_kernels(device: KernelDevice, kernels: Iterable[Kernel], stream: int) -> None:
    """Compiles, side by side, and loads those that the device does not have yet."""
    missing = list(
        {kernel.key: kernel for kernel in kernels if (device, kernel.key) not in _functions}.values()
    )
    if not missing:
        return
    if device.is_capturing(stream):
        raise UnsupportedError(
            f"the kernel {missing[0].entry} is not loaded, and cannot be while a graph is being captured; "
            "call prepare() with such tensors before the capture"
        )
    for kernel in missing:
        if kernel.shared_bytes > device.arch.shared_per_block:
            raise UnsupportedError(
                f"the kernel {kernel.entry} wants {kernel.shared_bytes} bytes of shared memory; "
                f"{device.arch.name} has {device.arch.shared_per_block}"
            )

    def build(kernel: Kernel) -> bytes:
        return compile_cached(device.compiler, kernel.source(device.arch))

    if len(missing) == 1:
        binaries = [build(missing[0])]
    else:
        with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
            binaries = list(pool.map(build, missing))
    for kernel, binary in zip(missing, binaries, strict=True):
        _functions.setdefault((device, kernel.key), device.load(kernel, binary))


class _Step:
    def __init__(self, launch: Launch, function: Any, device: KernelDevice, slots: Mapping[str, int]) -> None:
        kernel = launch.kernel
        if launch.arguments.keys() != kernel.params.keys():
            odd = ", ".join(sorted(launch.arguments.keys() ^ kernel.params.keys()))
            raise CompileError(f"the arguments and the params of the kernel {kernel.entry} differ in: {odd}")
        x, y, z = launch.grid
        if x > _MAX_GRID_X or x * kernel.threads > device.arch.max_threads_x or max(y, z) > _MAX_GRID_Y_Z:
            raise UnsupportedError(
                f"a grid of {launch.grid} blocks is more than {device.arch.name} can launch"
            )
        self._device = device
        self._template = kernel.layout.template(launch.arguments)
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[int, int, TensorMap]] = []
        for field in kernel.layout.addressed:
            value = launch.arguments[field.name]
            if isinstance(value, TensorSpec):
                self._pointers.append((field.offset, slots[value.buffer], value.offset))
            elif isinstance(value, TensorMap):
                self._maps.append((field.offset, slots[value.tensor.buffer], value))
            elif value is not None:
                field.write(self._template, value)
        self.launcher = device.launcher(function, launch)

    def params(self, addresses: Sequence[int]) -> bytes:
        block = self._template.copy()
        for offset, slot, shift in self._pointers:
            _POINTER.pack_into(block, offset, addresses[slot] + shift)
        for offset, slot, tensor_map in self._maps:
            encoded = self._device.encode_tensor_map(tensor_map, addresses[slot] + tensor_map.tensor.offset)
            block[offset : offset + len(encoded)] = encoded
        return bytes(block)


class Program:
    """`slots` says where in a list of addresses each buffer of the plan is."""

    def __init__(self, plan: Plan, device: KernelDevice, slots: Mapping[str, int], stream: int) -> None:
        self._steps = []
        for launch in plan.launches:
            key = (device, launch.kernel.key)
            function = _functions.get(key)
            if function is None:
                load_kernels(device, (launch.kernel for launch in plan.launches), stream)
                function = _functions[key]
            self._steps.append(_Step(launch, function, device, slots))
        self._packed: dict[tuple[int, ...], list[tuple[Any, bytes]]] = {}

    def pack(self, addresses: Sequence[int]) -> list[tuple[Any, bytes]]:
        """Each launcher and its parameters. Allocators hand out the same few addresses again and again."""
        if len(self._packed) >= _REMEMBERED_ADDRESSES:
            self._packed.clear()
        packed = [(step.launcher, step.params(addresses)) for step in self._steps]
        self._packed[tuple(addresses)] = packed
        return packed

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        for launcher, params in self._packed.get(tuple(addresses)) or self.pack(addresses):
            launcher(params, stream)


def launch_once(
    plan: Plan, device: KernelDevice, buffers: Mapping[str, tuple[int, TensorSpec]], stream: int
) -> None:
    """Runs a plan that needs no scratch memory, given each buffer's address and extent."""
    program = Program(plan, device, {name: slot for slot, name in enumerate(buffers)}, stream)
    spans = {name: (ptr + spec.span[0], ptr + spec.span[1]) for name, (ptr, spec) in buffers.items()}
    with device.regions(spans):
        program.launch([ptr for ptr, _ in buffers.values()], stream)
