"""What the stand-in's HIP functions do. It is stricter than AMD's runtime, and launches through `isa`."""

import ctypes
import itertools
import os
import resource
import struct
import threading
import traceback
from collections import namedtuple
from contextlib import contextmanager
from ctypes import c_float, c_int, c_uint64
from types import SimpleNamespace

from dispatcher_hip import kernel_metadata, metadata
from dispatcher_isa import Executable
from hip import hip

from dispatcher import LaunchError
from dispatcher.plugin import get_architecture
from tests.backends.hip.standin.machine import Graph, Memory, MisuseError, Stream

Status = hip.hipError_t
MS_PER_LAUNCH, HOST_MS_PER_LAUNCH, MS_PER_PAUSE = 2**-6, 2**-4, 2**-1
"""A short kernel takes less time than Python takes to launch it."""
MEMORY_BYTES = 2**26
Gpu = namedtuple("Gpu", "name isa units integrated", defaults=[False])
DEVICES = (Gpu("Stand-in CDNA", "gfx942:sramecc+:xnack-", 304), Gpu("Stand-in RDNA", "gfx1100", 48))

_RELAXED = _WITHOUT_TIMING = 2
_Callback = ctypes.CFUNCTYPE(c_uint64, ctypes.c_char_p, ctypes.POINTER(c_uint64), c_int)


class _Thread(threading.local):
    device = capture_mode = last_error = 0


def _put(kind, address, value):
    kind.from_address(address).value = value


class Model:
    def __init__(self, library):
        self.devices = DEVICES
        self.memory, self.thread = Memory(), _Thread()
        self.failures = {}
        """By function: the status that its next call gives."""
        self.calls, self.misuses = [], []
        self.fault = None
        """What a kernel did wrong. From then on every wait fails."""
        self._host_ms = 0
        self.streams, self.events, self._modules, self._functions = {}, {}, {}, {}
        self._default_streams = [Stream(device, self.memory) for device in range(len(DEVICES))]
        self._handles, self._messages = itertools.count(0x7000_0000_0000, 64), {}
        self._lock = threading.RLock()
        self._callback = _Callback(self._dispatch)
        ctypes.CDLL(str(library)).standin_attach(self._callback)

    # What an application would do with the runtime.

    def new_stream(self, device):
        return self._add(self.streams, Stream(device, self.memory))

    def stream(self, handle, device=None):
        """Stream 0 is the current device's."""
        if handle and handle not in self.streams:
            raise MisuseError(f"{handle:#x} is no stream")
        return (
            self.streams.get(handle)
            or self._default_streams[self.thread.device if device is None else device]
        )

    @contextmanager
    def capture(self, *handles):
        graph = Graph()
        for handle in handles:
            self.streams[handle].graph = graph
        try:
            yield graph
        finally:
            for handle in handles:
                self.streams[handle].graph = None

    def replay(self, graph, handle):
        self.streams[handle].pending.extend(graph.work)

    def finish(self, device=None):
        with self._lock:
            for stream in (*self._default_streams, *self.streams.values()):
                if device in (None, stream.device) and stream.graph is None:
                    stream.finish()

    # HIP.

    def _dispatch(self, name, words, count):
        name = name.decode()
        with self._lock:
            self.calls.append(name)
            try:
                result = self.failures.pop(name, None) or getattr(self, name)(*words[:count]) or 0
            except Exception:
                self.misuses.append(f"{name}: {traceback.format_exc()}")
                result = Status.hipErrorInvalidValue
        if result and isinstance(result, Status) and name != "hipGetLastError":
            self.thread.last_error = result
        return int(result)

    def _add(self, table, value):
        handle = next(self._handles)
        table[handle] = value
        return handle

    def _refuse_during_capture(self):
        if self.thread.capture_mode != _RELAXED and any(s.graph for s in self.streams.values()):
            raise MisuseError("this call invalidates a capture")

    def _wait(self, stream):
        stream.finish()
        self._host_ms = max(self._host_ms, stream.ms)
        return Status.hipErrorIllegalAddress if self.fault else None

    def _on_fault(self, error):
        """As in ROCm 7, though there the variable is on by default."""
        if (
            os.environ.get("HIP_SKIP_ABORT_ON_GPU_ERROR") != "1"
            or resource.getrlimit(resource.RLIMIT_CORE)[0]
        ):
            raise MisuseError("the runtime aborts the process") from error
        self.fault = error

    def hipGetLastError(self):
        status, self.thread.last_error = self.thread.last_error, 0
        return status

    def hipGetErrorString(self, status):
        text = ctypes.create_string_buffer(f"the runtime's words for {status}".encode())
        return ctypes.addressof(self._messages.setdefault(status, text))

    def hipRuntimeGetVersion(self, version):
        _put(c_int, version, 60342134)

    def hipGetDeviceCount(self, count):
        _put(c_int, count, len(self.devices))

    def hipGetDevicePropertiesR0600(self, address, device):
        name, isa, units, integrated = self.devices[device]
        properties = hip.hipDeviceProp_t.fromObj(address)
        ctypes.memset(address, 0, properties.c_sizeof())
        properties.multiProcessorCount, properties.totalGlobalMem = units, MEMORY_BYTES
        properties.integrated = integrated
        for offset, text in ((0, name), (1160, isa)):  # hip-python cannot set text.
            ctypes.memmove(address + offset, text.encode(), len(text))

    def hipGetDevice(self, device):
        _put(c_int, device, self.thread.device)

    def hipSetDevice(self, device):
        self.thread.device = range(len(self.devices))[device]

    def hipMalloc(self, address, size):
        self._refuse_during_capture()
        if self.memory.used(self.thread.device) + size > MEMORY_BYTES:
            return Status.hipErrorOutOfMemory
        return _put(c_uint64, address, self.memory.allocate(size, self.thread.device))

    def hipFree(self, address):
        self._refuse_during_capture()
        self.finish(self.memory.live[address][1])
        del self.memory.live[address]

    def hipMemcpyAsync(self, target, source, size, kind, handle):
        stream, kinds = self.stream(handle), hip.hipMemcpyKind
        on_device = {kinds.hipMemcpyHostToDevice: target, kinds.hipMemcpyDeviceToHost: source}[kind]
        self.memory.require(on_device, size, stream.device, "one end of a copy")
        stream.queue(lambda: ctypes.memmove(target, source, size))

    def hipStreamSynchronize(self, handle):
        self._refuse_during_capture()
        return self._wait(self.stream(handle))

    def hipDeviceSynchronize(self):
        self._refuse_during_capture()
        self.finish(self.thread.device)

    def hipStreamGetCaptureInfo(self, handle, status, identifier):
        graph = self.stream(handle).graph
        _put(c_int, status, graph is not None)
        if graph is not None:
            _put(c_uint64, identifier, graph.id)

    def hipThreadExchangeStreamCaptureMode(self, mode):
        new = range(_RELAXED + 1)[c_int.from_address(mode).value]
        _put(c_int, mode, self.thread.capture_mode)
        self.thread.capture_mode = new

    def hipEventCreateWithFlags(self, event, flags):
        made = SimpleNamespace(device=self.thread.device, timed=not flags & _WITHOUT_TIMING, ms=None)
        _put(c_uint64, event, self._add(self.events, made))

    def hipEventDestroy(self, event):
        del self.events[event]

    def hipEventRecord(self, handle, stream):
        event, queued = self.events[handle], self._host_ms
        event.stream = self.stream(stream)
        event.graph = event.stream.graph
        if event.stream.device != event.device:
            raise MisuseError("an event on another device's stream")
        if event.graph is None:
            event.stream.queue(lambda: setattr(event, "ms", max(event.stream.ms, queued)))

    def hipStreamWaitEvent(self, handle, event, flags):
        stream, event = self.stream(handle), self.events[event]
        if flags or stream.graph is not event.graph:
            raise MisuseError("a wait across the edge of a capture")
        if stream.graph is None:  # A graph runs in the order of its capture.
            stream.queue(lambda: event.stream.finish(until=lambda: event.ms is not None))

    def hipEventQuery(self, handle):
        self._refuse_during_capture()
        event = self.events[handle]
        if event.stream.graph is not None:
            raise MisuseError("a query invalidates the capture of the event's stream")
        return Status.hipErrorNotReady if event.ms is None else None

    def hipEventSynchronize(self, event):
        return self._wait(self.events[event].stream)

    def hipEventElapsedTime(self, ms, start, end):
        start, end = self.events[start], self.events[end]
        if not (start.timed and end.timed):
            raise MisuseError("an event without timing")
        _put(c_float, ms, end.ms - start.ms)

    def hipModuleLoadData(self, module, image):
        sections, stride, count = struct.unpack_from("<Q10xHH", ctypes.string_at(image, 64), 0x28)
        binary = ctypes.string_at(image, sections + stride * count)
        arch = self.devices[self.thread.device].isa.partition(":")[0]
        if metadata(binary)["amdhsa.target"] != f"amdgcn-amd-amdhsa--{arch}":
            return Status.hipErrorNoBinaryForGpu
        return _put(c_uint64, module, self._add(self._modules, (binary, self.thread.device, arch)))

    def hipModuleGetFunction(self, function, module, name):
        binary, device, arch = self._modules[module]
        entry = ctypes.string_at(name).decode()
        note, code = kernel_metadata(binary, entry), Executable(binary, entry)
        loaded = SimpleNamespace(
            entry=entry, note=note, code=code, device=device, arch=get_architecture(arch)
        )
        _put(c_uint64, function, self._add(self._functions, loaded))

    def hipModuleLaunchKernel(
        self, handle, x, y, z, block_x, block_y, block_z, shared, stream, params, extra
    ):
        function, stream = self._functions[handle], self.stream(stream)
        entry, note, arch = function.entry, function.note, function.arch
        pointer_tag, buffer, size_tag, size, end = (c_uint64 * 5).from_address(extra)
        tags = (
            hip.HIP_LAUNCH_PARAM_BUFFER_POINTER,
            hip.HIP_LAUNCH_PARAM_BUFFER_SIZE,
            hip.HIP_LAUNCH_PARAM_END,
        )
        given = ctypes.string_at(buffer, c_uint64.from_address(size).value)
        declared = [
            (argument[".value_kind"], argument[".offset"], argument[".size"])
            for argument in note[".args"]
            if not argument[".value_kind"].startswith("hidden_")
        ]
        rules = {
            "the list in extra": not params and (pointer_tag, size_tag, end) == tags,
            "the size of the arguments": declared == [("by_value", 0, len(given))],
            "the device": function.device == stream.device == self.thread.device,
            "the block": (block_x, block_y, block_z) == (note[".max_flat_workgroup_size"], 1, 1),
            "the wave size": note[".wavefront_size"] == arch.wave_size,
            "the grid": 0 < x * block_x < 2**32 and 0 < y < 2**16 and 0 < z < 2**16,
            "the shared memory": shared + note[".group_segment_fixed_size"] <= arch.shared_per_block,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise MisuseError(f"wrong in a launch of {entry}: {', '.join(broken)}")
        self._host_ms += HOST_MS_PER_LAUNCH
        queued = self._host_ms

        def work():
            try:
                function.code.run((x, y, z), (block_x, 1, 1), shared, given, self.memory.spans(stream.device))
            except LaunchError as error:
                self._on_fault(error)
            stream.ms = max(stream.ms, queued) + (MS_PER_PAUSE if entry == "pause" else MS_PER_LAUNCH)

        stream.queue(work)
