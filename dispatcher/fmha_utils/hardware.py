"""From an architecture's name to a target."""

from __future__ import annotations

import warnings
from functools import cache

from dispatcher.core.plugins.gpus import Gpus, find_gpus
from dispatcher.core.plugins.targets import choose_target
from dispatcher.plugin import KernelDevice, get_architecture


def detect_gpu_arch(fallback: str = "gfx942") -> str:
    """The best GPU's architecture, such as `gfx942` or `sm_90`; with no usable GPU, `fallback`."""
    return next((gpu.arch.name for gpu in _kernel_devices()), fallback)


def target_for(arch: str) -> str:
    """`DISPATCHER_TARGET`, else a GPU of that architecture, else its emulator with a warning."""
    if chosen := choose_target():
        return chosen
    name = str(arch).partition(":")[0]  # ROCm appends features, as in gfx90a:xnack-.
    for gpu in _kernel_devices():
        if gpu.arch.name == name:
            return gpu.target
    target = f"emu:{get_architecture(name).name}"
    _gpus().refuse_unusable(f"set DISPATCHER_TARGET={target}")
    message = (
        f"no {name} GPU found, so gfx_arch selects {target}, an emulator. DISPATCHER_TARGET overrides it."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return target


def _kernel_devices() -> list[KernelDevice]:
    return [device for device in _gpus().devices if isinstance(device, KernelDevice)]


@cache
def _gpus() -> Gpus:
    gpus = find_gpus()
    gpus.warn_of_failures()
    return gpus
