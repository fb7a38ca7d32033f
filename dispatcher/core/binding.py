"""Calls of one signature, made ready to run again and again. A binding holds none of the caller's tensors."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.core.backend import Device, KernelDevice, LibraryDevice
from dispatcher.core.builder import PlanBuilder
from dispatcher.core.check import POISON
from dispatcher.core.op import Call, Op, Variant
from dispatcher.core.overlap import share_memory
from dispatcher.core.plan import SCRATCH
from dispatcher.core.program import Program, launch_once
from dispatcher.core.request import Request
from dispatcher.core.routing import plan_of
from dispatcher.core.spec import TensorSpec
from dispatcher.core.tensors.base import HOST, Framework, array_at, device_allocator
from dispatcher.core.tensors.dlpack import export
from dispatcher.core.tensors.packed import Packed, PackedLayout
from dispatcher.core.transfer import download, upload, uploaded_spec
from dispatcher.errors import InputError, LaunchError, UnsupportedError

# Generous rates for one core, so that only what would truly take hours is refused.
_EMULATED_FLOPS, _EMULATED_BYTES, _EMULATED_SECONDS = 5e9, 2e8, 3600


def is_staged(request: Request, device: Device) -> bool:
    """Whether the call's tensors are on the host, and the device cannot reach them there."""
    on_host = request.lead is None or request.layouts[request.lead].place == HOST
    return on_host and isinstance(device, KernelDevice) and device.dlpack_device != HOST


def call_on(request: Request, device: Device) -> Call[Any, Any]:
    """The call as that device's kernels will see it."""
    call = request.call
    if not is_staged(request, device):
        return call
    arguments = {
        name: uploaded_spec(value) if isinstance(value, TensorSpec) and value.packing is None else value
        for name, value in call.arguments.items()
    }
    outputs = {
        name: arguments.get(spec.buffer) or TensorSpec.dense(name, spec.shape, spec.dtype)
        for name, spec in call.outputs.items()
    }
    return replace(call, arguments=arguments, outputs=outputs)


class Binding(ABC):
    """Addresses come as a list: one for each of the call's values, then fresh outputs, then scratch."""

    variant: str

    def __init__(self, op: Op[Any, Any], request: Request, device: Device) -> None:
        self.device = device
        self.call = call = request.call
        self.on_host = request.lead is None or request.layouts[request.lead].place == HOST
        self.checks_values = self.on_host and type(op).check_values is not Op.check_values
        self._framework: Framework = request.framework
        self._lead = 0 if request.lead is None else request.slots[request.lead]
        self._given = len(request.values)
        self._slots = {name: request.slots[name] for name in call.arguments if name in request.layouts}
        self._specs: dict[str, TensorSpec] = {name: call.arguments[name] for name in self._slots}
        self._allocators = []
        memory = device if isinstance(device, KernelDevice) and not self.on_host else None
        for name, spec in call.outputs.items():
            if name in request.written:
                self._slots[spec.buffer] = request.slots[request.written[name]]
            else:
                self._slots[name] = self._given + len(self._allocators)
                self._allocators.append(self._framework.allocator(spec, memory))
            self._specs[spec.buffer] = spec
        self._output_slots = [self._slots[spec.buffer] for spec in call.outputs.values()]
        self._rivals = [
            (self._slots[spec.buffer], self._slots[other], spec.span, rival.span, spec, rival)
            for spec in (call.outputs[name] for name in request.written)
            for other, rival in self._specs.items()
            if other != spec.buffer and self._slots[other] < self._given
        ]

    @abstractmethod
    def execute(
        self, values: list[Any], addresses: list[int], measure: bool = False
    ) -> tuple[list[Any], float]:
        """The outputs. With `measure` it poisons them first, waits, and gives the time in ms."""

    def _allocate(self, values: list[Any], addresses: list[int], stream: int) -> None:
        for slot, other, (low, high), (other_low, other_high), spec, rival in self._rivals:
            distance = addresses[other] - addresses[slot]
            if (
                distance + other_low < high
                and low < distance + other_high
                and share_memory(spec, rival, distance)
            ):
                raise InputError(
                    f"{spec.buffer} is written and overlaps {rival.buffer}; expected separate memory"
                )
        for allocate in self._allocators:
            tensor, ptr = allocate(stream)
            values.append(tensor)
            addresses.append(ptr)

    def _outputs(self, values: list[Any]) -> list[Any]:
        finish, like = self._framework.finish, values[self._lead]
        return [finish(values[slot], like, slot >= self._given) for slot in self._output_slots]

    def _host_view(self, name: str, addresses: list[int]) -> Any:
        return array_at(addresses[self._slots[name]], self._specs[name])


class KernelBinding(Binding):
    def __init__(
        self, op: Op[Any, Any], request: Request, device: KernelDevice, variant: Variant[Any, Any]
    ) -> None:
        super().__init__(op, request, device)
        self.variant = variant.name
        self._device = device
        self._staged = is_staged(request, device)
        self._seen = seen = call_on(request, device)
        plan = plan_of(variant, seen, device.arch)
        self._buffers = {name: seen.arguments.get(name) or seen.outputs[name] for name in self._specs}
        self._packed = {name for name, layout in request.layouts.items() if isinstance(layout, PackedLayout)}
        self._scratch = None
        if plan.scratch_bytes:
            self._slots[SCRATCH] = self._given + len(self._allocators)
            self._buffers[SCRATCH] = TensorSpec.dense(SCRATCH, (plan.scratch_bytes,), np.dtype(np.uint8))
            allocator = device_allocator if self.on_host else self._framework.scratch_allocator
            self._scratch = allocator(plan.scratch_bytes, device)
        self._refuse_excess(op)
        self._stream = (lambda: 0) if self.on_host else self._framework.stream_getter(device.dlpack_device)
        self._guests = [
            request.slots[name]
            for name, framework in request.frameworks.items()
            if not self.on_host and framework is not self._framework and name not in self._packed
        ]
        self._program = Program(plan, device, self._slots, self._stream())

    def execute(
        self, values: list[Any], addresses: list[int], measure: bool = False
    ) -> tuple[list[Any], float]:
        stream = self._stream()
        for slot in self._guests:  # Another library's tensor may still be filling on its own stream.
            export(values[slot], self._device, stream)
        self._allocate(values, addresses, stream)
        if self._scratch is not None:
            _scratch, ptr = self._scratch(stream)
            addresses.append(ptr)
        if measure or self.on_host:
            time_ms = self._run_and_wait(addresses, stream, measure)
        else:
            self._program.launch(addresses, stream)
            time_ms = math.nan
        return self._outputs(values), time_ms

    def _run_and_wait(self, addresses: list[int], stream: int, measure: bool) -> float:
        device = self._device
        there, _allocations = self._stage(addresses, stream) if self._staged else (addresses, [])
        if measure:
            self._poison(there, stream)
        spans = {name: (there[self._slots[name]], spec.span) for name, spec in self._buffers.items()}
        with device.regions({name: (ptr + low, ptr + high) for name, (ptr, (low, high)) in spans.items()}):
            if measure:
                time_ms = device.time(lambda: self._program.launch(there, stream), stream)
            else:
                self._program.launch(there, stream)
                device.synchronize(stream)
                time_ms = math.nan
        for spec in self._seen.outputs.values() if self._staged else ():
            self._host_view(spec.buffer, addresses)[...] = download(
                there[self._slots[spec.buffer]], spec, device, stream
            )
        return time_ms

    def _stage(self, addresses: list[int], stream: int) -> tuple[list[int], list[Any]]:
        there, allocations = list(addresses), []
        for name, spec in self._specs.items():
            slot = self._slots[name]
            if name in self._packed:
                continue
            if name in self.call.arguments:
                allocation, there[slot] = upload(addresses[slot], spec, self._device, stream)
            else:
                allocation, there[slot] = device_allocator(spec.nbytes, self._device)(stream)
            allocations.append(allocation)
        return there, allocations

    def _poison(self, addresses: list[int], stream: int) -> None:
        """So that an element that no kernel writes cannot pass for a right one."""
        for name, spec in self._seen.outputs.items():
            if spec.buffer != name:
                continue
            ptr = addresses[self._slots[name]]
            if self._device.dlpack_device == HOST:
                array_at(ptr, spec)[...] = np.frombuffer(POISON * spec.dtype.itemsize, spec.dtype)[0]
            else:
                builder = PlanBuilder()
                builder.fill(spec, POISON * spec.dtype.itemsize)
                launch_once(builder.build(), self._device, {name: (ptr, spec)}, stream)

    def _refuse_excess(self, op: Op[Any, Any]) -> None:
        device = self._device
        new = (
            spec for name, spec in self._buffers.items() if self._staged or self._slots[name] >= self._given
        )
        needed = sum(spec.span[1] - spec.span[0] for spec in new)
        if device.memory_bytes is not None and needed > device.memory_bytes:
            raise UnsupportedError(
                f"this call needs {needed / 2**30:.1f} GiB on {device.target}, "
                f"which has {device.memory_bytes / 2**30:.1f} GiB"
            )
        if device.emulated:
            work = op.work(self.call)
            seconds = work.flops / _EMULATED_FLOPS + work.bytes / _EMULATED_BYTES
            if seconds > _EMULATED_SECONDS:
                raise UnsupportedError(
                    f"this call would take {device.target} {seconds / 3600:.1f} hours or more; use a GPU or smaller sizes"
                )


class LibraryBinding(Binding):
    def __init__(self, op: Op[Any, Any], request: Request, device: LibraryDevice) -> None:
        super().__init__(op, request, device)
        self.variant = device.target.partition(":")[0]
        self._op, self._device = op.name, device
        refusal = device.refusal(op.name, request.call)
        if refusal is not None:
            raise UnsupportedError(f"{device.target} cannot serve this call of {op.name}: {refusal}")

    def execute(
        self, values: list[Any], addresses: list[int], measure: bool = False
    ) -> tuple[list[Any], float]:
        self._allocate(values, addresses, 0)
        inputs = dict(self.call.arguments)
        for name in inputs.keys() & self._slots.keys():
            value = values[self._slots[name]]
            inputs[name] = value.raw if isinstance(value, Packed) else self._host_view(name, addresses)
        results, time_ms = self._device.execute(self._op, self.call, inputs)
        for name, spec in self.call.outputs.items():
            result = results.get(name)
            if not isinstance(result, np.ndarray) or (result.shape, result.dtype) != (spec.shape, spec.dtype):
                got = (
                    f"{result.dtype} {result.shape}"
                    if isinstance(result, np.ndarray)
                    else type(result).__name__
                )
                raise LaunchError(
                    f"{self._device.target} gave {got} for {name}; expected {spec.dtype} {spec.shape}"
                )
            self._host_view(spec.buffer, addresses)[...] = result
        return self._outputs(values), time_ms
