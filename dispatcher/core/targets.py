"""From a target's name, or from where a tensor lives, to a device."""

from __future__ import annotations

import warnings
from functools import cache

from dispatcher.core.backend import Backend, Device, KernelDevice
from dispatcher.core.registry import Registry, registry
from dispatcher.errors import InputError, UnsupportedError

_WITHOUT_GPU = "emu"


def parse_target(target: str) -> tuple[Backend, str | None]:
    """The backend of `backend[:device]`, and the device's name. Touches no device."""
    if not isinstance(target, str):
        raise InputError(f"target is {target!r}; expected a string such as 'cuda:0' or 'emu:gfx942'")
    backend, colon, device = (part.strip() for part in target.partition(":"))
    if colon and not device:
        raise InputError(f"target {target!r} names no device after its colon")
    return registry().backend(backend), device or None


def get_device(target: str) -> Device:
    backend, device = parse_target(target)
    return backend.device(device)


def default_device() -> Device:
    """The best GPU. With none at all, the emulator and one warning."""
    plugins = registry()
    return _best_device(plugins, tuple(plugins.backends))


@cache
def _best_device(plugins: Registry, names: tuple[str, ...]) -> Device:
    unusable = []
    for name in sorted(names, key=lambda name: (-plugins.backends[name].priority, name)):
        if plugins.backends[name].priority <= 0:
            break
        backend = plugins.backend(name)
        try:
            status = backend.status()
        except Exception as error:
            warnings.warn(f"the backend {backend.name!r} failed: {error}", RuntimeWarning, stacklevel=1)
            continue
        if status.devices:
            return status.devices[0]
        if status.hardware_present:
            unusable.append(f"{backend.name}: {status.problem}. {status.fix or ''}".strip())
    if unusable:
        raise UnsupportedError(
            f"a GPU is present but unusable. {' '.join(unusable)} "
            f"To run on the CPU instead, name the target {_WITHOUT_GPU!r}."
        )
    device = get_device(_WITHOUT_GPU)
    message = f"no GPU found: running on {device.target}, an emulator. Name a target to silence this."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return device


@cache
def device_at(place: tuple[int, int]) -> KernelDevice:
    """The device that holds memory of this DLPack device type and index."""
    for name, backend in sorted(registry().backends.items()):
        if place[0] in backend.dlpack_device_types:
            device = registry().backend(name).device(str(place[1]))
            if isinstance(device, KernelDevice):
                return device
    raise InputError(f"no backend serves tensors of DLPack device type {place[0]}")
