"""A case's own inputs: their values, and how each tensor lay in memory.

A captured file is a .safetensors file of dense tensors, with each broadcast axis cut to one element and a
packed weight unpacked. Its metadata `dispatcher_inputs` is JSON: the format's `version`, and the `layouts`.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from dispatcher.core.call.dispatcher import Dispatcher
from dispatcher.core.call.limits import refuse_host_excess
from dispatcher.core.call.request import Request, Tensors
from dispatcher.core.call.samples import name_arguments
from dispatcher.core.contract.backend import Device, KernelDevice
from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.dtypes import Array, DType
from dispatcher.core.contract.spec import ALIGNMENT, TensorSpec
from dispatcher.core.plugins.registry import registry
from dispatcher.core.plugins.targets import get_device
from dispatcher.core.tensors.base import HOST, array_at, device_allocator
from dispatcher.core.tensors.dlpack import DLPackTensor
from dispatcher.core.tensors.files import TensorFile
from dispatcher.errors import InputError
from dispatcher.support.spelling import match

VERSION = 1
_METADATA = "dispatcher_inputs"
_FILE_KEYS = ("file", "path")
_RENAME = 'inputs = {{ file = "...", {0} = "NAME" }}, or give a number there'
_GAP_BYTE = 0xFF
"""A NaN in every float, so that a read between the elements shows."""


class Layout(BaseModel, frozen=True):
    """A tensor's place in memory. Routing and the kernels' loads and stores depend on it."""

    shape: tuple[NonNegativeInt, ...]
    strides: tuple[int, ...]
    misalignment: Annotated[int, Field(ge=0, lt=ALIGNMENT)] = 0
    packed: bool = False

    @classmethod
    def of(cls, spec: TensorSpec) -> Self:
        return cls(shape=spec.shape, strides=spec.strides, misalignment=spec.misalignment)

    @model_validator(mode="after")
    def _has_each_stride(self) -> Self:
        if len(self.shape) != len(self.strides):
            raise ValueError("expected a stride for each axis")
        return self

    @property
    def distinct(self) -> tuple[Any, ...]:
        """The index that cuts each broadcast axis to one element."""
        return (*(slice(None if stride else 1) for stride in self.strides), ...)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        axes = zip(self.shape, self.strides, strict=True)
        return tuple(extent if stride else min(extent, 1) for extent, stride in axes)


@dataclass(frozen=True)
class Inputs:
    """Arguments that can travel to another process or into a file."""

    values: dict[str, Any]
    layouts: dict[str, Layout]
    """For each tensor, and by the output's name for each that was given as `out`."""
    file: Path | None = None
    table: dict[str, Any] | None = None
    """What a suite file would say for them. None where some came from memory."""
    unused: list[str] = field(default_factory=list)
    """The file's other tensors."""

    @classmethod
    def of(cls, config: OpConfig, tensors: Tensors, names: list[str]) -> Inputs:
        """Copies of those of `names`."""
        op = registry().op(config.op)
        values, layouts = {}, {}
        for name in names:
            spec = tensors.described[name]
            if not isinstance(spec, TensorSpec):
                values[name] = spec.item() if isinstance(spec, np.generic) else spec
            elif not spec.shape and name in op.scalars(config):
                values[name] = tensors.on_host(name).item()
            elif spec.packing is not None:
                weight = values[name] = op.unpack(config, tensors.on_host(name), spec.packing).copy()
                dense = TensorSpec.dense(name, weight.shape, weight.dtype)
                layouts[name] = Layout(shape=dense.shape, strides=dense.strides, packed=True)
            else:
                layouts[name] = Layout.of(spec)
                values[name] = tensors.on_host(name)[layouts[name].distinct].copy()
        return cls(values, layouts)

    def arguments(self) -> dict[str, Any]:
        """For the reference: the values alone, in the shapes of the call."""
        arguments = dict(self.values)
        for name in arguments.keys() & self.layouts.keys():
            if arguments[name].shape != self.layouts[name].shape:
                arguments[name] = np.broadcast_to(arguments[name], self.layouts[name].shape)
        return arguments

    def check(self, config: OpConfig) -> None:
        """Raises `InputError` unless they are a valid call."""
        Request(registry().op(config.op), config, (), self.arguments(), None).checked_inputs()

    def laid_out(self, config: OpConfig, target: str) -> dict[str, Any]:
        """Fresh tensors that lie on the device as the originals did, with `out` if that was given."""
        arguments, dispatcher, device = (
            dict(self.values),
            Dispatcher(config, target, None),
            get_device(target),
        )
        for name in arguments.keys() & self.layouts.keys():
            array, layout = arguments[name], self.layouts[name]
            arguments[name] = _tensor(layout, array.dtype, array, device)
            if layout.packed and isinstance(device, KernelDevice):
                arguments[name] = dispatcher.pack(arguments[name])
        outputs = Request(dispatcher.op, config, (), self.arguments(), None).call.outputs
        # A config that was changed since may have other outputs.
        if all(name in self.layouts and self.layouts[name].shape == outputs[name].shape for name in outputs):
            arguments["out"] = [_tensor(self.layouts[n], outputs[n].dtype, None, device) for n in outputs]
        return arguments

    def described(self) -> dict[str, Any]:
        """For a report. Each tensor has a checksum, so that `compare` can name one that differs."""
        described = dict(self.values)
        for name in described.keys() & self.layouts.keys():
            array = described[name]
            checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data)
            described[name] = f"{array.dtype.name}{list(self.layouts[name].shape)} #{checksum:08x}"
        return described

    def to_file(self) -> bytes:
        """The tensors. Numbers go in the suite."""
        arrays = {name: value for name, value in self.values.items() if name in self.layouts}
        layouts = {name: layout.model_dump(exclude_defaults=True) for name, layout in self.layouts.items()}
        metadata = json.dumps({"version": VERSION, "layouts": layouts})
        return safetensors.numpy.save(arrays, {_METADATA: metadata})


def read_inputs(config: OpConfig, given: object, folder: Path, swept: Mapping[str, Any]) -> Inputs:
    """From a case's `inputs`, and the numbers that its sweep sets. Any fault is an `InputError`."""
    required, optional = registry().op(config.op).parameters(config)
    path, named = _split(config, given, [*required, *optional], swept)
    values, layouts, table, unused = named, {}, None, []
    if path is not None:
        file = TensorFile(path := (folder / path).absolute())
        renamed = {name: value for name, value in named.items() if isinstance(value, str)}
        found = file.find(required, optional, renamed, named.keys() - renamed, _RENAME)
        stored = _layouts(file)
        values = named | {name: _read(file, key, stored.get(key)) for name, key in found.items()}
        layouts = {name: stored[key] for name, key in found.items() if key in stored}
        layouts |= {name: layout for name, layout in stored.items() if name not in (*file.names, *values)}
        unused = [name for name in file.names if name not in found.values()]
        if all(isinstance(value, str | int | float) for value in named.values()):
            table = {"file": os.fspath(file.path), **named}
    tensors = Tensors(list(values), list(values.values()))
    read = Inputs.of(config, tensors, list(tensors.slots))
    inputs = Inputs(read.values, read.layouts | layouts, path, table, unused)
    try:
        inputs.check(config)
    except InputError as error:
        raise InputError(str(error) if path is None else f"{path}: {error}") from None
    return inputs


def read_argument(file: TensorFile, name: str) -> Any:
    """A number, or a tensor in the shape of the call, which a capture's file may store with less."""
    layout = _layouts(file).get(name)
    value = _read(file, name, layout)
    return value if layout is None else np.broadcast_to(value, layout.shape).copy()


def _split(
    config: OpConfig, given: object, known: list[str], swept: Mapping[str, Any]
) -> tuple[Path | None, dict[str, Any]]:
    """The file, and the other arguments in the op's own spelling."""
    if isinstance(given, str | os.PathLike):
        given = {_FILE_KEYS[0]: given}
    if not isinstance(given, Mapping):
        raise InputError(
            f"inputs is a {type(given).__name__}; expected a file's path, or tensors and numbers by name"
        )
    key = next((key for key in given if match(key, _FILE_KEYS) and not match(key, known)), None)
    path = given.get(key)
    named = name_arguments(config, "inputs", {name: value for name, value in given.items() if name != key})
    for name, value in name_arguments(config, "sweep", swept).items():
        if name in named:
            raise InputError(f"{name} is both fixed and swept; keep one")
        named[name] = value
    if not isinstance(path, str | os.PathLike | None):
        raise InputError(f"inputs: file is {path!r:.60}; expected a path")
    return None if path is None else Path(path), named


def _layouts(file: TensorFile) -> dict[str, Layout]:
    if _METADATA not in file.metadata:
        return {}
    try:
        stored = json.loads(file.metadata[_METADATA])
        if (version := stored["version"]) <= VERSION:
            return {name: Layout.model_validate(layout) for name, layout in stored["layouts"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{file.path} is damaged: its layouts cannot be read") from None
    raise InputError(
        f"{file.path} has the newer format version {version}, and this release reads up to version "
        f"{VERSION}; upgrade kernel-dispatcher"
    )


def _read(file: TensorFile, name: str, layout: Layout | None) -> Any:
    array = file.read(name)
    if layout is None:
        return array if array.ndim else array.item()
    if array.shape != layout.stored_shape:
        raise InputError(
            f"{file.path} is damaged: {name} has shape {array.shape}, and its layout {layout.stored_shape}"
        )
    return array


def _tensor(layout: Layout, dtype: DType, values: Array | None, device: Device) -> Any:
    """A host array would lose its gaps and its alignment on the way to a GPU, so it is placed there."""
    spec = TensorSpec("", layout.shape, layout.strides, dtype, layout.misalignment)
    low, high = spec.span
    refuse_host_excess(high - low)
    first = (layout.misalignment + low) % ALIGNMENT - low
    memory = np.full(first + high + ALIGNMENT, _GAP_BYTE, np.uint8)
    memory = memory[-memory.ctypes.data % ALIGNMENT :]
    view = array_at(memory.ctypes.data + first, spec, memory)
    if values is not None:
        view[layout.distinct] = values
    if not isinstance(device, KernelDevice) or device.dlpack_device == HOST:
        return view
    allocation, ptr = device_allocator(memory.size, device)(0)
    device.upload(ptr, memory, 0)
    return DLPackTensor(allocation, ptr + first, spec, device)
