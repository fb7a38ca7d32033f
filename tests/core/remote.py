"""A GPU as the core sees one, with memory and streams of its own, and a mock of CuPy for it.

The emulator runs its kernels at once. What the core asks of its streams is logged.
"""

import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
from dispatcher_emu.device import EmulatedDevice

from dispatcher.core.plugins.targets import get_device
from dispatcher.plugin import Backend, BackendStatus

DLPACK_TYPE = 12


class RemoteDevice(EmulatedDevice):
    emulated = False
    dlpack_default_stream = 1
    memory_bytes = 2**30

    def __init__(self, index):
        emulator = get_device("emu:sm_80")
        self.arch, self.compiler, self.name = emulator.arch, emulator.compiler, "remote"
        self.target, self.dlpack_device = f"remote:{index}", (DLPACK_TYPE, index)
        self.log, self.capturing, self.allocations = [], set(), weakref.WeakSet()
        self.busy, self.graphs = set(), set()
        """The streams whose work counts as pending, and those whose graph counts as alive."""

    def allocate(self, nbytes, stream):
        allocation = super().allocate(nbytes, stream)
        self.allocations.add(allocation)
        return allocation

    def launcher(self, function, launch):
        start = super().launcher(function, launch)

        def launcher(params, stream):
            self.log.append(f"{launch.kernel.entry} on {stream}")
            start(params, stream)

        return launcher

    def synchronize(self, stream):
        self.log.append(f"wait for {stream}")

    def synchronize_all(self):
        self.log.append("wait for all")

    def follow(self, stream, leader):
        self.log.append(f"{stream} follows {leader}")

    def time(self, work, stream):
        work()
        return 0.5

    def is_capturing(self, stream):
        return stream in self.capturing

    def mark(self, stream):
        return lambda: stream not in self.busy

    def mark_graph(self, stream):
        return lambda: stream not in self.graphs


class RemoteBackend(Backend):
    name = "remote"
    dlpack_device_types = (DLPACK_TYPE,)

    def __init__(self):
        self.devices = [RemoteDevice(0), RemoteDevice(1)]

    def status(self):
        return BackendStatus(self.devices)

    def device(self, spec):
        return self.devices[int(spec or 0)]


def mock_cupy(device):
    cupy = ModuleType("cupy")
    index = device.dlpack_device[1]

    class ndarray:
        def __init__(self, shape, dtype, host=None):
            self.host = np.empty(shape, dtype) if host is None else host
            self.shape, self.dtype, self.strides = shape, dtype, self.host.strides
            self.data = SimpleNamespace(ptr=self.host.ctypes.data, device_id=index)

        def __dlpack_device__(self):
            return device.dlpack_device

    cupy.ndarray, cupy.stream = ndarray, SimpleNamespace(ptr=0)
    cupy.asarray = lambda host: ndarray(host.shape, host.dtype, host)
    runtime = SimpleNamespace(getDevice=lambda: index)
    cupy.cuda = SimpleNamespace(runtime=runtime, get_current_stream=lambda _: cupy.stream)
    return cupy
