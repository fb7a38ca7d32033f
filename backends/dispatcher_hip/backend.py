"""Finds AMD GPUs, and says what is missing where it cannot use them."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from pathlib import Path

from dispatcher.errors import InputError
from dispatcher.plugin import Architecture, Backend, BackendStatus, Compiler, Device
from dispatcher_hip.compilers import compiler_for, compiler_names
from dispatcher_hip.device import DLPACK_ROCM, HipDevice
from dispatcher_hip.libraries import UnavailableError, runtime_library
from dispatcher_hip.runtime import HipError, Runtime

_DRIVER = Path("/dev/kfd")
_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


class HipBackend(Backend):
    name = "hip"
    priority = 10  # Below cuda: beside an NVIDIA card, an AMD GPU is often the processor's own graphics.
    dlpack_device_types = (DLPACK_ROCM,)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: list[HipDevice | UnavailableError] | None = None

    def status(self) -> BackendStatus:
        try:
            found = self._devices()
        except UnavailableError as error:
            return BackendStatus((), compiler_names(), error.problem, error.fix, _hardware_present())
        devices = [device for device in found if isinstance(device, HipDevice)]
        if devices:
            return BackendStatus(devices, compiler_names())
        refusals = [error for error in found if isinstance(error, UnavailableError)]
        problem = "; ".join(error.problem for error in refusals)
        return BackendStatus((), compiler_names(), problem, refusals[0].fix, hardware_present=True)

    def device(self, spec: str | None) -> Device:
        if spec is not None and not (spec.isascii() and spec.isdigit()):
            raise InputError(f"target 'hip:{spec}': expected a device number, such as hip:0")
        found = self._devices()
        if spec is None:
            # A processor's own graphics often comes first, and has no kernels.
            device = next((device for device in found if isinstance(device, HipDevice)), found[0])
        elif int(spec) < len(found):
            device = found[int(spec)]
        else:
            targets = ", ".join(f"hip:{index}" for index in range(len(found)))
            raise InputError(f"target 'hip:{spec}': no such device; expected one of: {targets}")
        if isinstance(device, UnavailableError):
            raise UnavailableError(device.problem, device.fix)
        return device

    def compiler(self, arch: Architecture) -> Compiler | None:
        return compiler_for(arch) if arch.vendor == "amd" else None

    def _devices(self) -> list[HipDevice | UnavailableError]:
        """For each index, the device or why it cannot be used."""
        with self._lock:
            if self._found is None:
                runtime = Runtime(runtime_library())
                try:
                    count = runtime.call("hipGetDeviceCount")
                    found = [_open(runtime, index) for index in range(count)]
                except HipError as error:
                    raise UnavailableError(f"no usable AMD GPU: {error}", _driver_fix()) from error
                if not found:
                    raise UnavailableError("no AMD GPU: hipGetDeviceCount gave 0", _driver_fix())
                self._found = found
            return self._found


def _open(runtime: Runtime, index: int) -> HipDevice | UnavailableError:
    try:
        return HipDevice(runtime, index)
    except UnavailableError as error:
        return error


def _hidden_by() -> str | None:
    return next((name for name in _VISIBILITY if os.environ.get(name) in ("", "-1")), None)


def _hardware_present() -> bool:
    """Whether the kernel's driver offers a GPU that the user has not hidden. CPUs are nodes too."""
    if _DRIVER.exists() and not _hidden_by():
        for node in _TOPOLOGY.glob("*/gpu_id"):
            with suppress(OSError):
                if node.read_text().strip() not in ("", "0"):
                    return True
    return False


def _driver_fix() -> str:
    if not _DRIVER.exists():
        return "on a machine with an AMD GPU, load the amdgpu driver; give a container /dev/kfd and /dev/dri"
    if not os.access(_DRIVER, os.R_OK | os.W_OK):
        return f"add this user to the groups render and video, which may open {_DRIVER}, and log in again"
    if hidden := _hidden_by():
        return f"unset {hidden}"
    return "see that `rocminfo` lists the GPU, and that this ROCm supports it"
