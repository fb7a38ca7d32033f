"""Finds NVIDIA GPUs, and says what is missing where they cannot be used."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.plugin import Architecture, Backend, BackendStatus, Compiler
from dispatcher_cuda.nvrtc import INSTALL_HINT, Nvrtc

if TYPE_CHECKING:
    from dispatcher_cuda.device import CudaDevice

_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13
_DRIVER_HINT = "Install NVIDIA's driver, or the extra (cuda12 or cuda13) that matches it."
FORK_HINT = "If this process was forked after its parent used the GPU, start it with 'spawn' instead."
_FIXES: dict[int | None, str] = {  # By cudaError_t.
    3: FORK_HINT,
    100: "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists the GPU.",
}
_DEVICE_FILES, _WSL_DRIVER = Path("/dev"), Path("/usr/lib/wsl/lib/libcuda.so.1")


def _gpu_present() -> bool:
    """By the kernel driver's device files, which need none of NVIDIA's libraries."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and (any(_DEVICE_FILES.glob("nvidia[0-9]*")) or _WSL_DRIVER.exists())


class CudaBackend(Backend):
    name = "cuda"
    priority = 20
    dlpack_device_types = (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)

    def __init__(self) -> None:
        self._devices: dict[int, CudaDevice] = {}
        self._lock = threading.Lock()

    def status(self) -> BackendStatus:
        try:
            compilers = [Nvrtc.installed_name()]
        except UnsupportedError:
            compilers = []
        count, problem, fix = _probe()
        devices, refusals = [], []
        for index in range(count):
            try:
                devices.append(self.device(str(index)))
            except UnsupportedError as error:
                refusals.append(str(error))
        if devices:
            return BackendStatus(devices, compilers, left_out=refusals)
        return BackendStatus(
            (), compilers, problem or "; ".join(refusals), fix, bool(count) or _gpu_present()
        )

    def device(self, spec: str | None) -> CudaDevice:
        if spec is not None and not spec.isdecimal():
            raise InputError(f"cuda has no device {spec!r}; expected an index, as in 'cuda:0'")
        index = int(spec or 0)
        with self._lock:
            if index not in self._devices:
                count, problem, fix = _probe()
                if problem:
                    raise UnsupportedError(f"cuda is unusable: {problem}. {fix}")
                if index >= count:
                    raise InputError(f"there is no cuda:{index}; this machine has {count} NVIDIA GPUs")
                self._devices[index] = _open(index)
            return self._devices[index]

    def compiler(self, arch: Architecture) -> Compiler | None:
        return Nvrtc(arch) if arch.vendor == "nvidia" else None


def _open(index: int) -> CudaDevice:
    Nvrtc.installed_name()  # Without it, this names the fix.
    try:
        from dispatcher_cuda.device import CudaDevice

        return CudaDevice(index)
    except (ImportError, RuntimeError) as error:
        fix = _FIXES.get(getattr(error, "status", None), _DRIVER_HINT)
        raise UnsupportedError(f"cuda:{index} is unusable: {error}. {fix}") from error


def _probe() -> tuple[int, str | None, str | None]:
    """The number of GPUs; or 0, the problem and its fix."""
    absent = "no NVIDIA GPU was found", "Use a machine that has one, or the target emu:sm_80."
    try:
        import cupy
    except Exception as error:  # A missing shared library comes as one of several types.
        if not _gpu_present():
            return 0, absent[0] + ", and CuPy is not installed", f"{absent[1]} With a GPU: {INSTALL_HINT}"
        cause = " ".join(str(error.__cause__ or error).split())  # CuPy's own message is a page long.
        return 0, f"CuPy cannot be imported ({cause})", INSTALL_HINT
    if cupy.cuda.runtime.is_hip is True:  # Its devices are AMD's, and the hip backend's.
        if not _gpu_present():
            return 0, *absent
        return 0, "the installed CuPy is built for ROCm", f"Uninstall it. {INSTALL_HINT}"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        status = getattr(error, "status", None)
        if not _gpu_present():
            return 0, *absent
        return 0, str(error), _FIXES.get(status, _DRIVER_HINT)
    return (count, None, None) if count else (0, *absent)
