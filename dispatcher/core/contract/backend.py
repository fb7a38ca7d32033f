"""What a backend provides: devices, memory, streams, timing, a compiler and launches. It knows no op.

A stream is the runtime's handle as an integer; 0 is the device's default stream.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from dispatcher.core.contract.dtypes import Array
from dispatcher.core.contract.kernel import Kernel, Source
from dispatcher.core.contract.op import Call
from dispatcher.core.contract.plan import Launch, TensorMap
from dispatcher.errors import UnsupportedError
from dispatcher.hardware.architecture import Architecture


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel uses, by its compiler's own account."""

    registers: int
    spill_bytes: int
    scratch_bytes: int
    """Private memory of a thread: spills, and arrays that did not stay in registers."""
    static_shared_bytes: int
    assembly: str
    assembly_suffix: str
    warnings: tuple[str, ...] = ()


class Compiler(ABC):
    """Turns source into a binary for one architecture. It needs no device."""

    name: str
    """For people, such as `NVRTC 13.0`."""
    identity: str
    """Everything beside the source that decides the binary: version, flags, own headers."""
    binary_suffix: str = ".bin"

    @abstractmethod
    def compile(self, source: Source) -> bytes:
        """The binary, or a `CompileError`. Called from several threads at once."""

    def inspect(self, source: Source) -> tuple[bytes, Resources]:
        """The binary and its account."""
        raise UnsupportedError(f"{self.name} gives no report of registers and memory")


class Allocation(Protocol):
    """Device memory. It is released, in its stream's order, when the last reference goes."""

    @property
    def ptr(self) -> int:
        """The address of its first byte."""


Launcher = Callable[[bytes, int], None]
"""Queues a launch, given the bytes of its `Params` and a stream."""


class Device(ABC):
    """One place where ops run. Derive from `KernelDevice` or `LibraryDevice`."""

    target: str
    """Its full name, such as `cuda:0`."""
    name: str
    """For people, such as `NVIDIA H100`."""
    emulated: bool = False

    @property
    def details(self) -> Mapping[str, Any]:
        """JSON values worth showing and recording, such as the driver's version."""
        return {}


class KernelDevice(Device):
    """A device that runs plans. Every method works whichever device is current, and leaves that one so."""

    arch: Architecture
    compiler: Compiler
    dlpack_device: tuple[int, int]
    """DLPack's device type and index. With (1, 0), the CPU, host arrays are used in place."""
    dlpack_default_stream: int | None = None
    """What `__dlpack__(stream=...)` calls stream 0."""
    memory_bytes: int | None = None

    @abstractmethod
    def allocate(self, nbytes: int, stream: int) -> Allocation:
        """Memory for use on `stream`, aligned to 256 bytes. If made while the stream is being captured
        in a graph, it stays valid for every replay. With no room it raises `OutOfMemoryError`."""

    @abstractmethod
    def upload(self, ptr: int, data: Array, stream: int) -> None:
        """Copies a contiguous uint8 array to the device, in stream order, and waits for it."""

    @abstractmethod
    def download(self, data: Array, ptr: int, stream: int) -> None:
        """Fills a contiguous uint8 array from the device, in stream order, and waits for it."""

    @abstractmethod
    def load(self, kernel: Kernel, binary: bytes) -> Any:
        """Loads a binary. The handle comes back in `launcher`, and lives as long as the process."""

    @abstractmethod
    def launcher(self, function: Any, launch: Launch) -> Launcher:
        """Fixes everything about a launch but its parameters and stream. The result is the hot path: it is
        called many times, from any thread."""

    @abstractmethod
    def synchronize(self, stream: int) -> None:
        """Waits for the stream, and raises `LaunchError` for a fault in its work."""

    @abstractmethod
    def time(self, work: Callable[[], None], stream: int) -> float:
        """Calls `work`, waits, and gives the device time in ms of what it queued; NaN when emulated."""

    def synchronize_all(self) -> None:
        """Waits for every stream of the device. Override it where there are others than stream 0."""
        self.synchronize(0)

    def follow(self, stream: int, leader: int) -> None:
        """Makes later work on `stream` wait for all that is queued on `leader`. By default the host waits."""
        self.synchronize(leader)

    def is_capturing(self, stream: int) -> bool:
        """Whether the stream's work is being recorded in a graph, and not run."""
        return False

    def mark(self, stream: int) -> Callable[[], bool]:
        """A test of whether all that is now queued on the stream has ended. By default the host waits here.

        The test does not wait. Any thread may call it, even during a capture, until it has been true once.
        """
        self.synchronize(stream)
        return lambda: True

    def mark_graph(self, stream: int) -> Callable[[], bool]:
        """Such a test of whether the graph being captured on the stream is gone. By default it never is."""
        return lambda: False

    def encode_tensor_map(self, tensor_map: TensorMap, ptr: int) -> bytes:
        """The 128 bytes for a `TensorMap` argument whose first element is at `ptr`."""
        raise UnsupportedError(f"{self.target} has no tensor maps")

    def regions(self, spans: Mapping[str, tuple[int, int]]) -> AbstractContextManager[None]:
        """On an emulated device, surrounds a plan's launches: the first and end address of each buffer."""
        return nullcontext()

    def sanitizing(self, poisons: Mapping[str, int]) -> AbstractContextManager[None]:
        """On an emulated device, surrounds launches that are to be searched for races and stray accesses.

        `poisons` has the buffers that must be written before they are read, with the byte that fills each.
        """
        return nullcontext()

    @property
    def reruns_failures(self) -> bool:
        """Whether a failed call is to run again under `sanitizing`. Its tensors must be on the host."""
        return False


class LibraryDevice(Device):
    """A device that runs whole ops by some other library, on host arrays."""

    @abstractmethod
    def refusal(self, op: str, call: Call[Any, Any]) -> str | None:
        """Why it cannot serve this call of the op, or None if it can."""

    @abstractmethod
    def execute(
        self, op: str, call: Call[Any, Any], inputs: Mapping[str, Any]
    ) -> tuple[Mapping[str, Array], float]:
        """The outputs by name, and the time in ms. The inputs must not be changed."""


@dataclass(frozen=True)
class BackendStatus:
    """What a backend finds on this machine."""

    devices: Sequence[Device] = ()
    compilers: Sequence[str] = ()
    problem: str | None = None
    """Why it has no device."""
    fix: str | None = None
    hardware_present: bool = False
    """With a problem: a GPU is there but unusable, so nothing may fall back to the CPU."""
    left_out: Sequence[str] = ()
    """For each GPU that cannot be used although others can: its target, and why."""


class Backend(ABC):
    """Creating one, and importing its module, must be cheap and touch no device."""

    name: str
    priority: int = 0
    """Host arrays with no target go to the first device of the highest backend above 0."""
    dlpack_device_types: tuple[int, ...] = ()
    """Tensors of these DLPack device types run here, on `device(str(index))`."""

    @abstractmethod
    def status(self) -> BackendStatus:
        """Probes the machine. A missing piece is reported, not raised."""

    @abstractmethod
    def device(self, spec: str | None) -> Device:
        """The device named after the colon of a target, or the default one; the same object each time.

        `InputError` for a wrong name, and `UnsupportedError`, with the fix, where the backend is unusable.
        """

    def compiler(self, arch: Architecture) -> Compiler | None:
        """A compiler of real binaries for `arch`, or None if that is another backend's business.

        `UnsupportedError`, with the fix, where it is not installed.
        """
        return None
