"""Calls of one signature, made ready to run again and again. A binding holds none of the caller's tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from dispatcher.core.call.limits import refuse_host_excess
from dispatcher.core.call.request import Request
from dispatcher.core.contract.backend import Device, KernelDevice, LibraryDevice
from dispatcher.core.contract.op import Call, Op
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.tensors.base import array_at
from dispatcher.core.tensors.overlap import share_memory
from dispatcher.errors import InputError, LaunchError, UnsupportedError


class Binding(ABC):
    """Addresses come as a list: one for each of the call's values, then fresh outputs, then scratch."""

    variant: str
    edition: object = None
    """While that is `Edition.current`, so is the binding."""
    was_used = False
    """Since it was last considered for eviction."""

    def __init__(self, op: Op[Any, Any], request: Request, device: Device) -> None:
        self.device, call = device, request.call
        self.on_host = request.from_host
        self.checks_values = self.on_host and type(op).check_values is not Op.check_values
        self._lead = 0 if request.lead is None else request.slots[request.lead]
        self._given, self._framework = len(request.values), request.framework
        self._slots = {name: request.slots[name] for name in call.arguments if name in request.layouts}
        self._guards = [guard for library in {*request.frameworks.values()} if (guard := library.guard())]
        self._memory = device if isinstance(device, KernelDevice) and not self.on_host else None
        self._fresh: list[str] = []
        self._finishers = []
        for name, spec in call.outputs.items():
            if name in request.written:
                slot = request.slots[request.written[name]]
                finisher = request.frameworks[request.written[name]].finisher(fresh=False)
            else:
                slot, finisher = self._given + len(self._fresh), request.framework.finisher(fresh=True)
                self._fresh.append(name)
            self._slots[spec.buffer] = slot
            self._finishers.append((slot, finisher))
        self._labels = {name: request.label(name) for name in self._slots}
        self._pairs = [
            (own, other)
            for own in (call.outputs[name].buffer for name in request.written)
            for other, slot in self._slots.items()
            if other != own and slot < self._given
        ]

    def _take_sizes(self, call: Call[Any, Any]) -> None:
        """The rest of the setup, which a call of the same kind with other sizes needs too."""
        self.call, slots = call, self._slots
        self._allocators = [
            self._framework.allocator(call.outputs[name], self._memory) for name in self._fresh
        ]
        self._rivals: Sequence[Any] = ()
        if self._pairs:
            specs = self._specs(call)
            spans = {name: spec.span for name, spec in specs.items()}
            self._rivals = [
                (slots[a], slots[b], spans[a], spans[b], specs[a], specs[b]) for a, b in self._pairs
            ]
        if self.on_host:
            refuse_host_excess(sum(call.outputs[name].nbytes for name in self._fresh))

    def _specs(self, call: Call[Any, Any]) -> dict[str, TensorSpec]:
        """Of each buffer."""
        return {name: call.arguments.get(name) or call.outputs[name] for name in self._slots}

    def is_current(self) -> bool:
        return True

    @abstractmethod
    def execute(
        self, values: list[Any], addresses: list[int], owners: list[Any], measure: bool = False
    ) -> tuple[list[Any], float]:
        """The outputs. With `measure` it poisons them first, waits, and gives the time in ms.

        `owners` keep the addresses valid.
        """

    def _allocate(self, values: list[Any], addresses: list[int], stream: int) -> None:
        for guard in self._guards:
            guard(values)
        for slot, other, (low, high), (other_low, other_high), spec, rival in self._rivals:
            distance = addresses[other] - addresses[slot]
            if (
                distance + other_low < high
                and low < distance + other_high
                and share_memory(spec, rival, distance)
            ):
                written, read = self._labels[spec.buffer], self._labels[rival.buffer]
                raise InputError(f"{written} is written and overlaps {read}; expected separate memory")
        for allocate in self._allocators:
            tensor, ptr = allocate(stream)
            values.append(tensor)
            addresses.append(ptr)

    def _outputs(self, values: list[Any]) -> list[Any]:
        outputs = []
        for slot, finish in self._finishers:
            outputs.append(values[slot] if finish is None else finish(values[slot], values[self._lead]))
        return outputs

    def _host_view(self, spec: TensorSpec, addresses: list[int]) -> Any:
        return array_at(addresses[self._slots[spec.buffer]], spec)


class LibraryBinding(Binding):
    def __init__(self, op: Op[Any, Any], request: Request, device: LibraryDevice) -> None:
        super().__init__(op, request, device)
        self._take_sizes(request.call)
        self.variant = device.target.partition(":")[0]
        self._op, self._device = op, device
        refusal = device.refusal(op.name, request.call)
        if refusal is not None:
            raise UnsupportedError(f"{device.target} cannot serve this call of {op.name}: {refusal}")

    def execute(
        self, values: list[Any], addresses: list[int], owners: list[Any], measure: bool = False
    ) -> tuple[list[Any], float]:
        self._allocate(values, addresses, 0)
        inputs = dict(self.call.arguments)
        for name in inputs.keys() & self._slots.keys():
            inputs[name], tag = self._host_view(inputs[name], addresses), inputs[name].packing
            if tag is not None:
                inputs[name] = self._op.unpack(self.call.config, inputs[name], tag)
        results, time_ms = self._device.execute(self._op.name, self.call, inputs)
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
            self._host_view(spec, addresses)[...] = result
        return self._outputs(values), time_ms
