"""Finds AMD GPUs, and says what is missing where it cannot use them."""

from __future__ import annotations

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

from dispatcher.errors import InputError
from dispatcher.plugin import Architecture, Backend, BackendStatus, Compiler, Device
from dispatcher_hip.compilers import compiler_for, compiler_names
from dispatcher_hip.device import DLPACK_ROCM, HipDevice, OwnGraphicsError
from dispatcher_hip.libraries import UnavailableError, runtime_library
from dispatcher_hip.runtime import HipError, HipRuntime

_DRIVER = Path("/dev/kfd")
_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
# Processors' own graphics that few compute with. Without ROCm, only its architecture tells one from a card.
_OWN_GRAPHICS = re.compile(r"gfx(902|909|90c|1013|103[3567]|115[^1])")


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
        refusals = [error for error in found if isinstance(error, UnavailableError)]
        cards = [error.problem for error in refusals if not isinstance(error, OwnGraphicsError)]
        if devices := _usable(found):
            return BackendStatus(devices, compiler_names(), left_out=cards)
        problem = "; ".join(error.problem for error in refusals)
        return BackendStatus((), compiler_names(), problem, refusals[0].fix, hardware_present=bool(cards))

    def device(self, spec: str | None) -> Device:
        if spec is not None and not (spec.isascii() and spec.isdigit()):
            raise InputError(f"target 'hip:{spec}': expected a device number, such as hip:0")
        found = self._devices()
        if spec is None:
            device = next(iter(_usable(found)), found[0])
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
                runtime = HipRuntime(runtime_library())
                try:
                    count = runtime.call("hipGetDeviceCount")
                    found = [_open(runtime, index) for index in range(count)]
                except HipError as error:
                    raise UnavailableError(f"no usable AMD GPU: {error}", _driver_fix()) from error
                if not found:
                    raise UnavailableError("no AMD GPU: hipGetDeviceCount gave 0", _driver_fix())
                self._found = found
            return self._found


def _open(runtime: HipRuntime, index: int) -> HipDevice | UnavailableError:
    try:
        return HipDevice(runtime, index)
    except UnavailableError as error:
        return error


def _usable(found: list[HipDevice | UnavailableError]) -> list[HipDevice]:
    """Cards before a processor's own graphics, which often has the lower number."""
    return sorted(
        (device for device in found if isinstance(device, HipDevice)), key=lambda device: device.integrated
    )


def _hidden_by() -> str | None:
    return next((name for name in _VISIBILITY if os.environ.get(name) in ("", "-1")), None)


def _hardware_present() -> bool:
    """Whether the kernel's driver offers a GPU that is meant for computing, and that is not hidden."""
    if _DRIVER.exists() and not _hidden_by():
        for node in _TOPOLOGY.glob("*/gpu_id"):
            with suppress(OSError):  # A container may not read the nodes of GPUs that it was not given.
                is_gpu = node.read_text().strip() not in ("", "0")  # CPUs are nodes too.
                if is_gpu and not _OWN_GRAPHICS.fullmatch(_architecture_of(node.with_name("properties"))):
                    return True
    return False


def _architecture_of(properties: Path) -> str:
    """The driver gives two decimal digits to each part of the name: 90010 is gfx90a. Old ones give none."""
    found = re.search(
        r"^gfx_target_version (\d+)", properties.read_text() if properties.exists() else "", re.MULTILINE
    )
    version = int(found[1]) if found else 0
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def _driver_fix() -> str:
    if not _DRIVER.exists():
        return "on a machine with an AMD GPU, load the amdgpu driver; give a container /dev/kfd and /dev/dri"
    if not os.access(_DRIVER, os.R_OK | os.W_OK):
        return f"add this user to the groups render and video, which may open {_DRIVER}, and log in again"
    if hidden := _hidden_by():
        return f"unset {hidden}"
    return "see that `rocminfo` lists the GPU, and that this ROCm supports it"
