"""From a target's name, or from where a tensor lives, to a device."""

from __future__ import annotations

import os
import warnings
from functools import cache

from dispatcher.architectures import ARCHITECTURES
from dispatcher.core.backend import Backend, Device, KernelDevice
from dispatcher.core.gpus import find_gpus
from dispatcher.core.registry import Registry, registry
from dispatcher.core.spelling import match
from dispatcher.errors import InputError

_WITHOUT_GPU = "emu"


def read_target(target: str) -> str:
    """A target in its backend's own spelling. One that is wrong stays so, for its backend to refuse."""
    backend, colon, device = (part.strip() for part in target.partition(":"))
    return (match(backend, registry().backends) or backend) + colon + (match(device, ARCHITECTURES) or device)


def choose_target(*named: str | None) -> str | None:
    """The first of the `named` targets that is not None, else `DISPATCHER_TARGET`, if it is set."""
    for target in (*named, os.environ.get("DISPATCHER_TARGET", "").strip() or None):
        if target is not None:
            return read_target(target) if isinstance(target, str) else target  # `parse_target` refuses it.
    return None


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


def device_for(target: str | None, home: Device | None = None) -> Device:
    """Where tensors that live on `home`, or else on the host, run."""
    if target is None:
        return home or default_device()
    backend, name = parse_target(target)
    if home is None:
        return backend.device(name)
    same_backend = backend is parse_target(home.target)[0]
    if not same_backend or (name is not None and backend.device(name) is not home):
        raise InputError(
            f"the tensors are on {home.target}, but the target is {target} "
            "(from setup_dispatcher, the config or DISPATCHER_TARGET)"
        )
    return home


def default_device() -> Device:
    """The best GPU. With none at all, the emulator and one warning."""
    plugins = registry()
    return _best_device(plugins, tuple(plugins.backends))


@cache
def _best_device(plugins: Registry, names: tuple[str, ...]) -> Device:
    """The arguments are the cache's key: a backend that is registered later may be a better one."""
    gpus = find_gpus(first_only=True)
    gpus.warn_of_failures()
    if gpus.devices:
        return gpus.devices[0]
    gpus.refuse_unusable(f"name the target {_WITHOUT_GPU!r}")
    device = get_device(_WITHOUT_GPU)
    message = f"no GPU found: running on {device.target}, an emulator. Name a target to silence this."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return device


@cache
def device_at(place: tuple[int, int]) -> KernelDevice:
    """The device that holds memory of this DLPack device type and index."""
    for name in registry().ranked_backends():
        if place[0] in registry().backends[name].dlpack_device_types:
            device = registry().backend(name).device(str(place[1]))
            if isinstance(device, KernelDevice):
                return device
    raise InputError(f"no backend serves tensors of DLPack device type {place[0]}")
