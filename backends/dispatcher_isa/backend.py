"""The `isa` backend: one device for each AMD architecture. Its priority is 0, so it is never a default."""

from __future__ import annotations

from dispatcher_emu import host_compiler_name
from dispatcher_hip import compiler_names

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.plugin import ARCHITECTURES, Backend, BackendStatus, Device, nearest
from dispatcher_isa.device import IsaDevice
from dispatcher_isa.disassembler import FIX, library_path

_DEFAULT = "gfx942"
_NAMES = sorted((name for name, arch in ARCHITECTURES.items() if arch.vendor == "amd"), key=_DEFAULT.__ne__)


class IsaBackend(Backend):
    name = "isa"

    def __init__(self) -> None:
        self._devices: dict[str, Device] = {}

    def status(self) -> BackendStatus:
        devices, problems = [], []
        for name in _NAMES:
            try:
                devices.append(self.device(name))
            except UnsupportedError as error:  # An older hiprtc knows only some.
                problems.append(str(error).removesuffix(f": {FIX}"))
        return (
            BackendStatus(devices, compiler_names())
            if devices
            else BackendStatus(problem=problems[0], fix=FIX)
        )

    def device(self, spec: str | None) -> Device:
        name = _DEFAULT if spec is None else spec
        if name not in _NAMES:
            raise InputError(f"target 'isa:{name}': that is no AMD architecture{nearest(name, _NAMES)}")
        if name not in self._devices:
            library_path()  # These two say what is missing, before any work.
            host_compiler_name()
            # Of two threads that get here, both must return the same device.
            self._devices.setdefault(name, IsaDevice(ARCHITECTURES[name]))
        return self._devices[name]
