"""The search for this machine's GPUs, and which process may use them."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass, field

from dispatcher.core.contract.backend import Device, KernelDevice
from dispatcher.core.plugins.registry import registry
from dispatcher.errors import UnsupportedError

_first_users: dict[str, int] = {}
"""For each backend, the process in which it first opened a GPU."""


@dataclass(frozen=True)
class Gpus:
    """What the backends with a priority above 0 find."""

    devices: list[Device] = field(default_factory=list)
    """The best first."""
    unusable: list[str] = field(default_factory=list)
    """For each GPU that is present but cannot be used: why, and the fix."""
    failures: list[str] = field(default_factory=list)
    """For each backend that raised instead of answering: the cause."""

    def warn_of_failures(self) -> None:
        for failure in self.failures:
            warnings.warn(failure, RuntimeWarning, stacklevel=1)

    def refuse_unusable(self, remedy: str) -> None:
        """Keeps a machine whose only GPUs are unusable from falling to the CPU, unless by `remedy`."""
        if self.unusable and not self.devices:
            raise UnsupportedError(
                f"a GPU is present but unusable. {' '.join(self.unusable)} "
                f"To run on the CPU instead, {remedy}."
            )


def find_gpus(first_only: bool = False) -> Gpus:
    """With `first_only`, no backend is asked after one that has a device."""
    plugins, found = registry(), Gpus()
    for name in plugins.ranked_backends():
        if plugins.backends[name].priority <= 0 or (first_only and found.devices):
            break
        backend = plugins.backend(name)
        try:
            status = backend.status()
        except Exception as error:  # One broken plugin must not hide the GPUs of the others.
            found.failures.append(f"the backend {name!r} failed: {error}")
            continue
        found.devices.extend(status.devices)
        found.unusable.extend(status.left_out)
        for device in status.devices:
            note_use(device)
        if status.hardware_present and not status.devices:
            found.unusable.append(f"{name}: {status.problem}. {status.fix or ''}".strip())
    return found


def note_use(device: Device) -> int:
    """The process that the device serves. No GPU's runtime survives a fork."""
    if device.emulated or not isinstance(device, KernelDevice):
        return os.getpid()
    return _first_users.setdefault(device.target.partition(":")[0], os.getpid())


def refuse_inherited(device: Device) -> None:
    if note_use(device) != os.getpid():
        raise UnsupportedError(
            f"{device.target} cannot be used in a process that was forked after its parent used the GPU; "
            "start it with 'spawn', as by multiprocessing.get_context('spawn')"
        )
