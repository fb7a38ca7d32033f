"""From a target's name, or from where a tensor lives, to a device."""

from __future__ import annotations

import os
import warnings
from functools import cache

from dispatcher.core.contract.backend import Backend, Device, KernelDevice
from dispatcher.core.plugins.gpus import find_gpus, note_use, refuse_inherited
from dispatcher.core.plugins.registry import Registry, registry
from dispatcher.errors import InputError
from dispatcher.hardware.architectures import ARCHITECTURES, get_architecture, target_hint
from dispatcher.support.spelling import match

_WITHOUT_GPU = "emu"


def read_target(target: str) -> str:
    """A target in its backend's own spelling. One that is wrong stays so, for its backend to refuse."""
    backend, colon, device = (part.strip() for part in target.partition(":"))
    return (match(backend, registry().backends) or backend) + colon + (match(device, ARCHITECTURES) or device)


def choose_target(given: str | None = None, configured: str | None = None, file: object = None) -> str | None:
    """The target that was `given`, else a config's, else `DISPATCHER_TARGET`, if it is set.

    `file` is what the config was loaded from. An error names it, if it is a path.
    """
    if given is not None:
        return read_target(given) if isinstance(given, str) else given  # `parse_target` refuses it.
    if configured is not None:
        source = os.fspath(file) if isinstance(file, str | os.PathLike) else "config"
        return expect_target(configured, f"{source}: target")
    variable = os.environ.get("DISPATCHER_TARGET", "").strip()
    return expect_target(variable, "DISPATCHER_TARGET") if variable else None


def expect_target(target: str, origin: str) -> str:
    """Like `read_target`, but refuses what is wrong on any machine, and says where that was written."""
    target = read_target(target)
    try:
        backend, device = parse_target(target)
        if backend.name == _WITHOUT_GPU and device is not None:
            get_architecture(device)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    return target


def parse_target(target: str) -> tuple[Backend, str | None]:
    """The backend of `backend[:device]`, and the device's name. Touches no device."""
    if not isinstance(target, str):
        raise InputError(f"target is {target!r}; expected a string such as 'cuda:0' or 'emu:gfx942'")
    backend, colon, device = (part.strip() for part in target.partition(":"))
    if colon and not device:
        raise InputError(f"target {target!r} names no device after its colon")
    if backend not in registry().backends and (hint := target_hint(backend)):
        raise InputError(f"unknown backend {backend!r}; {hint}")
    return registry().backend(backend), device or None


def get_device(target: str) -> Device:
    backend, name = parse_target(target)
    device = backend.device(name)
    refuse_inherited(device)
    return device


def device_for(target: str | None, home: Device | None = None) -> Device:
    """Where tensors that live on `home`, or else on the host, run."""
    if target is None:
        return home or default_device()
    if home is None:
        return get_device(target)
    backend, name = parse_target(target)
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
    device = _best_device(plugins, tuple(plugins.backends))
    refuse_inherited(device)
    return device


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
                note_use(device)
                return device
    raise InputError(f"no backend serves tensors of DLPack device type {place[0]}")


def emulates_kernels(device: Device) -> bool:
    """A backend that runs whole ops on the CPU counts as emulated too, but is not slow in that way."""
    return device.emulated and isinstance(device, KernelDevice)
