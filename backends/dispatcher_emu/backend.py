"""The `emu` backend: one device for each known architecture."""

from __future__ import annotations

from dispatcher.errors import UnsupportedError
from dispatcher.plugin import ARCHITECTURES, Backend, BackendStatus, get_architecture
from dispatcher_emu.device import EmulatedDevice
from dispatcher_emu.toolchain import FIX, find_toolchain

_DEFAULT = "gfx942"


class EmuBackend(Backend):
    name = "emu"

    def __init__(self) -> None:
        self._devices: dict[str, EmulatedDevice] = {}

    def status(self) -> BackendStatus:
        try:
            compiler = find_toolchain().name
        except UnsupportedError as error:
            return BackendStatus(problem=str(error).removesuffix(f": {FIX}"), fix=FIX)
        names = sorted(ARCHITECTURES, key=lambda name: name != _DEFAULT)
        return BackendStatus([self.device(name) for name in names], (compiler,))

    def device(self, spec: str | None) -> EmulatedDevice:
        arch = get_architecture(_DEFAULT if spec is None else spec)
        if arch.name not in self._devices:
            # Of two threads that get here, both must return the same device.
            self._devices.setdefault(arch.name, EmulatedDevice(arch, find_toolchain()))
        return self._devices[arch.name]
