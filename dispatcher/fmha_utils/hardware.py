"""From an architecture's name to a target."""

from __future__ import annotations

import os
import warnings
from functools import cache

from dispatcher.architectures import get_architecture
from dispatcher.core.registry import registry
from dispatcher.errors import UnsupportedError
from dispatcher.plugin import KernelDevice


def detect_gpu_arch(fallback: str = "gfx942") -> str:
    """The best GPU's architecture, such as `gfx942` or `sm_90`; with no usable GPU, `fallback`."""
    gpus, _ = _probe()
    return gpus[0].arch.name if gpus else fallback


def target_for(arch: str) -> str:
    """`DISPATCHER_TARGET`, else a GPU of that architecture, else its emulator with a warning."""
    if chosen := os.environ.get("DISPATCHER_TARGET"):
        return chosen
    gpus, unusable = _probe()
    name = str(arch).partition(":")[0]  # ROCm appends features, as in gfx90a:xnack-.
    for gpu in gpus:
        if gpu.arch.name == name:
            return gpu.target
    target = f"emu:{get_architecture(name).name}"
    if unusable and not gpus:
        raise UnsupportedError(
            f"a GPU is present but unusable. {' '.join(unusable)} "
            f"To run on the CPU instead, set DISPATCHER_TARGET={target}."
        )
    message = (
        f"no {name} GPU found, so gfx_arch selects {target}, an emulator. DISPATCHER_TARGET overrides it."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return target


@cache
def _probe() -> tuple[list[KernelDevice], list[str]]:
    """The usable GPUs, best first, and what is wrong with the others."""
    gpus: list[KernelDevice] = []
    unusable = []
    for backend in sorted(registry().backends.values(), key=lambda found: (-found.priority, found.name)):
        if backend.priority <= 0:
            break
        try:
            status = backend.status()
        except Exception as error:  # One broken plugin must not hide the GPUs of the others.
            warnings.warn(f"the backend {backend.name!r} failed: {error}", RuntimeWarning, stacklevel=1)
            continue
        gpus += [device for device in status.devices if isinstance(device, KernelDevice)]
        if status.hardware_present and not status.devices:
            unusable.append(f"{backend.name}: {status.problem}. {status.fix or ''}".strip())
    return gpus, unusable
