"""The arguments of one call: named, checked by the op, and placed."""

from __future__ import annotations

import math
from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any, Self

from dispatcher.core.call.numbers import NumberSlot, number_in, take_numbers
from dispatcher.core.contract.backend import Device, KernelDevice
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.expect import describe, expect_tensor
from dispatcher.core.contract.op import Call, Op, Output
from dispatcher.core.contract.scalars import Scalar
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.plugins.gpus import refuse_inherited
from dispatcher.core.plugins.targets import device_at
from dispatcher.core.tensors import NUMPY, framework_of, probe_all
from dispatcher.core.tensors.base import HOST, Framework, Layout, array_at
from dispatcher.core.tensors.overlap import overlaps_itself
from dispatcher.core.tensors.packed import Packed
from dispatcher.core.tensors.transfer import download
from dispatcher.errors import DispatcherError, InputError
from dispatcher.support.copies import shallow_copy
from dispatcher.support.spelling import nearest

_SEQUENCES = (tuple, list)


def flatten(tensors: Sequence[Any], operands: Mapping[str, Any], out: Any) -> list[Any]:
    """All values of a call in one list. A value's index there is its slot."""
    values = [*tensors, *operands.values()]
    if out is not None:
        values += out if isinstance(out, _SEQUENCES) and out else (out,)
    return values


class Tensors:
    """Named values, and how to reach those that are tensors."""

    def __init__(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self.values = list(values)
        self.signatures, self.pointers, self.owners = probe_all(values, [_label(name) for name in names])
        self.slots = {name: slot for slot, name in enumerate(names) if values[slot] is not None}
        self.frameworks: dict[str, Framework] = {}
        self.layouts: dict[str, Layout] = {}
        self.described: dict[str, Any] = {}
        """A `TensorSpec` for each tensor, and other values as given."""
        for name, slot in self.slots.items():
            self._describe(name, slot)

    def _describe(self, name: str, slot: int) -> None:
        value = self.described[name] = self.values[slot]
        (kind, signature, _), ptr, packing = self.signatures[slot], self.pointers[slot], None
        if kind is Packed:
            value, (signature, kind, packing) = value.data, signature
        if framework := framework_of(kind):
            label = _label(name)
            layout = self.layouts[name] = framework.layout(label, value, signature)
            if not ptr and all(layout.shape):
                raise InputError(f"{label} has no memory of its own; expected a tensor that holds data")
            if ptr % layout.dtype.alignment:
                raise InputError(
                    f"{label} starts at address {ptr:#x}; expected a multiple of {layout.dtype.alignment}"
                )
            self.frameworks[name] = framework
            self.described[name] = layout.spec(name, ptr, packing)

    def device_of(self, name: str) -> KernelDevice | None:
        """None for a tensor on the host."""
        if self.layouts[name].place == HOST:
            return None
        device = device_at(self.layouts[name].place)
        refuse_inherited(device)
        return device

    def on_host(self, name: str) -> Any:
        """A tensor as a NumPy array, after the work that its library has queued."""
        slot = self.slots[name]
        device, ptr = self.device_of(name), self.pointers[slot]
        if device is None:
            view = array_at(ptr, self.described[name], self.owners[slot])
            view.flags.writeable = False
            return view
        stream = self.frameworks[name].stream_getter(self.layouts[name].place)()
        return download(ptr, self.described[name], device, stream)


class HostInputs(UserDict[str, Any]):
    """A call's arguments on the host. Each tensor is fetched when it is first looked up."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.call.arguments)
        self._request = request

    def __getitem__(self, name: str) -> Any:
        request = self._request
        if isinstance(spec := self.data[name], TensorSpec):
            array, tag = request.on_host(name), spec.packing
            self.data[name] = array if tag is None else request.op.unpack(request.call.config, array, tag)
        return self.data[name]


class Request(Tensors):
    """A valid call. Making one raises every `InputError` that needs no look at the data."""

    def __init__(
        self,
        op: Op[Any, Any],
        config: OpConfig,
        tensors: Sequence[Any],
        operands: Mapping[str, Any],
        out: Any,
        plans_by_value: bool = False,
    ) -> None:
        values = flatten(tensors, operands, out)
        names = list(by_name(op.title(config), *op.parameters(config), tensors, operands))
        given = len(values) - len(names)
        outs = ["out="] if given == 1 else [f"out=[{index}]" for index in range(given)]
        super().__init__(names + outs, values)
        self.op, self._outs = op, outs
        self.packed = {name for name in self.layouts if self.described[name].packing is not None}
        self.form = (len(tensors), *operands)
        self.number_slots: set[NumberSlot] = set()
        declared = op.scalars(config)
        scalars = [name for name in declared if name in self.slots]
        for name in scalars:
            self._read_scalar(name, declared[name], plans_by_value)
        take_numbers(self.number_slots, values, self.signatures, self.pointers)
        lone = tuple(name for name in scalars if name not in self.layouts or not self.layouts[name].shape)
        self._state(config, lone)
        self.lead = next((name for name in self.layouts if name not in self.packed), None)
        """The tensor whose library gives the outputs their kind, and the call its stream."""
        self.framework: Framework = NUMPY if self.lead is None else self.frameworks[self.lead]
        self.resident = {name for name, layout in self.layouts.items() if layout.place != HOST}
        self.from_host = self.lead not in self.resident

    def resized(
        self, values: list[Any], signatures: list[Any], pointers: list[Any], owners: list[Any]
    ) -> Self:
        """The request for other values of the same `kind_of`. Only what sizes bear on is checked again."""
        new = shallow_copy(self)
        new.values, new.signatures, new.pointers, new.owners = values, signatures, pointers, owners
        new.layouts, new.described = self.layouts.copy(), self.described.copy()
        for name, slot in self.slots.items():
            if signatures[slot][0] is Number:
                new.described[name] = pointers[slot]
            elif signatures[slot] != self.signatures[slot]:
                new._describe(name, slot)
        new._state(self.call.config, self.call.scalars)
        new.call._memo = self.call._memo
        return new

    def without_values(self) -> Self:
        """A copy to keep for `resized`, which holds none of the caller's memory."""
        new = shallow_copy(self)
        new.values = new.pointers = new.owners = []
        return new

    def checked_inputs(self) -> HostInputs:
        """Raises the other `InputError`s, which do need the data."""
        inputs = HostInputs(self)
        for name in self.layouts.keys() & self.call.scalars:
            self.op.scalars(self.call.config)[name].check(name, inputs[name].item())
        self.op.check_values(self.call, inputs)
        return inputs

    def label(self, buffer: str) -> str:
        """What the caller knows a buffer as."""
        return _label(self.written.get(buffer, buffer))

    def home(self) -> Device | None:
        """The one device that the tensors are on, or None if they are all on the host."""
        devices = {name: self.device_of(name) for name in self.layouts}
        # Host arrays may go with a packed weight, and are uploaded to it.
        placed = [name for name, device in devices.items() if device is not None or not self.from_host]
        for name in placed:
            first = self.lead if self.from_host and name not in self.packed else placed[0]
            if first is not None and devices[name] is not devices[first]:
                here, there = (getattr(devices[n], "target", "the host") for n in (name, first))
                raise InputError(
                    f"{_label(name)} is on {here} and {first} on {there}; expected one device for all"
                )
        return devices[placed[0]] if placed else None

    def stream(self) -> int:
        if self.lead is None or self.from_host:
            return 0
        return self.framework.stream_getter(self.layouts[self.lead].place)()

    def _state(self, config: OpConfig, scalars: tuple[str, ...]) -> None:
        """Has the op check the arguments, and makes `call`."""
        op, outs, arguments = self.op, self._outs, self.described.copy()
        for name in outs:
            arguments.pop(name, None)
        problem = op.problem(config, arguments)
        wanted = op.outputs(config, problem)
        if outs and len(outs) != len(wanted):
            raise InputError(f"out has {len(outs)} tensors; expected {len(wanted)}: {', '.join(wanted)}")
        self.written: dict[str, str] = {}
        """For each output that is the caller's own tensor, the name of that value."""
        outputs: dict[str, TensorSpec] = {}
        for name, output in wanted.items():
            if name in arguments:  # The two would be one buffer to the kernels.
                raise DispatcherError(f"{op.name} calls both an argument and an output {name!r}; rename one")
            outputs[name] = self._output(name, output, outs[len(outputs)] if outs else None)
        self.call: Call[Any, Any] = Call(config, problem, arguments, outputs, scalars)

    def _read_scalar(self, name: str, scalar: Scalar, by_value: bool) -> None:
        slot = self.slots[name]
        number = number_in(self.values[slot], self.signatures[slot], self.pointers[slot])
        if name not in self.layouts or number is not self.values[slot]:
            self.described[name] = number
            self.layouts.pop(name, None)
            self.frameworks.pop(name, None)
            low = math.inf if by_value else scalar.low
            self.number_slots.add((slot, scalar.kinds, low, scalar.high, scalar.steps))
        scalar.check(name, self.described[name])

    def _output(self, name: str, output: Output, out: str | None) -> TensorSpec:
        if out is not None and output.in_place:
            raise InputError(f"{name} is written in place, over {output.in_place}; expected no out")
        source = output.in_place or out
        if source is None:
            return TensorSpec.dense(name, output.shape, output.dtype)
        label = _label(source)
        if source not in self.layouts:
            raise InputError(f"{label} is {describe(self.described.get(source))}; expected a tensor")
        spec = expect_tensor({label: self.described[source]}, label, output.dtype, output.shape)
        if not self.layouts[source].writeable or source in self.packed:
            raise InputError(
                f"{label} is read-only, or not aligned to its elements; expected a writable tensor"
            )
        if overlaps_itself(spec):
            raise InputError(
                f"{label} has strides {spec.strides}, so its elements overlap; expected distinct ones"
            )
        self.written[name] = source
        return spec if output.in_place else replace(spec, buffer=name)


def kind_of(signatures: Sequence[Any]) -> list[Any]:
    """A call's signatures without its sizes: extents, strides, and values that are an `int`."""
    lasting: list[Any] = []
    for kind, signature, alignment in signatures:
        if framework_of(kind):
            lasting += kind, len(signature[0]), signature[2:], alignment
        else:
            lasting += kind, None if kind is int else signature, alignment
    return lasting


def _label(name: str) -> str:
    """The tensors of `out` have names that no argument can have."""
    return name.replace("=", "")


def by_name(
    op: str,
    required: Sequence[str],
    optional: Sequence[str],
    tensors: Sequence[Any],
    operands: Mapping[str, Any],
) -> dict[str, Any]:
    """A call's arguments, in the order given. `torch.compile` traces this."""
    known = (*required, *optional)
    if len(tensors) > len(known):
        raise InputError(
            f"{op} got {len(tensors)} arguments; expected at most {len(known)}: {', '.join(known)}"
        )
    named = {known[index]: value for index, value in enumerate(tensors)}
    for name, value in operands.items():
        if name not in known:
            raise InputError(f"{op} has no argument {name!r}{nearest(name, known)}")
        if name in named:
            raise InputError(f"{op} got {name} twice, by position and by name")
        named[name] = value
    for name in required:
        if named.get(name) is None:
            raise InputError(f"{name} is missing; {op} expects {', '.join(required)}")
    return named
