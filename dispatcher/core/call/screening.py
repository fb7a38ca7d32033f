"""Runs an op's screen on a GPU, wherever the call's tensors are."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dispatcher.core.call.request import HostInputs, Request, Tensors
from dispatcher.core.compile.program import launch_once
from dispatcher.core.contract.backend import Device, KernelDevice
from dispatcher.core.contract.builder import PlanBuilder
from dispatcher.core.contract.dtypes import Array, poison
from dispatcher.core.contract.op import Op
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.plugins.gpus import find_gpus, refuse_inherited
from dispatcher.core.plugins.targets import get_device
from dispatcher.core.tensors.base import device_allocator
from dispatcher.core.tensors.transfer import download, upload, uploaded_spec
from dispatcher.errors import InputError, OutOfMemoryError, UnsupportedError


def screening_gpu(target: str | None, *groups: Tensors) -> KernelDevice | None:
    """The GPU that holds some of the tensors, or else the one that would run them. `verify` needs none."""
    found: list[Device | None] = [tensors.device_of(name) for tensors in groups for name in tensors.layouts]
    try:
        device = next(filter(None, found), None)
        if device is None:
            device = get_device(target) if target else next(iter(find_gpus(first_only=True).devices), None)
        if device is not None:
            refuse_inherited(device)
    except (InputError, UnsupportedError):
        return None
    return device if isinstance(device, KernelDevice) and not device.emulated else None


def screen_distances(
    op: Op[Any, Any], request: Request, inputs: HostInputs, outputs: Tensors, device: KernelDevice | None
) -> dict[str, Array]:
    """For each output, how far each row is off; NaN where the screen has not looked.

    Nothing where there is no device or no screen, or no room on the device for the tensors that it lacks.
    """
    if device is None or type(op).screen is Op.screen:
        return {}
    call, place = request.call, _Placement(device)
    overwritten = {spec.buffer for spec in call.outputs.values()}
    arguments = dict(call.arguments)
    try:
        for name in request.layouts.keys() & arguments.keys():
            if name in call.scalars:
                arguments[name] = inputs[name].item()
            elif name in overwritten or arguments[name].packing is not None:
                arguments[name] = place.add(Tensors([name], [inputs[name]]), name)
            else:
                arguments[name] = place.add(request, name)
        given = {name: place.add(outputs, name) for name in call.outputs}
        screen = op.screen(replace(call, arguments=arguments, outputs=given, scalars=()), device.arch)
        if screen is None:
            return {}
        for spec in screen.distances.values():
            place.keep(*device_allocator(spec.nbytes, device)(0), spec)
    except OutOfMemoryError:
        return {}
    builder = PlanBuilder()
    for spec in screen.distances.values():
        builder.fill(spec, poison(spec.dtype))
    builder.include(screen.plan)
    launch_once(builder.build(), device, place.buffers, 0)
    return {name: download(*place.buffers[spec.buffer], device, 0) for name, spec in screen.distances.items()}


class _Placement:
    """Tensors on one device, ready for its stream 0."""

    def __init__(self, device: KernelDevice) -> None:
        self._device = device
        self._owners: list[Any] = []
        self.buffers: dict[str, tuple[int, TensorSpec]] = {}

    def add(self, tensors: Tensors, name: str) -> TensorSpec:
        if tensors.device_of(name) is self._device:
            self._device.synchronize(tensors.frameworks[name].stream_getter(tensors.layouts[name].place)())
            return self.keep(tensors, tensors.pointers[tensors.slots[name]], tensors.described[name])
        host = Tensors([name], [tensors.on_host(name)])
        spec = host.described[name]
        return self.keep(*upload(host.pointers[0], spec, self._device, 0), uploaded_spec(spec))

    def keep(self, owner: Any, ptr: int, spec: TensorSpec) -> TensorSpec:
        self._owners.append(owner)
        self.buffers[spec.buffer] = ptr, spec
        return spec
