"""Runs an option in each form that a call's arguments may take, and judges it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dispatcher.core.plugins.targets import parse_target
from dispatcher.core.tensors.dlpack import DLPackTensor
from dispatcher.errors import UnsupportedError
from dispatcher.plugin import Array, Call, Device, KernelDevice, Option, TensorSpec
from dispatcher.testing.trials import NO_OPTION, Trial, trials

DENSE, STRIDED, OUT, SCALARS = "dense", "strided", "out=", "tensor scalars"
RIGHT, REFUSED, FAILED = "right", "refused", "FAILED"
_FILLER = 0x5A


def try_option(
    option: Option, backgrounds: Sequence[Option], device: Device, verdicts: dict[str, str]
) -> list[str]:
    """Enters a verdict for each form, and gives the refusals. The first failure is raised.

    A library may have a path of its own for each kind of call, so it gets the option on every background.
    """
    refusals = []
    for trial in trials(option, backgrounds, device):
        for form in _forms_of(trial.call):
            if verdicts.get(form) == RIGHT and (form != DENSE or isinstance(device, KernelDevice)):
                continue
            try:
                _run(trial, form, device)
                verdicts[form] = RIGHT
            except UnsupportedError as error:
                refusals.append(str(error))
                verdicts.setdefault(form, REFUSED)
            except Exception as error:
                if verdicts.get(form) == RIGHT and option is not NO_OPTION and _fails_anyway(trial, device):
                    continue  # The fault is another option's, and NO_OPTION reports it.
                verdicts[form] = FAILED
                error.add_note(f"The option is {option.name} ({form}), in {trial}")
                raise
    return refusals


def awkward_view(array: Array) -> Array:
    """The same values with a reversed first axis, gaps, and a start one element into the buffer."""
    if not array.ndim:
        return array.copy()
    buffer = np.empty((*array.shape[:-1], 2 * array.shape[-1] + 1), array.dtype)
    _bytes(buffer)[:] = _FILLER
    view = buffer[..., 1::2][::-1]
    view[...] = array
    return view


def _fails_anyway(trial: Trial, device: Device) -> bool:
    try:
        for plain in trials(NO_OPTION, [trial.background], device):
            _run(plain, DENSE, device)
    except Exception as error:
        return not isinstance(error, UnsupportedError)
    return False


def _forms_of(call: Call[Any, Any]) -> list[str]:
    in_place = any(spec.buffer != name for name, spec in call.outputs.items())
    return [DENSE, STRIDED, *([] if in_place else [OUT]), *([SCALARS] if call.scalars else [])]


def _run(trial: Trial, form: str, device: Device) -> None:
    """Passes if the outputs are right, and nothing else of the caller's was written."""
    inputs, outputs = dict(trial.inputs), trial.call.outputs
    for name in trial.call.scalars if form == SCALARS else ():
        scalar = trial.dispatcher.op.scalars(trial.call.config)[name]
        integer = np.int64 if scalar.integer and scalar.high > 2**31 else np.int32
        if not scalar.host_only:
            inputs[name] = np.array(inputs[name], integer if isinstance(inputs[name], int) else np.float32)
    held = {
        name: _Held(awkward_view(value) if form == STRIDED else value.copy(), device)
        for name, value in inputs.items()
        if isinstance(value, np.ndarray)
    }
    inputs |= {name: each.tensor for name, each in held.items()}
    if form == OUT:
        for name, spec in outputs.items():
            held[name] = _Held(awkward_view(np.zeros(spec.shape, spec.dtype)), device)
        inputs["out"] = [held[name].tensor for name in outputs]
    trial.dispatcher.run(check="full", **inputs)
    written = {spec.buffer for spec in outputs.values()}
    for name, each in held.items():
        fault = f"memory around {name}" if name in written else f"the input {name}"
        assert each.is_intact(name in written), f"{fault} was changed"


class _Held:
    """A view and its whole buffer, where the device runs: the upload of a host array would close its gaps."""

    def __init__(self, view: Array, device: Device) -> None:
        self._view, self._values = view, view.copy()
        self._buffer: Array = view if view.base is None else view.base
        self._before = self._buffer.copy()
        self.tensor: Any = view
        self._live: Any = self._buffer
        resident = parse_target(device.target)[0].dlpack_device_types
        if isinstance(device, KernelDevice) and device.dlpack_device[0] in resident:
            whole = TensorSpec.dense("", self._buffer.shape, view.dtype)
            memory = device.allocate(max(whole.nbytes, 1), 0)
            device.upload(memory.ptr, _bytes(self._buffer), 0)
            spec = replace(whole, shape=view.shape, strides=tuple(s // view.itemsize for s in view.strides))
            start = memory.ptr + view.ctypes.data - self._buffer.ctypes.data
            self.tensor = DLPackTensor(memory, start, spec, device)
            self._live = DLPackTensor(memory, memory.ptr, whole, device)

    def is_intact(self, but_for_view: bool) -> bool:
        self._buffer[...] = np.asarray(self._live)
        if but_for_view:
            self._view[...] = self._values
        return self._buffer.tobytes() == self._before.tobytes()


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
