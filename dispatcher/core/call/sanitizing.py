"""Runs a call that failed on the emulator again, under its sanitizer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dispatcher.core.call.binding import Binding
from dispatcher.core.call.request import Request
from dispatcher.core.contract.backend import Device, KernelDevice
from dispatcher.core.contract.dtypes import element_type
from dispatcher.core.contract.op import Call, Op
from dispatcher.core.contract.work import Work
from dispatcher.core.tensors.base import array_at
from dispatcher.errors import LaunchError

_LONGEST_SECONDS = 2.0
"""Of the emulator alone. The sanitizer takes up to 25 times as long."""


def first_run(op: Op[Any, Any], call: Call[Any, Any], device: Device) -> AbstractContextManager[None]:
    """An untrusted op has the sanitizer on from the start."""
    if not op.untrusted or not isinstance(device, KernelDevice):
        return nullcontext()
    fresh = {name: spec for name, spec in call.outputs.items() if spec.buffer == name}
    return device.sanitizing({name: element_type(spec.dtype).poison for name, spec in fresh.items()})


def sanitizer_finding(op: Op[Any, Any], device: Device, work: Work, run: Callable[[], object]) -> str | None:
    """None where the device has no sanitizer, or the first run had it on."""
    if op.untrusted or not isinstance(device, KernelDevice) or not device.reruns_failures:
        return None
    if work.emulator_seconds > _LONGEST_SECONDS:
        return "not run, as the call is large; DISPATCHER_EMU_SANITIZE=1 runs it"
    try:
        with device.sanitizing({}):
            run()
    except LaunchError as error:
        return str(error)
    except Exception as error:
        return f"could not run: {error}"
    return "found no race and no stray access"


def run_again(binding: Binding, request: Request) -> None:
    """With the same host tensors, whose places may bear on the fault. Those that it writes are put back."""
    names = request.written.values()
    written = [array_at(request.pointers[request.slots[name]], request.described[name]) for name in names]
    results = [array.copy() for array in written]
    try:
        binding.execute(list(request.values), list(request.pointers), request.owners, measure=True)
    finally:
        for array, result in zip(written, results, strict=True):
            array[...] = result
