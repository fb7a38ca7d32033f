"""The emulator as a plugin's backend, `faulty`, whose devices each have one fault. `sound` has none."""

from dataclasses import replace

import numpy as np
from dispatcher_emu.device import EmulatedDevice

from dispatcher import InputError
from dispatcher.core.plugins.targets import get_device
from dispatcher.plugin import Backend, BackendStatus, hookimpl


class Sound(EmulatedDevice):
    def __init__(self, name):
        vars(self).update(vars(get_device("emu:sm_80")), target=f"faulty:{name}")


class DropsABlock(Sound):
    def launcher(self, function, launch):
        x, y, z = launch.grid
        return super().launcher(function, replace(launch, grid=(max(x - 1, 1), y, z)))


class LaunchesTwice(Sound):
    def launcher(self, function, launch):
        once = super().launcher(function, launch)
        return lambda params, stream: (once(params, stream), once(params, stream))


class UploadsWholeWords(Sound):
    def upload(self, ptr, data, stream):
        super().upload(ptr, np.pad(data[: data.size // 4 * 4], (0, data.size % 4)), stream)


class InventsATime(Sound):
    def time(self, work, stream):
        work()
        return 1.0


class Faulty(Backend):
    name = "faulty"

    def __init__(self):
        kinds = [Sound, *Sound.__subclasses__()]
        self._devices = {kind.__name__: kind(kind.__name__) for kind in kinds}

    def status(self):
        return BackendStatus(list(self._devices.values()))

    def device(self, spec):
        if spec not in self._devices:
            raise InputError(f"no device {spec!r}")
        return self._devices[spec]


@hookimpl
def dispatcher_backends():
    return [Faulty()]
