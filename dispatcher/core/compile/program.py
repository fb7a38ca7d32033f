"""A plan made ready for one device: kernels loaded, and parameters packed but for addresses and scalars."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dispatcher.core.compile.loaded import Edition, functions_of, load_kernels
from dispatcher.core.contract.backend import KernelDevice
from dispatcher.core.contract.params import Field, ParamsLayout
from dispatcher.core.contract.plan import SCRATCH, Launch, Plan, TensorMap
from dispatcher.core.contract.scalars import Computed
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.plugins.gpus import refuse_inherited
from dispatcher.errors import CompileError, UnsupportedError

_POINTER = struct.Struct("<Q")
_MAX_GRID_X, _MAX_GRID_Y_Z = 2**31 - 1, 65535
_REMEMBERED_ADDRESSES = 128


class _Step:
    __slots__ = ("_computed", "_device", "_latest", "_maps", "_numbers", "_pointers", "launcher")

    def __init__(
        self, launch: Launch, function: Any, device: KernelDevice, slots: Mapping[str, int], plan: Plan
    ) -> None:
        kernel, arguments, starts = launch.kernel, launch.arguments, plan.scratch_starts
        layout, names = kernel.layout, kernel.layout.names
        if list(arguments) == names:
            values = list(arguments.values())
        elif odd := ", ".join(sorted(arguments.keys() ^ names)):
            raise CompileError(f"the arguments and the params of the kernel {kernel.entry} differ in: {odd}")
        else:
            values = [arguments[name] for name in names]
        x, y, z = launch.grid
        if x > _MAX_GRID_X or x * kernel.threads > device.arch.max_threads_x or max(y, z) > _MAX_GRID_Y_Z:
            raise UnsupportedError(
                f"a grid of {launch.grid} blocks is more than {device.arch.name} can launch"
            )
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[int, int, int, TensorMap]] = []
        scratch = slots[SCRATCH] if plan.scratch_bytes else 0  # An empty part may point anywhere.
        for index, offset, blank in layout.tensors:
            value, values[index] = values[index], blank
            if value is None:
                continue
            tensor = value.tensor if type(value) is TensorMap else value
            if not isinstance(tensor, TensorSpec):
                values[index] = value
                continue
            start = starts.get(tensor.buffer)
            slot, shift = (slots[tensor.buffer], 0) if start is None else (scratch, start)
            if tensor is value:
                self._pointers.append((offset, slot, shift + tensor.offset))
            else:
                self._maps.append((offset, slot, shift + tensor.offset, value))
        self._computed: list[tuple[Field, Computed]] = []
        self._numbers: dict[str, int] = {}
        try:
            template = self._template(layout, values, layout.computed, slots)
        except UnsupportedError:
            found = [index for index, value in enumerate(values) if type(value) is Computed]
            template, layout.computed = (
                self._template(layout, values, found, slots),
                layout.computed.union(found),
            )
        self._latest: tuple[Mapping[str, Any], bytes | bytearray] = ({}, template)
        self._device, self.launcher = device, device.launcher(function, launch)

    def _template(
        self, layout: ParamsLayout, values: list[Any], places: Iterable[int], slots: Mapping[str, int]
    ) -> bytes:
        """With blanks for those of the values at `places` that are `Computed`."""
        for index in places:
            if type(computed := values[index]) is Computed:
                self._computed.append((layout.fields[index], computed))
                values[index] = layout.fields[index].blank
                for name in computed.names:
                    self._numbers[name] = slots[name]
        return layout.pack(values)

    def params(self, addresses: Sequence[int]) -> bytes:
        known, template = self._latest
        if self._numbers and known != (numbers := {n: addresses[slot] for n, slot in self._numbers.items()}):
            template = bytearray(template)
            for field, computed in self._computed:
                field.write(template, computed.function({name: numbers[name] for name in computed.names}))
            self._latest = numbers, template
        block = bytearray(template)
        for offset, slot, shift in self._pointers:
            _POINTER.pack_into(block, offset, addresses[slot] + shift)
        for offset, slot, shift, tensor_map in self._maps:
            encoded = self._device.encode_tensor_map(tensor_map, addresses[slot] + shift)
            block[offset : offset + len(encoded)] = encoded
        return bytes(block)


class Program:
    """`slots` says where in a list of addresses each buffer of the plan is, and each scalar's number."""

    def __init__(
        self, plan: Plan, device: KernelDevice, slots: Mapping[str, int], stream: int, reread: bool = False
    ) -> None:
        self._device, self._kernels = device, [launch.kernel for launch in plan.launches]
        if reread:
            load_kernels(device, self._kernels, stream)
        self.edition: object = Edition.current
        """While that lasts, the program `is_current`. None where its files are watched."""
        self._loaded = functions_of(device, self._kernels, stream)
        self._steps = []
        for launch, loaded in zip(plan.launches, self._loaded, strict=True):
            self._steps.append(_Step(launch, loaded.function, device, slots, plan))
            if loaded.stamps:
                self.edition = None
        self._packed: dict[tuple[int, ...], list[tuple[Any, bytes]]] = {}

    def is_current(self, stream: int) -> bool:
        """Whether it has its kernels' present text."""
        refuse_inherited(self._device)
        return self.edition is None and functions_of(self._device, self._kernels, stream) == self._loaded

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
    """Queues a plan, given each buffer's address and extent."""
    if plan.scratch_bytes:
        scratch = device.allocate(plan.scratch_bytes, stream)
        buffers = {**buffers, SCRATCH: (scratch.ptr, TensorSpec.of_bytes(SCRATCH, plan.scratch_bytes))}
    program = Program(plan, device, {name: slot for slot, name in enumerate(buffers)}, stream)
    spans = {name: (ptr + spec.span[0], ptr + spec.span[1]) for name, (ptr, spec) in buffers.items()}
    with device.regions(spans):
        program.launch([ptr for ptr, _ in buffers.values()], stream)
